#include "launch/failures.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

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
    bool survives_failed_check;
  };

  c10::SmallVector<const Value*, 4> inputs;
  c10::SmallVector<Output, 2> outputs;
  ThreadId thread = kAnyThread;
};

// A launch that may yet turn out to have failed, and the numbers of the links that would be at fault.
struct UnreadChecks {
  enum class Of { Program, Collective };

  Of kind;
  // An Executable and the flags that it produced, or a Collective.
  PyRef launched, flags;
  std::vector<uint64_t> links;

  bool is_running_collective() const {
    return kind == Of::Collective && !handle(launched).attr("is_finished")().cast<bool>();
  }

  // Waits. Each error comes with its position in `links`.
  std::vector<std::pair<size_t, py::object>> failures() const {
    if (kind == Of::Program) return handle(launched).attr("failures")(handle(flags)).cast<decltype(failures())>();
    const py::object error = handle(launched).attr("failure")();
    if (error.is_none()) return {};
    return {{0, error}};
  }
};

auto& unreported = immortal<std::vector<FailurePtr>>();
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
  for (const FailurePtr& failure : unreported) {
    if (failure->thread == thread && failure->storages_before) return failure;
  }
  return nullptr;
}

// Strict would have stopped before making these gradients, and a retry must not add to them.
void discard_gradients_made_after(uint64_t storages) {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!nodes) return;
  for (torch::autograd::Node* node : *nodes) {
    auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (!leaf) continue;
    at::Tensor& gradient = leaf->variable.mutable_grad();
    const bool is_ours = gradient.defined() && gradient.is_privateuseone() && gradient.has_storage() &&
                         !gradient.key_set().has(c10::DispatchKey::Python);
    if (is_ours && cell_of(gradient).serial > storages) gradient.reset();
  }
}

void spread(const FailurePtr& failure, uint64_t source) {
  // Whether each value is lost, or only stands as if the failed write had not been made.
  std::unordered_map<const Value*, bool> spoiled;
  for (uint64_t number = source; number < next_link(); ++number) {
    const Link& link = links[number - first_link];
    bool is_reached = number == source, reads_lost = false;
    for (const Value* input : link.inputs) {
      if (const auto found = spoiled.find(input); found != spoiled.end()) is_reached = true, reads_lost |= found->second;
    }
    if (!is_reached) continue;
    for (const Link::Output& output : link.outputs) {
      const bool is_lost = spoiled[output.address] = number == source ? !output.survives_failed_check : reads_lost;
      const ValuePtr value = output.value.lock();
      if (!value || !value->buffer) continue;
      if (is_lost) fail(*value, failure);
      else value->failure = failure;
    }
  }
}

void read_oldest_checks() {
  const UnreadChecks checks = unread_checks.front();
  PythonScope scope;
  auto failed = checks.failures();
  if (!failed.empty() && checks.kind == UnreadChecks::Of::Collective) {
    has_failed_collective = true, is_stalled = checks.is_running_collective();
  }
  if (unread_checks.empty() || unread_checks.front().links != checks.links) return;  // A finalizer has read them.
  for (auto& [position, error] : failed) {
    const uint64_t link = checks.links[position];
    spread(add_failure(hold(std::move(error)), links[link - first_link].thread), link);
  }
  unread_checks.pop_front();
  const uint64_t needed = unread_checks.empty() ? next_link() : unread_checks.front().links.front();
  links.erase(links.begin(), links.begin() + (needed - first_link));
  first_link = needed;
}

}  // namespace

ThreadId current_thread() {
  thread_local const ThreadId own = at::RecordFunction::currentThreadId();
  thread_local ThreadId served = own;
  if (torch::autograd::get_current_graph_task_id() == -1) return served = own;
  // Nodes that autograd's thread made itself, by recomputing, serve whom it served before.
  const auto node = torch::autograd::get_current_node();
  if (node && node->thread_id() != own) served = node->thread_id();
  return served;
}

FailurePtr add_failure(const PyRef& error, ThreadId thread, std::optional<uint64_t> storages_before) {
  return unreported.emplace_back(std::make_shared<Failure>(Failure{error, thread, storages_before}));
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
}

PyRef obstacle_to(const Node& node) {
  if (node.refusal) return node.refusal;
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

bool has_unreported() {
  return std::ranges::any_of(unreported, [](const auto& failure) { return belongs_to(*failure, current_thread()); });
}

void raise_unreported() {
  if (unreported.empty()) return;
  // A lost peer fails every collective under way. They are reported as one, so that the script can then save.
  if (std::ranges::any_of(std::vector(unreported), is_between_ranks, &Failure::error)) read_checks();
  const ThreadId thread = current_thread();
  const FailurePtr unlaunched = unreported_launch_failure(thread);
  PyRef first;
  std::erase_if(unreported, [&](const FailurePtr& failure) {
    if (!belongs_to(*failure, thread)) return false;
    if (!first) first = failure->error;
    return failure->is_reported = failure->has_been_raised = true;
  });
  if (unlaunched) discard_gradients_made_after(*unlaunched->storages_before);
  if (first) raise_copy(first);
}

void note_launched(c10::ArrayRef<Node*> nodes, const PyRef& executable, py::handle flags) {
  if (flags) unread_checks.push_back({UnreadChecks::Of::Program, executable, hold(py::reinterpret_borrow<py::object>(flags)), {}});
  if (unread_checks.empty()) return;
  for (const Node* node : nodes) {
    if (node->plan->has_checks) unread_checks.back().links.push_back(next_link());
    Link& link = links.emplace_back();
    link.thread = node->thread;
    for (const ValuePtr& input : node->inputs) link.inputs.push_back(input.get());
    for (size_t i = 0; i < node->outputs.size(); ++i) {
      const bool survives = node->plan->guards_writes && node->plan->outputs[i].overwritten_input >= 0;
      link.outputs.push_back({node->outputs[i].get(), node->outputs[i], survives});
    }
  }
}

void note_restored(const Node::Replaced& replaced) {
  if (!unread_checks.empty()) links.push_back({{replaced.before.get()}, {{replaced.after.get(), replaced.after, true}}});
}

void note_collective(const Value& source, const ValuePtr& result, py::handle collective) {
  const PyRef launched = hold(py::reinterpret_borrow<py::object>(collective));
  unread_checks.push_back({UnreadChecks::Of::Collective, launched, nullptr, {next_link()}});
  links.push_back({{&source}, {{result.get(), result, false}}});
}

void read_checks(uint64_t before) {
  while (!unread_checks.empty() && unread_checks.front().links.front() < before) read_oldest_checks();
}

uint64_t checks_so_far() { return next_link(); }

void read_old_checks() {
  if (unread_checks.size() <= kMostUnreadChecks && links.size() <= kMostLinks) return;
  while (unread_checks.size() > kMostUnreadChecks / 2 || links.size() > kMostLinks / 2) read_oldest_checks();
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
