#include "device/copy.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>

#include "capture/capture.h"
#include "launch/downloads.h"
#include "launch/launcher.h"
#include "record/doubt.h"
#include "record/known.h"

namespace torchtpu {
namespace {

// Up to this size, reading a whole buffer costs less than compiling a program to slice it.
constexpr size_t kSmallBufferBytes = 256 << 10;

bool is_plain(const at::Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

ValuePtr upload(const at::Tensor& dense, const BufferType& type) {
  auto value = std::make_shared<Value>(type.bytes_on_device());
  let_upload_overtake_queue(value->nbytes);
  PythonScope scope;
  release_dropped();
  check_room_for(value->nbytes);
  value->is_upload = true;
  value->set_buffer(hold(hooks().upload(py::memoryview::from_memory(dense.const_data_ptr(), dense.nbytes()),
                                        type.dtype, type.padded_shape())));
  return value;
}

void assign(const at::Tensor& tensor, ValuePtr value, const BufferType& type) {
  std::lock_guard lock(tape.mutex);
  Cell& cell = cell_of(tensor);
  cell.assign(std::move(value));
  cell.type = type;
}

void overwrite(const at::Tensor& tensor, ValuePtr value, const BufferType& type) {
  {
    std::lock_guard lock(tape.mutex);
    keep_for_undo(tensor.storage(), cell_of(tensor));
  }
  assign(tensor, std::move(value), type);
}

// copy_ itself arrives in this file, so the recorder has it under the name of PyTorch's hook for it.
void record_copy(const at::Tensor& target, const at::Tensor& source) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard keep_bits(c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}));
  at::_copy_from(source, target);
}

void copy_on_device(const at::Tensor& target, const at::Tensor& source) {
  if (target.dtype() == source.dtype() && target.sizes() == source.sizes() && is_plain(target) &&
      is_plain(source) && covers_storage(target) && covers_storage(source) &&
      (target.strides() == source.strides() || (target.is_contiguous() && source.is_contiguous()))) {
    std::unique_lock lock(tape.mutex);
    Cell &to = cell_of(target), &from = cell_of(source);
    if (to.value && from.value && from.value->was_queued && !from.value->on_device) {
      lock.unlock();
      wait_for_queue();
      lock.lock();
    }
    // A source that may yet fail must not take the place of the target's contents.
    // A capture fails as a whole, but must leave a buffer of the type that it found, and guard older storages.
    const Capture* capture = Capture::current();
    const bool is_settled = capture ? from.value && to.type == from.type && (to.serial > capture->storages_before || to.value == from.value)
                                    : !from.value || from.value->on_device || from.value->staged.defined();
    if (!to.value || is_settled || (!capture && to.value->is_lost())) {
      if (to.value != from.value) keep_for_undo(target.storage(), to);
      to.assign(from.value);
      to.type = from.type;
      return;
    }
  }
  if (!copy_known(target, source)) record_copy(target, source);
}

// The copy's buffer has the tensor's own shape, and no padding.
at::Tensor exact_copy(const at::Tensor& source) {
  at::Tensor plain = at::empty(source.sizes(), source.options());
  const auto restore = c10::make_scope_exit([did = std::exchange(drops_padding, true)] { drops_padding = did; });
  record_copy(plain, source);
  return plain;
}

// They show a step's length before any op does.
void note_if_ids(const at::Tensor& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  if (tensor.dim() != 2 || (dtype != at::kLong && dtype != at::kInt && dtype != at::kBool)) return;
  if (tensor.nbytes() > kMostBytesPaddedOnHost || settings.padding == Padding::Drop) return;
  PythonScope scope;
  hooks().note_ids(tensor.size(0), tensor.size(1));
}

void copy_to_device(const at::Tensor& target, const at::Tensor& source) {
  if (Capture* capture = Capture::current()) return copy_on_device(target, capture->upload(source, target.options()));
  if (!covers_storage(target) || !is_plain(target) || source.numel() != target.numel()) {
    at::Tensor uploaded = at::empty(source.sizes(), target.options());
    copy_to_device(uploaded, source);
    return copy_on_device(target, uploaded);
  }
  note_if_ids(target);
  const BufferType type = BufferType::of(target);
  const bool is_raw = type.dtype == at::kByte && type.shape.size() <= 1;
  at::Tensor dense = source;
  if (is_raw || !source.is_cpu() || source.dtype() != target.dtype() || source.sizes() != target.sizes() ||
      source.strides() != target.strides() || !is_plain(source) || source._is_zerotensor()) {
    dense = at::empty_strided(target.sizes(), target.strides(), target.options().device(at::kCPU)).copy_(source);
  }
  const ValuePtr value = is_raw ? std::make_shared<Value>(dense.nbytes()) : upload(dense, type);
  if (is_raw) value->staged = dense;
  if (can_be_known(type.dtype, dense.nbytes())) value->known = bytes_of(dense);
  overwrite(target, value, type);
}

