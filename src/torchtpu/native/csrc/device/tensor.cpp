// Kernels that only make or change a tensor's metadata.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/native/transformers/attention.h>

#include "capture/capture.h"
#include "device/copy.h"
#include "device/registration.h"
#include "record/tape.h"

namespace torchtpu {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// A blank storage takes its first tensor's shape, so that writes to slices keep that shape.
void shape_blank_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const bool is_whole = covers_storage(tensor);
  std::lock_guard lock(tape.mutex);
  Cell& cell = cell_of(tensor);
  if (cell.value) return;
  if (is_whole) cell.type = BufferType::of(tensor);
  else if (cell.nbytes % tensor.element_size() == 0) {
    cell.type = BufferType::flat(tensor.scalar_type(), cell.nbytes / tensor.element_size());
  }
}

bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory();
}

at::Tensor as_uninitialized(at::Tensor tensor) {
  shape_blank_storage(tensor);
  return fills_new_memory() ? at::native::fill_empty_deterministic_(tensor) : tensor;
}

void check_options(std::optional<at::Device> device, std::optional<bool> pin_memory) {
  if (device) select_device(*device);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pin_memory,
                 std::optional<at::MemoryFormat> format) {
  check_options(device, pin_memory);
  return as_uninitialized(
      at::detail::empty_generic(sizes, device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pin_memory) {
  check_options(device, pin_memory);
  return as_uninitialized(
      at::detail::empty_strided_generic(sizes, strides, device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype)));
}

// A tensor that is made like a padded one will be padded like it.
at::Tensor empty_like(const at::Tensor& model, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                      std::optional<at::Device> device, std::optional<bool> pin_memory,
                      std::optional<at::MemoryFormat> format) {
  at::Tensor made = at::native::empty_like(model, dtype, layout, device, pin_memory, format);
  if (!has_cell(made) || !has_cell(model) || !covers_storage(made) || !covers_storage(model)) return made;
  if (made.strides() != model.strides() && !(made.is_contiguous() && model.is_contiguous())) return made;
  std::lock_guard lock(tape.mutex);
  const BufferType& padded = cell_of(model).type;
  Cell& blank = cell_of(made);
  if (!padded.bounds.empty() && !blank.value && padded.dtype == model.scalar_type() && blank.type.dtype == made.scalar_type()) {
    blank.type = {blank.type.dtype, padded.shape, padded.bounds};
  }
  return made;
}

at::Tensor zero_tensor(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                       std::optional<at::Device> device, std::optional<bool> pin_memory) {
  check_options(device, pin_memory);
  return at::detail::empty_generic(sizes, device_allocator(), kDeviceKeys.add(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

void set_geometry(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  const size_t needed = at::detail::computeStorageNbytes(sizes, strides, tensor.element_size(), offset);
  if (c10::multiply_integers(sizes) > 0 && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  const int64_t old_nbytes = tensor.storage().nbytes();
  const bool keeps_strides = tensor.sizes() == sizes;
  set_geometry(tensor, sizes, keeps_strides ? at::DimVector(tensor.strides()) : c10::contiguous_strides(sizes),
               tensor.storage_offset());
  if (format) {
    TORCH_CHECK(*format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  shape_blank_storage(tensor);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(tensor, old_nbytes);
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides) {
  at::native::checkSetStorage(tensor, std::move(storage), offset, sizes, strides);
  set_geometry(tensor, sizes, strides.empty() ? c10::contiguous_strides(sizes) : at::DimVector(strides), offset);
  return tensor;
}

at::Tensor& set_empty(at::Tensor& tensor) {
  return set_storage(tensor, at::Storage(at::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

// `module.to("tpu")` swaps a parameter's data, and so keeps tied weights tied, only if this holds.
bool can_swap_data(const at::Tensor& tensor, const at::Tensor& other) {
  const auto is_dense = [](const at::Tensor& candidate) {
    return (candidate.is_cpu() || candidate.is_privateuseone()) && candidate.key_set().has(c10::DispatchKey::Dense) &&
           candidate.layout() == at::kStrided && !candidate.is_nested();
  };
  return (is_dense(tensor) && is_dense(other)) || at::native::_has_compatible_shallow_copy_type(tensor, other);
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double, bool is_causal, std::optional<double>,
                         bool enable_gqa) {
  // The fused op has no rules for torch.func or forward-mode AD.
  const auto suits = [](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.is_floating_point() && tensor.sym_numel() > 0 && !tensor._fw_grad(0).defined();
  };
  const bool is_transformed = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
  const at::Context& allowed = at::globalContext();
  const bool is_allowed = allowed.userEnabledOverrideableSDP() || allowed.userEnabledFlashSDP() ||
                          allowed.userEnabledMemEfficientSDP() || allowed.userEnabledCuDNNSDP();
  const bool is_fused = is_allowed && !is_transformed && suits(query) &&
                        suits(key) && suits(value) && query.sym_size(0) == key.sym_size(0) &&
                        key.sym_sizes().slice(0, 2) == value.sym_sizes().slice(0, 2) &&
                        !(is_causal && mask && mask->defined()) &&
                        (enable_gqa ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1));
  return static_cast<int64_t>(is_fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

}  // namespace

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  ensure_started();
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  if (nbytes == storage.nbytes()) return;
  if (const Capture* capture = Capture::current(); capture && storage.nbytes() > 0 && cell_of(storage).serial <= capture->storages_before) {
    refuse_in_capture("Resizing the storage of an older tensor", "Give it its size before the capture.");
  }
  const c10::Storage resized(c10::Storage::use_byte_size_t(), nbytes, device_allocator(), true);
  std::unique_lock lock(tape.mutex);
  const bool has_data = cell_of(storage).value != nullptr;
  at::ScalarType dtype = cell_of(storage).type.dtype;
  lock.unlock();

  if (has_data && nbytes > 0) {
    if (nbytes % c10::elementSize(dtype) != 0) dtype = at::kByte;
    const auto flat = [&](const c10::Storage& bytes) {
      return at::empty({0}, at::device(this_device()).dtype(dtype)).set_(bytes);
    };
    const at::Tensor target = flat(resized), source = flat(storage);
    shape_blank_storage(target);
    const int64_t kept = std::min(target.numel(), source.numel());
    target.narrow(0, 0, kept).copy_(source.narrow(0, 0, kept));
  }
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(nbytes);
  cell_of(storage);  // A capture learns where the cell has gone.
}

void register_tensor_kernels() {
  torch::Library& aten = library("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("empty_like", empty_like);
  aten.impl("_efficientzerotensor", zero_tensor);
  aten.impl("resize_", resize);
  aten.impl("set_", set_empty);
  aten.impl("set_.source_Storage", at::native::set_);
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  aten.impl("copy_", copy);
  aten.impl("_lazy_clone", [](const at::Tensor& tensor) { return tensor.clone(); });  // Every clone is lazy.
  aten.impl("_local_scalar_dense", read_scalar);
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library("aten", c10::DispatchKey::AutogradPrivateUse1).impl("_has_compatible_shallow_copy_type", can_swap_data);
  aten.impl("_fused_sdp_choice", choose_attention);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace torchtpu
