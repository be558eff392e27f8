#include "launch/failures.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "launch/backward.h"
#include "record/doubt.h"

namespace torchtpu {
namespace {

constexpr size_t kMostUnreadChecks = 64, kMostLinks = 1 << 15;
// A collective's failure is the whole process's.
constexpr ThreadId kAnyThread = 0;

// What one launched node read and wrote.
struct Link {
  struct Output {
    // Unique even after the value dies, since the weak pointer keeps its memory.
    const Value* address;
    std::weak_ptr<Value> value;
    // Set if a failed check leaves it as this value is.
    const Value* kept;
  };

  c10::SmallVector<const Value*, 4> inputs;
  c10::SmallVector<Output, 2> outputs;
  ThreadId thread = kAnyThread;
  DoubtPtr doubt;
  uint64_t check_number = 0, storages_before = 0;
};

// A launch that may yet turn out to have failed, and the numbers of the links that would be at fault.
struct UnreadChecks {
  enum class Of { Program, Collective };

  Of kind;
  // An Executable and the flags that it produced, or a Collective.
  PyRef launched, flags;
  std::vector<uint64_t> links;
  // The flag of a program that passes all its verdicts on, and the doubt within which it does.
  PyRef is_fine;
  DoubtPtr doubt;
  bool has_failed = false, has_passed = false;

  bool is_running_collective() const {
    return kind == Of::Collective && !handle(launched).attr("is_finished")().cast<bool>();
  }

