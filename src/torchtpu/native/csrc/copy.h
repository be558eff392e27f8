// Copies to, from and within the device.
#pragma once

#include "storage.h"

namespace torchtpu {

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking);
c10::Scalar read_scalar(const at::Tensor& tensor);

// Sends a storage's raw bytes to the device, typed as the tensor that first uses them.
void upload_staged(const at::Tensor& tensor);

}  // namespace torchtpu
