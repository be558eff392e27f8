// Devices, streams and events. All streams share one in-order queue, so waiting is free.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "capture/capture.h"
#include "device/registration.h"
#include "launch/launcher.h"

namespace torchtpu {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::StreamId current_stream = 0;

c10::Stream stream_with_id(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, this_device(), id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return this_device(); }
  void setDevice(c10::Device device) const override { select_device(device); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceCapability getDeviceCapability(c10::Device) const override { return {}; }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_device({kDeviceType, index});
    synchronize();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = this_device();
    select_device(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    check_device(device);
    return stream_with_id(current_stream);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    check_device(device);
    return stream_with_id(++last_id);
  }

  c10::Stream getDefaultStream(c10::Device) const override { return stream_with_id(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  bool queryStream(const c10::Stream&) const override { return is_idle(); }
  bool isStreamCapturing(const c10::Stream&) const override { return Capture::current(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with_id(std::exchange(current_stream, stream.id()));
  }

  // PJRT has no device timestamps, so an event with timing waits and reads the host's clock.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (flag == c10::EventFlag::BACKEND_DEFAULT) synchronize();
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || is_idle(); }
  void synchronizeEvent(void*) const override { synchronize(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
};

}  // namespace

void register_guard() { c10::impl::registerDeviceGuard(kDeviceType, new Guard()); }

}  // namespace torchtpu