// Keeps a value alive, and its buffer from being donated.
struct Reading {
  explicit Reading(const at::Tensor& tensor) {
    std::lock_guard lock(tape.mutex);
    value = cell_of(tensor).value;
    type = cell_of(tensor).type;
    if (value) ++value->readers;
  }
  ~Reading() {
    if (value) --value->readers;
  }
  ValuePtr value;
  BufferType type;
};

// The same contents in another form, unless another thread has written since the reading.
void replace(const at::Tensor& tensor, const Reading& reading, ValuePtr value, const BufferType& type) {
  std::lock_guard lock(tape.mutex);
  Cell& cell = cell_of(tensor);
  if (cell.value != reading.value) return;
  cell.assign(std::move(value));
  cell.type = type;
}

at::Tensor without_padding(const at::Tensor& padded, const BufferType& type) {
  return padded.as_strided(type.shape, padded.strides());
}

// The buffer's elements on the host. They may alias the device's memory.
at::Tensor download(const PyRef& buffer, const BufferType& type) {
  PythonScope scope;
  py::buffer downloaded = hooks().download(handle(buffer));
  void* bytes = downloaded.request().ptr;
  const auto keep_alive = [array = hold(std::move(downloaded))](void*) {};
  at::Tensor padded = at::from_blob(bytes, type.padded_shape(), keep_alive, at::dtype(type.dtype));
  return type.bounds.empty() ? padded : without_padding(padded, type).contiguous();
}

// Where a tensor's elements lie among its storage's, which it does not keep alive.
struct Placed {
  explicit Placed(const at::Tensor& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset() * tensor.element_size()),
        dtype(tensor.scalar_type()), is_conj(tensor.is_conj()), is_neg(tensor.is_neg()) {}

  at::Tensor within(void* bytes) const {
    at::Tensor view = at::from_blob(static_cast<char*>(bytes) + offset, sizes, strides, at::dtype(dtype));
    view._set_conj(is_conj);
    view._set_neg(is_neg);
    return view;
  }

  at::DimVector sizes, strides;
  int64_t offset;
  c10::ScalarType dtype;
  bool is_conj, is_neg;
};

bool copy_to_host_later(const at::Tensor& target, const at::Tensor& source, const Reading& reading) {
  if (settings.mode == Mode::Debug || settings.is_spmd || !target.is_cpu() || !target.is_pinned()) return false;
  const auto fill = [to = Placed(target), from = Placed(source), type = reading.type](const PyRef& transfer, void* bytes) {
    const at::Tensor elements = download(transfer, type);
    to.within(bytes).copy_(from.within(elements.data_ptr()));
  };
  return download_later(target, reading.value, fill);
}

void copy_to_host(const at::Tensor& target, const at::Tensor& source, bool non_blocking = false) {
  if (Capture::current()) {
    refuse_in_capture("A read of a tensor's values by the host",
                      "That is what .item(), .cpu(), print and `if tensor` do, and ops whose result's shape depends on values, "
                      "such as nonzero, unique and indexing by a mask. Return the tensor and read it after the step, or keep "
                      "shapes fixed with torch.where or masked_fill.");
  }
  const size_t storage_bytes = cell_of(source).nbytes;
  const bool can_be_sliced = !has_tpu_limits || source.scalar_type() != at::kComplexDouble;
  if (can_be_sliced && storage_bytes > std::max(kSmallBufferBytes, 2 * source.nbytes())) {
    return copy_to_host(target, source.clone(), non_blocking);
  }
  at::native::checkInBoundsForStorage(source.sizes(), source.strides(), source.storage_offset(), source.dtype(),
                                      source.storage());
  const Reading reading(source);
  const bool is_on_host = !reading.value || reading.value->known.defined() || reading.value->staged.defined();
  if (non_blocking && !is_on_host && copy_to_host_later(target, source, reading)) return;
  if (has_unfilled_targets()) overwrite_download(target), wait_for_downloads_to(storage_of(target));
  if (!reading.value) return void(target.zero_());

  at::Tensor elements = reading.value->known.defined() ? reading.value->known : reading.value->staged;
  counters.iteration += reading.value->known.defined();
  if (!is_on_host) elements = download(buffer_of(*reading.value), reading.type);
  target.copy_(Placed(source).within(elements.data_ptr()));
}

}  // namespace

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  ensure_started();
  if (target.is_same(source) || target.is_meta()) return target;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()), "copy_: a tensor of size ", source.sizes(),
              " cannot be broadcast to the target's size ", target.sizes());
  at::assert_no_internal_overlap(target);
  if (target.numel() == 0) return target;
  if (target.device().type() != kDeviceType) copy_to_host(target, source, non_blocking);
  else if (source.device().type() != kDeviceType) copy_to_device(target, source);
  else copy_on_device(target, source);
  if (Capture* capture = Capture::current()) capture->update_mirrors();
  limit_undos();
  return target;
}

