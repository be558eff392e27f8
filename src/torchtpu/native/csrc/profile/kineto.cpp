// Gives torch.profiler the device's activity. Python collects it: see protocol.Profile.
#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include "device/registration.h"
#include "profile/origins.h"

namespace torchtpu {
namespace {

using libkineto::ActivityType;

// A profile that fails must not take the program with it, and Kineto expects no exceptions.
template <class Function>
void call_quietly(Function function) {
  PlanningScope scope;
  try {
    function();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("profiling the tpu device");
  }
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(const libkineto::Config& config) : options_(config.getCustomConfig()) {}

  void start() override {
    call_quietly([&] { profile_ = hold(hooks().start_profile(options_)); });
  }

  void stop() override {
    if (!profile_) return;
    call_quietly([&] {
      for (py::handle activity : handle(std::exchange(profile_, nullptr)).attr("stop")()) add(activity);
    });
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_event, int64_t, int64_t) override {
    for (const auto& activity : buffer_->activities) {
      if (activity->id) activity->linked = find_event(activity->id);
    }
    processTrace(logger);
  }

  void processTrace(libkineto::ActivityLogger& logger) override {
    for (const auto& activity : buffer_->activities) activity->log(logger);
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    return std::make_unique<libkineto::DeviceInfo>(libkineto::DeviceInfo{device_, kAfterProcesses, "tpu", "tpu"});
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    libkineto::ResourceInfo queue{0, 0, 0, "programs"};  // The order of these differs between releases.
    queue.deviceId = device_;
    return {queue};
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }
  std::vector<std::string> errors() override { return {}; }
  void pushCorrelationId(uint64_t event) override { open_events.push_back(event); }
  void popCorrelationId() override {
    if (!open_events.empty()) open_events.pop_back();
  }

 private:
  static constexpr int64_t kAfterProcesses = 5'000'000;

  void add(py::handle given) {
    const auto thread = field<std::optional<int32_t>>(given, "thread");
    buffer_->emplace_activity(buffer_->span, thread ? ActivityType::PRIVATEUSE1_RUNTIME : ActivityType::CONCURRENT_KERNEL,
                              field<std::string>(given, "name"));
    libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
    activity.startTime = field<int64_t>(given, "start");
    activity.endTime = field<int64_t>(given, "end");
    activity.id = field<int32_t>(given, "event");
    activity.device = thread ? libkineto::processId() : device_;
    activity.resource = activity.threadId = thread.value_or(0);
    for (const auto& [key, text] : field<std::map<std::string, std::string>>(given, "details")) activity.addMetadataQuoted(key, text);
  }

  const std::string options_;
  const int64_t device_ = this_device().index();
  PyRef profile_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
  using Types = std::set<ActivityType>;

  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return types_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(const Types& wanted, const libkineto::Config& config) override {
    if (!wanted.contains(ActivityType::PRIVATEUSE1_RUNTIME) || is_in_bad_fork()) return nullptr;
    return std::make_unique<Session>(config);
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(int64_t, int64_t, const Types& wanted,
                                                                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

  const std::string name_ = "tpu";
  const Types types_{ActivityType::CONCURRENT_KERNEL, ActivityType::PRIVATEUSE1_RUNTIME};
};

}  // namespace

void register_profiler() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
}

}  // namespace torchtpu
