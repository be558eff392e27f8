#include "launcher.h"

#include <ATen/record_function.h>

#include "segment.h"

namespace torchtpu {
namespace {

constexpr size_t kExecutablesPerGeneration = 256, kMostUnreadChecks = 64;

// Orders launches, and guards the state below. Finalizers may launch from within a launch.
auto& launch_mutex = immortal<std::recursive_mutex>();

// Takes the launch lock and then the GIL, and never waits for the one while holding the other.
class LaunchLock {
  static std::unique_lock<std::recursive_mutex> acquire() {
    std::unique_lock lock(launch_mutex, std::try_to_lock);
    if (lock) return lock;
    std::optional<py::gil_scoped_release> without_gil;
    if (PyGILState_Check()) without_gil.emplace();
    lock.lock();
    return lock;
  }

  std::unique_lock<std::recursive_mutex> lock_ = acquire();
  py::gil_scoped_acquire gil_;
};

// Between donating buffers and storing results no finalizer may run.
struct CollectorPause {
  ~CollectorPause() {
    if (was_enabled) PyGC_Enable();
  }
  const bool was_enabled = PyGC_Disable();
};

// Keeps the device copy of the last scalars, which a steady loop rarely changes.
template <class Number>
class ScalarOperand {
 public:
  ScalarOperand(py::handle executable, const char* name) {
    py::object uploader = executable.attr(name);
    if (uploader.is_none()) return;
    staging_ = static_cast<Number*>(uploader.attr("staging").cast<py::buffer>().request(true).ptr);
    upload_ = hold(uploader.attr("upload"));
  }

  void add_to(py::list& arguments, c10::ArrayRef<Number> numbers) {
    if (!upload_) return;
    const size_t nbytes = numbers.size() * sizeof(Number);
    if (!array_ || std::memcmp(last_.data(), numbers.data(), nbytes) != 0) {
      std::memcpy(staging_, numbers.data(), nbytes);
      array_ = hold(handle(upload_)());
      last_ = numbers.vec();
    }
    arguments.append(handle(array_));
  }

 private:
  Number* staging_ = nullptr;
  PyRef upload_, array_;
  std::vector<Number> last_;
};

// See graph/executable.py for the fields.
struct Executable {
  explicit Executable(py::object executable)
      : object(hold(executable)),
        execute(hold(executable.attr("execute"))),
        handlers(hold(executable.attr("handlers"))),
        outputs(executable.attr("outputs").cast<std::vector<int>>()),
        donated(executable.attr("donated").cast<std::vector<int>>()),
        working_bytes(executable.attr("working_bytes").cast<size_t>()),
        words(executable, "words"),
        doubles(executable, "doubles") {}

