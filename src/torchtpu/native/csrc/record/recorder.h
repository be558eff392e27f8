// The kernel of every claimed op: it looks up a plan, allocates results and appends a node.
#pragma once

#include <torch/library.h>

#include "record/tape.h"

namespace torchtpu {

class Recorder final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack);

  // Whether an argument's numbers are passed at run time, and the values that are not.
  struct Parameter {
    bool is_operand;
    std::vector<double> special_values;
  };

 private:
  void describe(const c10::OperatorHandle& op);
  void record_in_pieces(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack);

  std::atomic<bool> described_ = false;
  bool is_pointwise_ = false;
  std::vector<Parameter> parameters_;
};

// A hash of this thread's settings that change what the same Python records.
uint64_t ambient_settings();

}  // namespace torchtpu