c10::Scalar read_scalar(const at::Tensor& tensor) {
  ensure_started();
  TORCH_CHECK(tensor.numel() == 1, "a Tensor with ", tensor.numel(), " elements cannot be converted to Scalar");
  const at::Tensor host = at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  copy_to_host(host, tensor);
  return at::_local_scalar_dense(host);
}

void copy_by_collective(const at::Tensor& source, const at::Tensor& result, py::handle collective, bool is_reduction) {
  // Every rank's buffer must have one type, however its tensor lies in its storage.
  at::Tensor plain = source;
  upload_staged(source);
  if (is_reduction) flush();  // So that no pending op still reads it.
  const auto is_buffer = [&] {
    std::lock_guard lock(tape.mutex);
    const Cell& cell = cell_of(source);
    if (!cell.value || cell.value->staged.defined() || cell.type != BufferType::of(source)) return false;
    return !is_reduction || (cell.value->cells == 1 && cell.value->readers == 0);
  };
  if (!source.is_contiguous() || !is_plain(source) || !covers_storage(source) || !is_buffer()) {
    plain = exact_copy(source);
  }
  const Reading reading(plain);
  const auto value = std::make_shared<Value>(BufferType::of(result).bytes_on_device());
  value->is_replicated = is_reduction && tape.has_gradients;
  launch_collective(*reading.value, value, collective, is_reduction);
  assign(result, value, BufferType::of(result));
  if (is_reduction) assign(plain, value, BufferType::of(result));
}

py::object export_buffer(const at::Tensor& tensor) {
  refuse_in_capture("Giving a tensor to JAX", "Use torchtpu.pallas.custom_jax_kernel within the step.");
  const Reading reading(exact_copy(tensor));
  return py::reinterpret_borrow<py::object>(handle(buffer_of(*reading.value)));
}

void import_buffer(const at::Tensor& tensor, py::object buffer) {
  refuse_in_capture("Taking an array from JAX", "Use torchtpu.pallas.custom_jax_kernel within the step.");
  const auto value = std::make_shared<Value>(BufferType::of(tensor).bytes_on_device());
  value->set_buffer(hold(std::move(buffer)));
  assign(tensor, value, BufferType::of(tensor));
}

void give_exact_buffer(const at::Tensor& whole) {
  const Reading copied(exact_copy(whole));
  assign(whole, copied.value, copied.type);
}

void upload_staged(const at::Tensor& tensor) {
  const Reading reading(tensor);
  if (!reading.value || !reading.value->staged.defined()) return;
  const at::Tensor& bytes = reading.value->staged;
  BufferType type = reading.type;
  const bool is_raw = type.dtype == at::kByte && type.shape.size() <= 1;
  if (is_raw && covers_storage(tensor)) type = BufferType::of(tensor);
  else if (is_raw && tensor.scalar_type() != at::kBool && bytes.numel() % tensor.element_size() == 0) {
    type = BufferType::flat(tensor.scalar_type(), bytes.numel() / tensor.element_size());
  }
  const ValuePtr value = upload(bytes, type);
  if (type.dtype == reading.type.dtype) value->known = reading.value->known;
  replace(tensor, reading, value, type);
}

bool pad_on_host(const at::Tensor& tensor, const std::vector<int64_t>& bounds, bool stays_known) {
  const Reading reading(tensor);
  if (!reading.value || !is_small_upload(*reading.value)) return false;
  BufferType type = reading.type;
  type.bounds = bounds;
  if (type.padded_shape() == reading.type.padded_shape() && (stays_known || !reading.value->known.defined())) {
    return replace(tensor, reading, reading.value, type), true;
  }
  const at::Tensor padded = at::zeros(type.padded_shape(), at::dtype(type.dtype));
  at::Tensor elements = reading.value->known;
  if (!elements.defined()) elements = download(reading.value->buffer, reading.type);
  without_padding(padded, type).copy_(at::from_blob(elements.data_ptr(), type.shape, padded.options()));
  const ValuePtr value = upload(padded, type);
  if (stays_known) value->known = reading.value->known;
  replace(tensor, reading, value, type);
  return true;
}

void pad_buffer(const at::Tensor& tensor, const std::vector<int64_t>& bounds) {
  if (pad_on_host(tensor, bounds, true)) return;
  PlanningScope scope;
  hooks().pad_buffer(tensor, bounds);
}

bool is_upload(const at::Tensor& tensor) {
  const Reading reading(tensor);
  return reading.value && is_small_upload(*reading.value);
}

BufferType buffer_type(const at::Tensor& tensor) {
  upload_staged(tensor);
  return Reading(tensor).type;
}

}  // namespace torchtpu