  // Waits. Each error comes with its position in `links`, and its check's position in that node.
  std::vector<std::tuple<size_t, int64_t, py::object>> failures() const {
    if (has_passed) return {};
    if (kind == Of::Program) return handle(launched).attr("failures")(handle(flags)).cast<decltype(failures())>();
    const py::object error = handle(launched).attr("failure")();
    if (error.is_none()) return {};
    return {{0, 0, error}};
  }
};

auto& unreported = immortal<std::map<ThreadId, std::vector<FailurePtr>>>();
uint64_t failures_so_far = 0;
auto& unread_checks = immortal<std::deque<UnreadChecks>>();
// Everything launched since the oldest unread check. The first has the number `first_link`.
auto& links = immortal<std::deque<Link>>();
uint64_t first_link = 0;
bool is_stalled = false, has_failed_collective = false;

uint64_t next_link() { return first_link + links.size(); }

bool belongs_to(const Failure& failure, ThreadId thread) {
  return failure.thread == thread || failure.thread == kAnyThread;
}

bool is_between_ranks(const PyRef& error) {
  PythonScope scope;
  const py::object kind = py::getattr(py::module_::import("torch.distributed"), "DistBackendError", py::none());
  return !kind.is_none() && py::isinstance(handle(error), kind);
}

bool is_failed_for(const Value& value, ThreadId thread) {
  if (!value.failure) return false;
  const Failure& failure = *value.failure;
  return !value.buffer || !(belongs_to(failure, thread) ? failure.is_reported : failure.has_been_raised);
}

FailurePtr unreported_launch_failure(ThreadId thread) {
  const auto found = unreported.find(thread);
  if (found == unreported.end()) return nullptr;
  const auto is_of_launch = [](const FailurePtr& failure) { return failure->storages_before.has_value(); };
  const auto first = std::ranges::find_if(found->second, is_of_launch);
  return first == found->second.end() ? nullptr : *first;
}

// Counts all as reported, and gives the first.
FailurePtr take_unreported(std::initializer_list<ThreadId> threads) {
  FailurePtr first;
  for (ThreadId thread : threads) {
    const auto entry = unreported.extract(thread);
    for (const FailurePtr& failure : entry ? c10::ArrayRef(entry.mapped()) : c10::ArrayRef<FailurePtr>()) {
      failure->is_reported = failure->has_been_raised = true;
      if (!first || failure->number < first->number) first = failure;
    }
  }
  return first;
}

void spread(const FailurePtr& failure, uint64_t source) {
  const Link& origin = links[source - first_link];
  const Doubt* doubt = origin.check_number ? origin.doubt.get() : nullptr;
  // Whether each value is lost, or only stands as if the failed write had not been made.
  std::unordered_map<const Value*, bool> spoiled;
  const auto is_lost = [&](const Value* value) {
    const auto found = spoiled.find(value);
    return found != spoiled.end() && found->second;
  };
  for (uint64_t number = source; number < next_link(); ++number) {
    const Link& link = links[number - first_link];
    const bool is_reached = number == source || std::ranges::any_of(link.inputs, [&](auto* input) { return spoiled.contains(input); });
    const bool is_wrong = number == source || std::ranges::any_of(link.inputs, is_lost);
    for (const Link::Output& output : link.outputs) {
      const bool is_left_out = output.kept && doubt && link.doubt.get() == doubt;
      if (!is_reached && !is_left_out) continue;
      const bool is_gone = is_left_out ? is_lost(output.kept) : is_wrong;
      spoiled[output.address] = is_gone;
      const ValuePtr value = output.value.lock();
      if (!value || !value->buffer) continue;
      if (is_gone) fail(*value, failure);
      else value->failure = failure;
    }
  }
}

void note_failed(uint64_t number, int64_t position, py::object error) {
  const Link& link = links[number - first_link];
  const FailurePtr failure = add_failure(hold(std::move(error)), link.thread);
  if (link.check_number && !link.doubt->failure) {
    link.doubt->failure = failure;
    link.doubt->failed_check = link.check_number;
    link.doubt->position_of_failure = position;
    link.doubt->storages_before_failure = link.storages_before;
  }
  spread(failure, number);
}

// Returns false if it has left a failure unread.
bool read_oldest_checks(bool reads_failures = true) {
  const UnreadChecks checks = unread_checks.front();
  if (checks.has_failed && !reads_failures) return false;
  PythonScope scope;
  auto failed = checks.failures();
  if (!failed.empty() && checks.kind == UnreadChecks::Of::Collective) {
    has_failed_collective = true, is_stalled = checks.is_running_collective();
  }
  if (unread_checks.empty() || unread_checks.front().links != checks.links) return true;  // A finalizer has read them.
  if (!failed.empty() && !reads_failures && !is_stalled) return !(unread_checks.front().has_failed = true);
  if (is_stalled && checks.kind == UnreadChecks::Of::Collective) links[checks.links[0] - first_link].outputs[0].kept = nullptr;
  for (auto& [node, position, error] : failed) note_failed(checks.links[node], position, std::move(error));
  std::vector<std::pair<DoubtPtr, uint64_t>> passed;
  for (uint64_t number : checks.links) {
    const Link& link = links[number - first_link];
    if (link.check_number && !link.doubt->failure) passed.emplace_back(link.doubt, link.check_number);
  }
  unread_checks.pop_front();
  const uint64_t needed = unread_checks.empty() ? next_link() : unread_checks.front().links.front();
  links.erase(links.begin(), links.begin() + (needed - first_link));
  first_link = needed;
  for (const auto& [doubt, check] : passed) note_passed(*doubt, check);
  return true;
}

// One download of the latest flag stands for the verdicts of all the programs that led to it.
void read_latest_flag(uint64_t before) {
  const auto is_covered = [&](const UnreadChecks& each) { return each.is_fine && !each.has_passed && each.links.front() < before; };
  if (std::ranges::count_if(unread_checks, is_covered) < 2) return;
  const auto is_collective = [](const UnreadChecks& each) { return each.kind == UnreadChecks::Of::Collective; };
  if (std::ranges::any_of(unread_checks, is_collective)) return;  // Only a wait for that one can time out.
  const UnreadChecks latest = *std::find_if(unread_checks.rbegin(), unread_checks.rend(), is_covered);
  PythonScope scope;
  if (!handle(latest.launched).attr("is_set")(handle(latest.is_fine)).cast<bool>()) return;
  for (UnreadChecks& each : unread_checks) {
    each.has_passed |= each.is_fine && each.doubt == latest.doubt && each.links.front() <= latest.links.front();
  }
}

struct ThreadIdentity {
  ~ThreadIdentity() { forget_doubt_of(id); }
  const ThreadId id = at::RecordFunction::currentThreadId();
};

}  // namespace

ThreadId current_thread() {
  thread_local const ThreadId own = [] {
    thread_local const ThreadIdentity identity;
    return identity.id;
  }();
  thread_local ThreadId served = own;
  if (torch::autograd::get_current_graph_task_id() == -1) return served = own;
  // Nodes that autograd's thread made itself, by recomputing, serve whom it served before.
  const auto node = torch::autograd::get_current_node();
  if (node && node->thread_id() != own) served = node->thread_id();
  return served;
}

FailurePtr add_failure(const PyRef& error, ThreadId thread, std::optional<uint64_t> storages_before) {
  return unreported[thread].emplace_back(std::make_shared<Failure>(Failure{error, thread, storages_before, ++failures_so_far}));
}

FailurePtr add_failure(const PyRef& error, const Node& node) {
  const FailurePtr earlier = unreported_launch_failure(node.thread);
  if (earlier && earlier->error == error) return earlier;
  return add_failure(error, node.thread, earlier ? *earlier->storages_before : node.storages_before);
}

PyRef current_error() {
  PythonScope scope;
  try {
    throw;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return hold(hooks().explain(error.value()));
  } catch (c10::OutOfMemoryError& error) {
    return hold(py::module_::import("torch").attr("OutOfMemoryError")(error.what_without_backtrace()));
  }
}

void fail(Value& value, const FailurePtr& failure) {
  value.set_buffer(nullptr);
  value.failure = failure;
  value.has_failed = true;
}

void give_up(const at::Tensor& tensor, py::object error) {
  Cell& cell = cell_of(tensor);
  const auto value = std::make_shared<Value>(cell.nbytes);
  fail(*value, std::make_shared<Failure>(Failure{hold(error), current_thread(), {}, 0, /*is_reported=*/true}));
  std::lock_guard lock(tape.mutex);
  cell.assign(value);
}

PyRef obstacle_to(const Node& node) {
  if (node.refusal) return node.refusal;
  if (!node.guards.empty() && node.doubt->failure) return node.doubt->failure->error;
  for (const ValuePtr& input : node.inputs) {
    if (is_failed_for(*input, node.thread)) return input->failure->error;
  }
  // Tensors that are older than a failed op stay as Strict would have left them, by raising there.
  const FailurePtr earlier = node.replaced.empty() ? nullptr : unreported_launch_failure(node.thread);
  for (const Node::Replaced& replaced : node.replaced) {
    if (earlier && replaced.storage <= *earlier->storages_before) return earlier->error;
  }
  return nullptr;
}

void raise_if_failed(const Value& value) {
  if (!is_failed_for(value, current_thread())) return;
  value.failure->has_been_raised = true;
  raise_copy(value.failure->error);
}

bool has_unreported() { return !unreported.empty() && (unreported.contains(current_thread()) || unreported.contains(kAnyThread)); }

bool has_error_to_raise() {
  const DoubtPtr doubt = find_doubt();
  return has_unreported() || (doubt && doubt->failure);
}

void raise_unreported() {
  if (!has_error_to_raise()) return;
  const DoubtPtr doubt = find_doubt();
  read_checks();  // Later ones may have failed because of this one, and must not be raised again.
  const ThreadId thread = current_thread();
  const FailurePtr unlaunched = unreported_launch_failure(thread);
  std::vector<UndoAction> undos;
  if (unlaunched) {
    for (const FailurePtr& failure : unreported[thread]) {
      for (UndoAction& undo : std::exchange(failure->undos, {})) undos.push_back(std::move(undo));
    }
  }
  for (auto undo = undos.rbegin(); undo != undos.rend(); ++undo) (*undo)(-1);
  const FailurePtr first = take_unreported({thread, kAnyThread}), undone = end_doubt();
  if (unlaunched) discard_gradients_made_after(*unlaunched->storages_before);
  if (undone) discard_gradients_made_after(doubt->storages_before_failure);
  if (first || undone) raise_copy((first ? first : undone)->error);
}

std::vector<py::object> take_errors_of_all_threads() {
  std::vector<py::object> errors;
  while (!unreported.empty()) {
    const auto entry = unreported.extract(unreported.begin());
    const Failure& first = *entry.mapped().front();
    if (!first.has_been_raised) errors.push_back(py::reinterpret_borrow<py::object>(handle(first.error)));
  }
  return errors;
}

void note_launched(c10::ArrayRef<Node*> nodes, const PyRef& executable, py::handle flags) {
  if (flags) unread_checks.push_back({UnreadChecks::Of::Program, executable, hold(py::reinterpret_borrow<py::object>(flags)), {}});
  if (unread_checks.empty()) return;
  const auto checking = std::ranges::find_if(nodes, &Node::check_number);
  const auto is_left_out = [](const Node* node) { return node->plan->check_count > 0 && !node->check_number; };
  if (checking != nodes.end() && std::ranges::none_of(nodes, is_left_out)) {
    unread_checks.back().doubt = (*checking)->doubt;
    unread_checks.back().is_fine = (*checking)->doubt->is_fine;
  }
  for (const Node* node : nodes) {
    if (node->plan->check_count > 0) unread_checks.back().links.push_back(next_link());
    Link& link = links.emplace_back(Link{{}, {}, node->thread, node->doubt, node->check_number, node->storages_before});
    for (const ValuePtr& input : node->inputs) link.inputs.push_back(input.get());
    for (const ValuePtr& output : node->outputs) link.outputs.push_back({output.get(), output, nullptr});
    for (const auto& [output, input] : node->guards) link.outputs[output].kept = node->inputs[input].get();
  }
  for (const Node* node : nodes) {
    if (node->check_number) node->doubt->links_to_last_check = next_link();
  }
}

void note_restored(const Node::Replaced& replaced) {
  if (!unread_checks.empty()) links.push_back({{replaced.before.get()}, {{replaced.after.get(), replaced.after, nullptr}}});
}

void note_collective(const Value& source, const ValuePtr& result, py::handle collective, bool replaces_source,
                     const DoubtPtr& doubt) {
  const PyRef launched = hold(py::reinterpret_borrow<py::object>(collective));
  unread_checks.push_back({UnreadChecks::Of::Collective, launched, nullptr, {next_link()}});
  const Link::Output output{result.get(), result, replaces_source ? &source : nullptr};
  links.push_back({{&source}, {output}, kAnyThread, doubt, doubt->checks, storages_made});
  doubt->links_to_last_check = doubt->links_to_last_collective = next_link();
}

void read_checks(uint64_t before, bool reads_failures) {
  read_latest_flag(before);
  while (!unread_checks.empty() && unread_checks.front().links.front() < before && read_oldest_checks(reads_failures)) {}
}

void read_checks_of(const Doubt& doubt, uint64_t last) {
  const auto is_unread = [&] { return !unread_checks.empty() && unread_checks.front().links.front() < doubt.links_to_last_check; };
  while (doubt.passed_checks < last && !doubt.failure && is_unread()) read_oldest_checks();
}

bool is_last_launch_unread(uint64_t before) { return !unread_checks.empty() && before == next_link(); }

uint64_t checks_so_far() { return next_link(); }

void read_old_checks() {
  if (links.size() > kMostLinks) {
    while (links.size() > kMostLinks / 2) read_oldest_checks();
  }
  if (unread_checks.size() <= kMostUnreadChecks) return;
  read_latest_flag(unread_checks[unread_checks.size() - kMostUnreadChecks / 2].links.front());
  // The ranks of a job must all raise at one point of the script, or their collectives no longer pair up.
  while (unread_checks.size() > kMostUnreadChecks / 2 && read_oldest_checks(!settings.is_in_job)) {}
}

bool has_running_collective() {
  const std::vector<UnreadChecks> unread(unread_checks.begin(), unread_checks.end());
  return std::ranges::any_of(unread, &UnreadChecks::is_running_collective);
}

bool is_reported_by_collective(const PyRef& error) {
  const auto is_collective = [](const UnreadChecks& checks) { return checks.kind == UnreadChecks::Of::Collective; };
  return is_between_ranks(error) && (has_failed_collective || std::ranges::any_of(unread_checks, is_collective));
}

bool has_stalled() { return is_stalled; }

}  // namespace torchtpu