  PyRef object, execute, handlers;
  std::vector<int> outputs, donated;
  size_t working_bytes;
  ScalarOperand<uint32_t> words;
  ScalarOperand<double> doubles;
};

// The flags that a program's indexing ops produced, and what each of those ops created.
struct UnreadChecks {
  PyRef executable, flags;
  std::vector<std::vector<std::weak_ptr<Value>>> results;
};

auto& executables = immortal<Cache<std::shared_ptr<Executable>>>(kExecutablesPerGeneration);
auto& unread_checks = immortal<std::deque<UnreadChecks>>();
auto& unfinished = immortal<std::vector<std::weak_ptr<Value>>>();
auto& unreported = immortal<PyRef>();
size_t bytes_ahead = 0;
// A collective will never finish, so nothing queued after it may be waited for.
bool has_stalled = false;

void fail(Value& value, const PyRef& error) {
  value.set_buffer(nullptr);
  value.error = error;
}

void raise_unreported() {
  if (unreported) raise_copy(std::exchange(unreported, nullptr));
}

// Turns the exception in flight into an error to store, but lets Ctrl-C through.
PyRef current_error() {
  PythonScope scope;
  try {
    throw;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return hold(hook("explain")(error.value()));
  } catch (c10::OutOfMemoryError& error) {
    return hold(py::module_::import("torch").attr("OutOfMemoryError")(error.what_without_backtrace()));
  }
}

void read_checks(size_t keep) {
  while (unread_checks.size() > keep) {
    const UnreadChecks checks = unread_checks.front();
    PythonScope scope;
    py::list failures = handle(checks.executable).attr("failures")(handle(checks.flags));
    if (!unread_checks.empty() && unread_checks.front().flags == checks.flags) unread_checks.pop_front();
    for (py::handle failure : failures) {
      const PyRef error = hold(failure[py::int_(1)]);
      if (!unreported) unreported = error;
      if (handle(checks.flags).is_none()) has_stalled = !handle(checks.executable).attr("is_finished")().cast<bool>();
      for (const auto& result : checks.results[failure[py::int_(0)].cast<size_t>()]) {
        if (ValuePtr value = result.lock()) fail(*value, error);
      }
    }
  }
}

void remember_checks(const Segment& segment, const Executable& executable, py::object flags) {
  auto& checks = unread_checks.emplace_back(UnreadChecks{executable.object, hold(std::move(flags)), {}});
  for (const Node* node : segment.nodes) {
    if (!node->plan->has_checks) continue;
    auto& results = checks.results.emplace_back();
    for (size_t i = 0; i < node->outputs.size(); ++i) {
      if (node->plan->outputs[i].overwritten_input < 0) results.push_back(node->outputs[i]);
    }
  }
}

void remember_unfinished(const Segment& segment) {
  if (unfinished.size() == unfinished.capacity()) {
    std::erase_if(unfinished, [](const auto& value) { return value.expired(); });
    unfinished.reserve(std::max<size_t>(1024, 2 * unfinished.size()));
  }
  for (const Node* node : segment.nodes) {
    for (const ValuePtr& output : node->outputs) {
      if (output->buffer) unfinished.push_back(output);
    }
  }
}

void wait_for_unfinished() {
  ++counters.syncs, ++counters.turns;
  bytes_ahead = 0;
  read_checks(0);  // Waiting for a collective's check can time out, and waiting for a buffer cannot.
  if (has_stalled) unfinished.clear();
  while (!unfinished.empty()) {
    const ValuePtr value = unfinished.back().lock();
    unfinished.pop_back();
    const PyRef buffer = value ? value->buffer : nullptr;
    try {
      if (buffer) handle(buffer).attr("block_until_ready")();
    } catch (...) {
      fail(*value, current_error());
      if (!unreported) unreported = value->error;
    }
  }
}

void pop(size_t count) {
  std::lock_guard lock(tape.mutex);
  tape.pop(count);
}

// No Python bytecode runs between the donation and the results, so Ctrl-C cannot fall there.
void execute(const Segment& segment, Executable& executable) {
  RECORD_FUNCTION("torchtpu::launch", c10::ArrayRef<const c10::IValue>{});
  CollectorPause pause;
  check_room_for(executable.working_bytes);
  py::list arguments;
  for (const Value* input : segment.inputs) arguments.append(handle(input->buffer));
  Scalars scalars;
  for (const Node* node : segment.nodes) {
    scalars.words.append(node->scalars.words);
    scalars.doubles.append(node->scalars.doubles);
  }
  executable.words.add_to(arguments, scalars.words);
  executable.doubles.add_to(arguments, scalars.doubles);

  static const py::handle consume = py::str("consume_with_handlers").release();
  py::list results = handle(executable.execute)(arguments).attr(consume)(handle(executable.handlers));
  ++counters.launches;
  bytes_ahead += executable.working_bytes;
  for (int input : executable.donated) segment.inputs[input]->set_buffer(nullptr);
  for (size_t i = 0; i < executable.outputs.size(); ++i) {
    segment.produced[executable.outputs[i]]->set_buffer(hold(results[i]));
  }
  if (segment.has_checks) remember_checks(segment, executable, results[executable.outputs.size()]);
  remember_unfinished(segment);
  pop(segment.nodes.size());
}

void abandon(const Node& node, const PyRef& error) {
  for (const ValuePtr& output : node.outputs) fail(*output, error);
  for (const auto& [before, after] : node.replaced) {
    if (!before->buffer) continue;
    after->error = nullptr;
    after->set_buffer(before->buffer);
    if (before->cells > 0) ++before->readers, ++after->readers;  // Shared now: never donate it.
  }
  if (!unreported) unreported = error;
  pop(1);
}

// Null when the segment should run op by op for now.
std::shared_ptr<Executable> find_executable(const Segment& segment) {
  if (auto* found = executables.find(segment.key)) return *found;
  RECORD_FUNCTION("torchtpu::compile", c10::ArrayRef<const c10::IValue>{});
  const uint64_t launched = tape.launched();
  std::optional<CollectorPause> pause(std::in_place);  // A finalizer could take the nodes away.
  PlanningScope scope;
  const py::tuple description = segment.describe();
  pause.reset();
  auto [object, is_final] = hook("choose_executable")(*description).cast<std::pair<py::object, bool>>();
  if (object.is_none() || tape.launched() != launched) return nullptr;
  auto executable = std::make_shared<Executable>(std::move(object));
  if (is_final) {
    executables.make_room();
    executables.insert(segment.key, executable);
  }
  return executable;
}

// Takes the nodes off the tape as one program, or returns false to have them run one by one.
bool launch_together(c10::ArrayRef<Node*> nodes) {
  const uint64_t launched = tape.launched();
  const Segment segment(nodes);
  if (segment.live.empty() && !segment.has_checks) {
    pop(nodes.size());
    return true;
  }
  PyRef error;
  for (const Value* input : segment.inputs) {
    if (input->error) error = input->error;
  }
  std::shared_ptr<Executable> executable;
  try {
    if (!error) executable = find_executable(segment);
    if (executable && tape.launched() == launched) execute(segment, *executable);
  } catch (...) {
    error = current_error();
  }
  if (tape.launched() != launched) return true;  // By us, or by a finalizer that read a tensor.
  CollectorPause pause;
  if (executable) {
    for (int index : executable->donated) {
      Value& input = *segment.inputs[index];
      if (handle(input.buffer).attr("is_deleted")().cast<bool>()) fail(input, error);
    }
  }
  if (nodes.size() > 1) return false;
  abandon(*nodes[0], error);
  return true;
}

void launch_due_segments() {
  for (;;) {
    release_dropped();
    std::unique_lock lock(tape.mutex);
    const auto nodes = tape.due_segment();
    const uint64_t launched = tape.launched();
    lock.unlock();
    if (nodes.empty()) break;
    // A queued program holds its results' memory, so micro-batches must not pile up.
    if (nodes[0]->follows_backward && bytes_ahead > settings.most_bytes_ahead) {
      wait_for_unfinished();
      continue;
    }
    if (launch_together(nodes)) continue;
    for (size_t i = 0; i < nodes.size() && tape.launched() == launched + i; ++i) {
      launch_together(nodes[i]);
      release_dropped();
    }
  }
  if (unread_checks.size() > kMostUnreadChecks) read_checks(kMostUnreadChecks / 2);
}

void launch_everything() {
  {
    std::lock_guard lock(tape.mutex);
    tape.cut();
  }
  launch_due_segments();
}

}  // namespace

void launch_due() {
  if (settings.mode == Mode::Debug) return synchronize();
  LaunchLock lock;
  const bool had_error = unreported != nullptr;
  launch_due_segments();
  if (settings.mode == Mode::Strict && !had_error) raise_unreported();
}

void flush() {
  if (!is_started()) return;
  ensure_started();
  LaunchLock lock;
  launch_everything();
}

void synchronize() {
  ensure_started();
  LaunchLock lock;
  launch_everything();
  wait_for_unfinished();
  release_dropped();
  raise_unreported();
}

bool is_idle() {
  flush();
  LaunchLock lock;
  return std::ranges::all_of(unfinished, [](const auto& entry) {
    const ValuePtr value = entry.lock();
    return !value || !value->buffer || handle(value->buffer).attr("is_ready")().template cast<bool>();
  });
}

PyRef buffer_of(const Value& value) {
  LaunchLock lock;
  launch_everything();
  ++counters.syncs, ++counters.turns;
  bytes_ahead = 0;
  read_checks(0);
  raise_unreported();
  if (value.error) raise_copy(value.error);
  return value.buffer;
}

void launch_collective(const Value& source, const ValuePtr& result, py::handle collective) {
  LaunchLock lock;
  launch_everything();
  if (source.error) raise_copy(source.error);
  RECORD_FUNCTION("torchtpu::collective", c10::ArrayRef<const c10::IValue>{});
  check_room_for(result->nbytes);
  result->set_buffer(hold(collective.attr("execute")(handle(source.buffer))));
  ++counters.launches;
  unread_checks.push_back({hold(py::reinterpret_borrow<py::object>(collective)), hold(py::none()), {{result}}});
}

void forget_executables() {
  LaunchLock lock;
  executables.clear();
  release_dropped();
}

}  // namespace torchtpu
