#include "launch/launcher.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "capture/capture.h"
#include "launch/downloads.h"
#include "launch/executables.h"
#include "launch/failures.h"
#include "launch/progress.h"
#include "profile/origins.h"
#include "record/doubt.h"

namespace torchtpu {
namespace {

// How far recording may run ahead of a program that is still compiling.
constexpr size_t kMostQueued = 1 << 14;
constexpr int64_t kMostBytesUploadedAhead = 256 << 20;
// Room is kept for this many times an op's results, since its temporaries are not known yet.
constexpr int64_t kRoomForUnknownProgram = 4;
constexpr const char* kHostReads = "the host reads a tensor";

// Orders launches, and guards the state below. Finalizers may launch from within a launch.
auto& launch_mutex = immortal<std::recursive_mutex>();

// Never waits for the launch lock while holding the GIL.
void lock_launches() {
  if (launch_mutex.try_lock()) return;
  std::optional<py::gil_scoped_release> without_gil;
  if (PyGILState_Check()) without_gil.emplace();
  launch_mutex.lock();
}

// Takes the launch lock and then the GIL.
class LaunchLock {
  Visit visit_;
  std::lock_guard<std::recursive_mutex> lock_{(lock_launches(), launch_mutex), std::adopt_lock};
  py::gil_scoped_acquire gil_;
};

// The selection for each of the tape's queued segments, or null for one whose results nothing reads.
auto& queue = immortal<std::deque<SelectionPtr>>();
// Uploads overtake the queue. Below zero a queued op might run out of memory, and must not do so late.
int64_t room_for_uploads = 0;
size_t bytes_ahead = 0;

// Whether the host must wait can depend on timing, so this alone does not end an iteration.
void note_wait() {
  ++counters.syncs;
  bytes_ahead = 0;
}

void refuse_or_warn_of_wait() {
  static constexpr const char* kMessage = "This call waits for the tpu device, which set_sync_debug_mode was set to report.";
  TORCH_CHECK(sync_debug_mode < 2, kMessage);
  if (sync_debug_mode) TORCH_WARN(kMessage);
}

void pop() {
  if (!queue.empty()) queue.pop_front();
  std::lock_guard lock(tape.mutex);
  tape.pop();
}

// No Python bytecode runs between the donation and the results, so Ctrl-C cannot fall there.
void execute(const Segment& segment, Executable& executable) {
  RECORD_FUNCTION("torchtpu::launch", c10::ArrayRef<const c10::IValue>{});
  CollectorPause pause;
  std::optional<PythonScope> hidden_from_dynamo;
  if (segment.has_collectives) hidden_from_dynamo.emplace();
  check_room_for(executable.working_bytes);
  py::list arguments;
  for (const Value* input : segment.inputs) arguments.append(handle(input->buffer));
  const Scalars scalars = segment.scalars();
  executable.words.add_to(arguments, scalars.words);
  executable.doubles.add_to(arguments, scalars.doubles);
  if (segment.has_checks || segment.has_guards) {
    arguments.append(handle(segment.doubt && segment.doubt->is_fine ? segment.doubt->is_fine : executable.all_fine));
  }

  note_launch(executable.object, segment.nodes);
  static const py::handle consume = py::str("consume_with_handlers").release();
  py::list results = handle(executable.execute)(arguments).attr(consume)(handle(executable.handlers));
  ++counters.launches;
  bytes_ahead += executable.working_bytes;
  const ThreadId thread = segment.nodes.back()->thread;
  for (const Value* input : segment.inputs) note_read(input->buffer, thread);
  for (int input : executable.donated) segment.inputs[input]->set_buffer(nullptr);
  const Value* smallest = nullptr;
  for (size_t i = 0; i < executable.outputs.size(); ++i) {
    Value& output = *segment.produced[executable.outputs[i]];
    output.set_buffer(hold(results[i]));
    if (!smallest || output.nbytes < smallest->nbytes) smallest = &output;
  }
  const py::object flags = segment.has_checks ? results[executable.outputs.size()] : py::object();
  if (std::ranges::any_of(segment.nodes, &Node::check_number)) segment.doubt->is_fine = hold(results[executable.outputs.size() + 1]);
  note_launched(segment.nodes, executable.object, flags);
  // A chain's other results may be ready long before its last.
  const bool has_marker = results.size() > executable.outputs.size() + 2 * segment.has_checks;
  const py::object marker = has_marker ? results[results.size() - 1] : flags;
  note_unfinished(marker ? hold(marker) : smallest->buffer, marker ? 0 : smallest->nbytes, thread);
  pop();
}

// Fails the node's results, but gives what it wrote their old contents if they are older than the failure.
void abandon(const Node& node, const FailurePtr& failure) {
  for (const ValuePtr& output : node.outputs) fail(*output, failure);
  if (node.undo) failure->undos.push_back(node.undo);
  const auto writes = node.replaced;
  pop();
  for (const Node::Replaced& write : writes) {
    const auto& [before, after, storage] = write;
    if (!before->buffer || storage > *failure->storages_before) continue;
    after->set_buffer(before->buffer);
    note_restored(write);
    if (before->cells > 0 || before->readers > 0) ++before->readers, ++after->readers;  // Shared: never donate it.
  }
}

void unqueue() {
  queue.clear();
  std::lock_guard lock(tape.mutex);
  tape.unqueue();
}

void split_due_segment() {
  std::lock_guard lock(tape.mutex);
  tape.split_due_segment();
}

// Takes the tape's first segment off it, or splits it to have its nodes run one by one.
void launch_first(const Segment& segment, Selection* selection, PyRef error = nullptr) {
  const uint64_t version = tape.version();
  const auto nodes = segment.nodes;
  for (size_t i = 0; i < nodes.size() && !error; ++i) error = obstacle_to(*nodes[i]);
  Executable* executable = nullptr;
  try {
    if (!error) executable = selection->executable();
    const auto may_donate = [&](int input) { return std::ranges::count(segment.donatable, input) > 0; };
    // Undoing a failed write can share a buffer that was to be donated.
    if (executable && !std::ranges::all_of(executable->donated, may_donate)) return unqueue();
    if (executable) execute(segment, *executable);
  } catch (...) {
    error = current_error();
  }
  if (tape.version() != version) return;  // By us, or by a finalizer that read a tensor.
  CollectorPause pause;
  if (executable) {
    for (int index : executable->donated) {
      Value& input = *segment.inputs[index];
      if (handle(input.buffer).attr("is_deleted")().cast<bool>()) fail(input, add_failure(error, *nodes[0]));
    }
  }
  if (nodes.size() == 1) return abandon(*nodes[0], add_failure(error, *nodes[0]));
  for (Node* node : nodes) {
    if (node->plan->has_collectives) node->refusal = error;
  }
  unqueue();
  split_due_segment();
}

void launch_first_in_queue() {
  const SelectionPtr selection = queue.front();
  std::unique_lock lock(tape.mutex);
  const Nodes nodes = tape.first_segment();
  lock.unlock();
  if (selection) launch_first(Segment(nodes, false), selection.get());
  else pop();
}

void enqueue(const Segment& segment, SelectionPtr selection) {
  int64_t room = room_to_come();
  for (const Value* value : segment.produced) room -= kRoomForUnknownProgram * static_cast<int64_t>(value->nbytes);
  room_for_uploads = std::min(room, queue.empty() ? kMostBytesUploadedAhead : room_for_uploads);
  queue.push_back(std::move(selection));
  std::lock_guard lock(tape.mutex);
  tape.queue_due_segment();
}

void wait_for_first_in_queue() {
  const SelectionPtr selection = queue.front();
  launch_mutex.unlock();  // A finalizer on the compiler's thread may need it.
  const auto lock_again = c10::make_scope_exit(lock_launches);
  selection->wait();
}

// The program is chosen now, even if the segment must wait, so timing never affects the choice.
// Returns false if the queue must empty first.
bool take_due_segment(const Nodes& nodes) {
  if (const char* because = std::exchange(nodes.back()->cut_because, nullptr)) {
    PythonScope scope;
    hooks().note_cut(nodes.size(), because);
    return true;  // Python may have launched them.
  }
  // A launched program holds its results' memory, so micro-batches must not pile up.
  if (nodes[0]->follows_backward && !queue.empty()) return false;
  if (nodes[0]->follows_backward && bytes_ahead > settings.most_bytes_ahead) {
    note_wait();
    wait_for_launches();
    return true;
  }
  const uint64_t version = tape.version();
  const Segment segment(nodes, !queue.empty());
  if (segment.has_collectives && !queue.empty()) return false;  // Other ranks' hosts wait for it.
  if (segment.awaits_collectives) read_checks(segment.doubt->links_to_last_collective);
  if (tape.version() != version) return true;
  SelectionPtr selection;
  PyRef error;
  try {
    if (!segment.is_dead()) selection = select_for(segment);
  } catch (...) {
    error = current_error();
  }
  if (tape.version() != version) return true;
  if (error && !queue.empty()) return false;
  // The ops may well run one by one, but the error is not theirs to hide.
  if (error && nodes.size() > 1 && !segment.has_collectives) add_failure(error, nodes.back()->thread);
  if (error) launch_first(segment, nullptr, error);
  else if (!selection && !segment.is_dead()) split_due_segment();
  else if (!queue.empty() || (selection && !selection->is_ready())) enqueue(segment, selection);
  else if (selection) launch_first(segment, selection.get());
  else pop();
  return true;
}

bool has_queue() {
  std::lock_guard lock(tape.mutex);
  return tape.has_queue();
}

bool is_queue_full() { return queue.size() > kMostQueued || room_for_uploads < 0; }

void launch_due_segments(bool waits_for_programs) {
  for (;;) {
    forget_finished_if_many();
    release_dropped();
    if (!queue.empty() && (!queue.front() || queue.front()->is_ready())) {
      launch_first_in_queue();
      continue;
    }
    std::unique_lock lock(tape.mutex);
    const Nodes nodes = tape.due_segment();
    lock.unlock();
    if (!nodes.empty() && take_due_segment(nodes)) continue;
    if (queue.empty() || (nodes.empty() && !waits_for_programs && !is_queue_full())) break;
    wait_for_first_in_queue();
  }
  read_old_checks();
  finish_downloads();
}

void launch_everything(const char* because, bool waits_for_programs = true) {
  {
    std::lock_guard lock(tape.mutex);
    tape.cut(because);
  }
  launch_due_segments(waits_for_programs);
}

// Like all of the above, it needs the launch lock held just once, or a wait could not give it up.
void finish_everything() {
  launch_everything("the host waits for the device");
  wait_for_launches();
  finish_downloads(SIZE_MAX);
  release_dropped();
}

// For a thread whose checks have all been read.
void report_and_end_doubt() {
  raise_unreported();
  end_doubt();
}

}  // namespace

void launch_due() {
  if (Capture::current()) return;
  if (settings.mode == Mode::Debug) return synchronize();
  LaunchLock lock;
  launch_due_segments(/*waits_for_programs=*/false);
  if (has_unreported()) flush_and_report();
}

void flush() {
  if (!is_started()) return;
  ensure_started();
  LaunchLock lock;
  launch_everything("what follows needs them to have been launched");
}

void flush_and_report(const char* because) {
  LaunchLock lock;
  launch_everything(because);
  raise_unreported();
}

void settle(const char* because) {
  LaunchLock lock;
  launch_everything(because);
  if (const DoubtPtr doubt = find_doubt()) {
    counters.syncs += is_last_launch_unread(doubt->links_to_last_check);  // The device then runs dry.
    read_checks(doubt->links_to_last_check);
  }
  report_and_end_doubt();
}

void await_checks_but(uint64_t latest) {
  const DoubtPtr doubt = find_doubt();
  if (!doubt) return;
  LaunchLock lock;
  read_checks_of(*doubt, doubt->checks - std::min(latest, doubt->checks));
  if (has_error_to_raise()) flush_and_report();
}

void limit_undos() {
  if (!has_too_many_undos.load(std::memory_order_relaxed) || settings.is_spmd || in_graph || Capture::current()) return;
  has_too_many_undos = false;
  LaunchLock lock;
  launch_everything("too much is kept in case a check fails");
  ++counters.syncs;
  read_checks(UINT64_MAX, /*reads_failures=*/!settings.is_in_job);
  raise_unreported();
}

void synchronize() {
  ensure_started();
  if (Capture::current()) refuse_in_capture("Waiting for the device", "Synchronize, or time it, outside the captured step.");
  LaunchLock lock;
  finish_everything();
  note_wait(), ++counters.iteration;
  report_and_end_doubt();
}

std::vector<py::object> take_unreported_errors() {
  LaunchLock lock;
  return take_errors_of_all_threads();
}

void drain() {
  LaunchLock lock;
  finish_everything();
}

bool is_idle() {
  if (is_started()) ensure_started();
  LaunchLock lock;
  launch_everything("the host asks whether the device is idle", /*waits_for_programs=*/false);
  return queue.empty() && forget_finished() && !has_running_collective() && !has_downloads();
}

void wait_for_queue() {
  if (!has_queue()) return;
  LaunchLock lock;
  launch_due_segments(/*waits_for_programs=*/true);
}

void let_upload_overtake_queue(size_t nbytes) {
  if (!has_queue()) return;
  LaunchLock lock;
  room_for_uploads -= nbytes;
  launch_due_segments(/*waits_for_programs=*/false);
}

void release_memory() {
  wait_for_queue();
  LaunchLock lock;
  forget_finished();
  release_dropped();
}

PyRef buffer_of(const Value& value) {
  refuse_or_warn_of_wait();
  LaunchLock lock;
  launch_everything(kHostReads);
  note_wait(), ++counters.iteration;
  read_checks();
  finish_downloads(SIZE_MAX);
  report_and_end_doubt();
  raise_if_failed(value);
  return value.buffer;
}

bool download_later(const at::Tensor& target, const ValuePtr& value, Fill fill) {
  LaunchLock lock;
  if (value->failure || !can_make_users_wait(target)) return false;
  ++value->readers, ++counters.iteration;
  add_download(target, value, std::move(fill));
  launch_everything(kHostReads, /*waits_for_programs=*/false);
  return true;
}

void wait_for_downloads_to(const c10::StorageImpl* storage) {
  if (is_in_bad_fork() && !has_download_to(storage)) return;  // A loader's worker pickles its own tensors.
  ensure_started();
  LaunchLock lock;
  finish_downloads();
  if (has_download_to(storage)) launch_due_segments(/*waits_for_programs=*/true), note_wait();
  while (has_download_to(storage)) finish_downloads(1);
  if (has_unreported()) flush_and_report();
  raise_if_download_failed(storage);
}

void overwrite_download(const at::Tensor& target) {
  LaunchLock lock;
  if (has_download_to(storage_of(target))) launch_due_segments(/*waits_for_programs=*/true), note_wait();
  while (has_download_to(storage_of(target))) finish_downloads(1);
  forget_failed_download(target);
}

void launch_collective(const Value& source, const ValuePtr& result, py::handle collective, bool replaces_source) {
  LaunchLock lock;
  launch_everything("a collective follows");
  if (source.failure) raise_unreported(), raise_if_failed(source);
  RECORD_FUNCTION("torchtpu::collective", c10::ArrayRef<const c10::IValue>{});
  check_room_for(result->nbytes);
  const DoubtPtr earlier = find_doubt();
  collective.attr("is_fine") = handle_or_none(earlier ? earlier->is_fine : nullptr);
  result->set_buffer(hold(collective.attr("execute")(handle(source.buffer))));
  ++counters.launches;
  static uint64_t marks = 0;
  const PyRef is_fine = hold(collective.attr("is_fine"));
  std::unique_lock tape_lock(tape.mutex);
  const DoubtPtr doubt = begin_doubt(storages_made);
  if (!doubt->collective_mark) doubt->collective_mark = ++marks;
  result->collective_mark = doubt->collective_mark;
  ++doubt->checks;
  tape_lock.unlock();
  doubt->is_fine = is_fine;
  note_collective(source, result, collective, replaces_source, doubt);
}

void forget_executables() {
  LaunchLock lock;
  forget_selections();
  release_dropped();
}

}  // namespace torchtpu
