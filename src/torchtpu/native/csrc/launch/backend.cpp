#include "launch/backend.h"

#include <c10/util/ScopeExit.h>

#include "record/doubt.h"

namespace torchtpu {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As on a CUDA stream, later ops are ordered after a launched collective, so waiting is free.
class Work final : public c10d::Work {
 public:
  Work(py::object launched, Tensors results, bool blocks)
      : launched_(hold(std::move(launched))), results_(std::move(results)), blocks_(blocks) {}

  bool isCompleted() override {
    PythonScope scope;
    return handle(launched_).is_none() || handle(launched_).attr("is_finished")().cast<bool>();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!blocks_ && timeout == kNoTimeout) return true;
    PythonScope scope;
    if (!handle(launched_).is_none()) handle(launched_).attr("wait")(timeout.count() / 1e3);
    return true;
  }

  Tensors result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  PyRef launched_;
  Tensors results_;
  bool blocks_;
};

// The op's number, and the factor of a PREMUL_SUM.
std::pair<int, std::variant<double, at::Tensor>> reduction(const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return {op.op_, 1.0};
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor->tensor_factor.defined()) return {op.op_, factor->tensor_factor};
  return {op.op_, factor->double_factor};
}

class Backend final : public c10d::Backend {
 public:
  explicit Backend(py::object group)
      : c10d::Backend(group.attr("rank").cast<int>(), group.attr("size").cast<int>()), group_(hold(group)) {}

  const std::string getBackendName() const override { return "tpu_dist"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { call("start_batch", {}); }
  WorkPtr endCoalescing() override { return call("end_batch", {}); }
  void setTimeout(std::chrono::milliseconds timeout) override { call("set_timeout", {}, timeout.count() / 1e3); }
  void shutdown() override { call("shutdown", {}); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return call("broadcast", tensors, tensors[0], options.rootRank);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return call("all_reduce", tensors, tensors, reduction(options.reduceOp));
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return call("reduce", tensors, tensors[0], reduction(options.reduceOp), options.rootRank);
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return call("all_gather", outputs[0], outputs[0], inputs[0]);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions&) override {
    return call("all_gather_single", {output}, Tensors{output}, Tensors{input});
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return call("all_gather_single", outputs, outputs, inputs);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return call("all_gather_coalesced", {}, outputs, inputs);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors parts = outputs.empty() ? Tensors() : outputs[0];
    return call("gather", parts, parts, inputs[0], options.rootRank);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return call("scatter", outputs, outputs[0], inputs.empty() ? Tensors() : inputs[0], options.rootRank);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter", outputs, outputs[0], inputs[0], reduction(options.reduceOp));
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter_single", {output}, Tensors{output}, Tensors{input}, reduction(options.reduceOp));
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter_single", outputs, outputs, inputs, reduction(options.reduceOp));
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return call("all_to_all", outputs, outputs, inputs);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions&) override {
    return call("all_to_all_single", {output}, output, input, output_sizes, input_sizes);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override { return call("send", tensors, tensors[0], peer, tag); }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override { return call("recv", tensors, tensors[0], peer, tag); }
  WorkPtr recvAnysource(Tensors&, int) override {
    TORCH_CHECK(false, "tpu_dist cannot receive from any source, since both sides run one program. Pass src.");
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override { return call<true>("barrier", {}); }

 private:
  template <bool blocks = false, class... Arguments>
  WorkPtr call(const char* method, const Tensors& results, const Arguments&... arguments) {
    KernelScope scope;
    ++calls_;
    const auto leave = c10::make_scope_exit([was_inside = std::exchange(in_collective_call, true)] { in_collective_call = was_inside; });
    return c10::make_intrusive<Work>(handle(group_).attr(method)(arguments...), results, blocks);
  }

  PyRef group_;
  uint64_t calls_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(py::object group) { return c10::make_intrusive<Backend>(group); }

}  // namespace torchtpu
