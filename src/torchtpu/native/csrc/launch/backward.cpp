#include "launch/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "capture/capture.h"
#include "launch/failures.h"
#include "launch/launcher.h"
#include "record/doubt.h"

namespace torchtpu {
namespace {

template <class Function>
void for_each_leaf(Function function) {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!nodes) return;
  for (torch::autograd::Node* node : *nodes) {
    if (auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) function(leaf->variable);
  }
}

// Gives the pass's leaves the gradients that they have now.
UndoAction gradients_as_they_are() {
  std::vector<std::pair<WeakTensor, at::Tensor>> gradients;
  for_each_leaf([&](const at::Tensor& leaf) {
    // A marked function's gradients must die within it, and no pass there replaces one.
    if (!settings.is_spmd || !leaf.grad().defined()) gradients.emplace_back(leaf.getIntrusivePtr(), leaf.grad());
  });
  return [gradients = std::move(gradients)](int64_t) {
    for (const auto& [leaf, gradient] : gradients) set_gradient(leaf, gradient);
  };
}

struct Pass {
  void end() {
    // The pass outlives backward(), and PyTorch cannot swap a tensor to which there is a weak reference.
    if (const UndoAction taken = std::exchange(undo, nullptr)) {
      std::lock_guard lock(tape.mutex);
      add_undo(taken);
    }
    // A pass within another, as checkpointing makes, must not stop that one halfway.
    if (settings.is_spmd || torch::autograd::get_current_node()) return;
    std::unique_lock lock(tape.mutex);
    const bool may_have_failed = tape.fuses(current_thread()) || current_doubt();
    lock.unlock();
    if (may_have_failed) settle("a backward pass has ended");
  }

  UndoAction undo;
  OpenPass open;
};

}  // namespace

void watch_backward() {
  thread_local int latest_pass = -1;
  const int id = torch::autograd::get_current_graph_task_id();
  if (id == -1 || std::exchange(latest_pass, id) == id || Capture::current()) return;
  const auto pass = std::make_shared<Pass>();
  if (find_doubt() || settings.is_in_job) pass->undo = gradients_as_they_are();
  // Queued twice, it comes after the callbacks with which DDP and FSDP finish the pass.
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine, pass] { engine.queue_callback([pass] { pass->end(); }); });
}

void discard_gradients_made_after(uint64_t storages) {
  for_each_leaf([&](const at::Tensor& leaf) {
    if (leaf.grad().defined() && has_cell(leaf.grad()) && cell_of(leaf.grad()).serial > storages) leaf.mutable_grad().reset();
  });
}

}  // namespace torchtpu
