// Copies to, from and within the device.
#pragma once

#include "device/storage.h"

namespace torchtpu {

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking);
c10::Scalar read_scalar(const at::Tensor& tensor);

// A copy of the tensor, as a buffer that nothing else holds.
py::object export_buffer(const at::Tensor& tensor);
// Gives a new, contiguous tensor a buffer that nothing else holds.
void import_buffer(const at::Tensor& tensor, py::object buffer);

// Fills the new, contiguous `result` by a collective of `source`. A reduction takes the place of
// `source`, and reuses its memory if nothing else holds that.
void copy_by_collective(const at::Tensor& source, const at::Tensor& result, py::handle collective, bool is_reduction);

// Gives the storage a buffer that it shares with no other, in the shape of this view of it.
void give_exact_buffer(const at::Tensor& whole);

// Sends a storage's staged bytes to the device. Raw ones are typed as the tensor that first uses them.
void upload_staged(const at::Tensor& tensor);

// Beyond this, two more transfers cost more than compiling a program to pad it.
constexpr size_t kMostBytesPaddedOnHost = 8 << 20;
inline bool is_small_upload(const Value& value) { return value.is_upload && value.nbytes <= kMostBytesPaddedOnHost; }

// Gives the tensor's buffer these bounds with no program, if it is a small upload. Returns whether it did.
// What the host works out from known values has no bounds, so bounds that must pass on end that.
bool pad_on_host(const at::Tensor& tensor, const std::vector<int64_t>& bounds, bool stays_known);
// The same for any buffer, with a program if need be.
void pad_buffer(const at::Tensor& tensor, const std::vector<int64_t>& bounds);

BufferType buffer_type(const at::Tensor& tensor);
bool is_upload(const at::Tensor& tensor);

}  // namespace torchtpu
