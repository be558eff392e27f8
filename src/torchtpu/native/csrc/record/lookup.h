// Finds the plan for a call, and asks Python for those that it has not seen.
#pragma once

#include "record/call.h"

namespace torchtpu {

// What a call's device tensors hold right now. Valid while the tape's mutex is held.
struct Operands {
  explicit Operands(const Call& call);

  // Of the plan for these exact sizes. It is whole only if there is a view for each tensor.
  Key key;
  c10::SmallVector<Cell*, 8> cells;
  c10::SmallVector<const View*, 8> views;
  c10::SmallVector<int, 8> aliases;
  const at::Tensor* staged = nullptr;
  Padding padding;
};

// Null if Python has not given one.
std::shared_ptr<const Plan> find_plan(const Call& call, const Operands& operands);
// Asks for the views that are missing, or else for the plan. Either way it gives up the mutex.
void learn(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call, const Operands& operands,
           std::unique_lock<std::mutex>& lock);

// Those that chose to leave one of these sizes exact, or with no sizes given, all that had a choice.
void forget_plans(const std::optional<std::vector<int64_t>>& sizes);

}  // namespace torchtpu
