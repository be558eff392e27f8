// `torch.accelerator.Graph`, which forwards to Python.
#include <ATen/core/GraphImplInterface.h>

#include "device/devices.h"
#include "device/registration.h"
#include "python.h"

namespace torchtpu {
namespace {

class Graph final : public at::GraphImplInterface {
 public:
  explicit Graph(const at::GraphImplArgs& arguments) {
    PythonScope scope;
    graph_ = hold(hooks().new_graph(arguments.keep_graph));
  }

  ~Graph() override {
    graph_ = nullptr;
    if (PyGILState_Check()) release_dropped();  // It holds tensors.
  }

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode) override {
    static std::atomic<c10::CaptureId_t> pools = 0;
    call("capture_begin");
    pool_ = pool.first || pool.second ? pool : c10::MempoolId_t{++pools, 0};
  }
  void capture_end() override { call("capture_end"); }
  void instantiate() override { call("instantiate"); }
  void replay() override { call("replay"); }
  void reset() override { call("reset"); }
  // XLA gives a program its memory at each launch, so all graphs share it anyway.
  c10::MempoolId_t pool() const override { return pool_; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& path) override { call("debug_dump", path); }

 private:
  template <class... Arguments>
  void call(const char* method, const Arguments&... arguments) {
    PythonScope scope;
    handle(graph_).attr(method)(arguments...);
  }

  PyRef graph_;
  c10::MempoolId_t pool_{0, 0};
};

}  // namespace

void register_graph() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kDeviceType, /*lower_case=*/false),
                                    [](at::GraphImplArgs arguments) { return std::make_unique<Graph>(arguments); });
}

}  // namespace torchtpu
