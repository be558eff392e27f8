// Works out small integer ops on the host, when it already knows their inputs. Ids, masks and
// positions then need no program, and reading them needs no wait.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// A copy of a dense tensor's bytes that no mode or subclass sees being made.
at::Tensor bytes_of(const at::Tensor& dense);

constexpr int64_t kMostKnownElements = 4096;

// Whether the host would keep the contents of a storage of this type, if it had them.
bool can_be_known(c10::ScalarType dtype, size_t nbytes);
// Whether each is blank or known.
bool are_known(c10::ArrayRef<const at::Tensor*> tensors);

// Each of these returns false, and changes nothing, if the device has to do it.
bool compute_known(const c10::OperatorHandle& op, torch::jit::Stack& stack);
bool copy_known(const at::Tensor& target, const at::Tensor& source);

}  // namespace torchtpu
