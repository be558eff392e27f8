#include "profile/origins.h"

#include <ATen/record_function.h>

#include <chrono>

namespace torchtpu {
namespace {

std::atomic<int> origin_watchers = 0;

struct OpenScope final : at::ObserverContext {
  PyRef scope;
};

std::unique_ptr<at::ObserverContext> enter_scope(const at::RecordFunction& range) {
  PythonScope scope;
  auto open = std::make_unique<OpenScope>();
  open->scope = hold(hooks().enter_scope(range.name()));
  return open;
}

void leave_scope(const at::RecordFunction&, at::ObserverContext* open) {
  if (!open) return;
  PythonScope scope;
  handle(static_cast<OpenScope*>(open)->scope).attr("leave")();
}

// No Python runs within a launch, so its protocol.Launch is made later.
struct KeptLaunch {
  PyRef executable;
  std::vector<std::pair<PyRef, PyRef>> calls;
  int64_t time;
  uint64_t event;
};
auto& kept_launches = immortal<std::optional<std::vector<KeptLaunch>>>();

uint64_t innermost_event() { return open_events.empty() ? 0 : open_events.back(); }

}  // namespace

void watch_origins(bool watches) {
  static at::CallbackHandle callback;
  if (watches && origin_watchers++ == 0) {
    callback = at::addGlobalCallback(at::RecordFunctionCallback(enter_scope, leave_scope).scopes({at::RecordScope::USER_SCOPE}));
  }
  if (!watches && --origin_watchers == 0) at::removeCallback(callback);
}

PyRef origin_of_op() {
  if (origin_watchers.load(std::memory_order_relaxed) == 0) return nullptr;
  PythonScope scope;
  return hold(hooks().origin_of_op(innermost_event()));
}

py::list exchange_keeps_launches(bool keeps) {
  const auto kept = std::exchange(kept_launches, keeps ? std::optional(std::vector<KeptLaunch>()) : std::nullopt);
  py::list launches;
  if (!kept) return launches;
  for (const KeptLaunch& launch : *kept) {
    py::list calls;
    for (const auto& [step, origin] : launch.calls) calls.append(py::make_tuple(handle(step), handle_or_none(origin)));
    launches.append(protocol("Launch")(handle(launch.executable), calls, launch.time, launch.event));
  }
  return launches;
}

void note_launch(const PyRef& executable, c10::ArrayRef<Node*> nodes) {
  if (!kept_launches) return;
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  KeptLaunch& launch = kept_launches->emplace_back(KeptLaunch{executable, {}, now.count(), innermost_event()});
  for (const Node* node : nodes) launch.calls.emplace_back(node->plan->step, node->origin);
}

}  // namespace torchtpu
