#include "record/known.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "capture/capture.h"
#include "device/registration.h"
#include "record/doubt.h"

// It sets this thread's count alone, unlike at::set_num_threads. PyTorch has loaded it.
extern "C" [[gnu::weak, gnu::visibility("default")]] void omp_set_num_threads(int) noexcept;

namespace torchtpu {
namespace {

bool is_known(const at::Tensor& tensor) {
  const Cell& cell = cell_of(tensor);
  if (!can_be_known(tensor.scalar_type(), cell.nbytes) || tensor.is_neg() || tensor._is_zerotensor()) return false;
  // A blank tensor that is to be padded passes its bounds on, as any other would.
  if (!cell.value) return cell.type.bounds.empty();
  return cell.value->known.defined() && cell.type.dtype == tensor.scalar_type();
}

at::Tensor new_bytes(size_t nbytes) { return at::detail::empty_cpu({static_cast<int64_t>(nbytes)}, at::kByte); }

// It is uploaded when the device first needs it.
ValuePtr known_value(at::Tensor bytes) {
  auto value = std::make_shared<Value>(bytes.nbytes());
  value->staged = value->known = std::move(bytes);
  return value;
}

// CPU tensors in place of those of one call. A storage that the call writes is copied first.
class HostCopies {
 public:
  // Ask for the written tensor first, so that its aliases share the copy. Undefined if not known.
  at::Tensor of(const at::Tensor& tensor, bool is_written) {
    std::lock_guard lock(tape.mutex);
    const Cell& cell = cell_of(tensor);
    const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                                           tensor.storage_offset());
    if (!is_known(tensor) || (tensor.numel() > 0 && needed > cell.nbytes)) return {};
    // If a deferred op fails, later writes to older tensors are left out.
    if (is_written && cell.value && tape.has_deferred_op_after(cell.serial)) return {};
    at::Tensor bytes = cell.value ? cell.value->known : at::Tensor();
    if (target_.defined() && &cell_of(target_) == &cell) {
      bytes = written_;
    } else if (is_written || !bytes.defined()) {
      const at::Tensor old = std::exchange(bytes, new_bytes(cell.nbytes));
      if (old.defined()) std::memcpy(bytes.mutable_data_ptr(), old.const_data_ptr(), cell.nbytes);
      else if (cell.nbytes > 0) std::memset(bytes.mutable_data_ptr(), 0, cell.nbytes);
    }
    if (is_written) target_ = tensor, written_ = bytes, replaced_ = cell.value;
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(bytes.storage()),
                                                               c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return view;
  }

  // Replaces the device and its tensors, also within a list.
  bool replace(c10::IValue& argument, bool is_written) {
    if (argument.isDevice()) {
      argument = c10::Device(at::kCPU);
    } else if (argument.isTensor() && argument.toTensor().is_privateuseone()) {
      argument = of(argument.toTensor(), is_written);
      return argument.toTensor().defined();
    } else if (argument.isList()) {
      c10::impl::GenericList items(argument.toList().elementType());
      for (c10::IValue item : argument.toListRef()) {
        if (!replace(item, false)) return false;
        items.push_back(std::move(item));
      }
      argument = std::move(items);
    }
    return true;
  }

  // False if another thread has written the target in the meantime.
  bool write_back() const {
    if (!target_.defined() || target_.numel() == 0) return true;
    const BufferType fresh = covers_storage(target_)
                                 ? BufferType::of(target_)
                                 : BufferType::flat(target_.scalar_type(), written_.numel() / target_.element_size());
    std::lock_guard lock(tape.mutex);
    Cell& cell = cell_of(target_);
    if (cell.value != replaced_) return false;
    keep_for_undo(target_.storage(), cell);
    cell.assign(known_value(written_));
    if (cell.type.dtype != fresh.dtype) cell.type = fresh;
    cell.type.bounds.clear();
    return true;
  }

 private:
  at::Tensor target_, written_;
  ValuePtr replaced_;
};

bool can_be_kept(const c10::IValue& result) {
  if (!result.isTensor()) return true;
  const at::Tensor& tensor = result.toTensor();
  return can_be_known(tensor.scalar_type(), tensor.nbytes()) && tensor.is_non_overlapping_and_dense();
}

void set_known(const at::Tensor& tensor, const at::Tensor& result) {
  if (result.numel() == 0) return;
  const at::Tensor bytes = bytes_of(result);
  std::lock_guard lock(tape.mutex);
  cell_of(tensor).assign(known_value(bytes));
  cell_of(tensor).type = BufferType::of(tensor);
}

at::Tensor known_tensor(const at::Tensor& result) {
  const at::Tensor tensor = at::detail::empty_strided_generic(
      result.sizes(), result.strides(), device_allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), result.scalar_type());
  set_known(tensor, result);
  return tensor;
}

// PyTorch makes the result of `arange` by passing an empty tensor as `out`.
void fill_empty(const at::Tensor& out, const at::Tensor& result) {
  resize_storage(out.storage(), result.nbytes());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides(), 0);
  set_known(out, result);
}

// Whether the CPU took the call. If it did not, the device reports that in its usual way.
template <class Function>
bool succeeds(Function function) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::tracer::impl::NoTracerDispatchMode untraced;
  // Some kernels wake OpenMP's threads for any size, and those then spin on the device's cores.
  const int threads = at::get_num_threads();
  if (omp_set_num_threads) omp_set_num_threads(1);
  const auto restore = c10::make_scope_exit([&] {
    if (omp_set_num_threads) omp_set_num_threads(threads);
  });
  try {
    function();
    return true;
  } catch (const c10::Error&) {
    return false;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

at::Tensor bytes_of(const at::Tensor& dense) {
  const at::Tensor bytes = new_bytes(dense.nbytes());
  std::memcpy(bytes.mutable_data_ptr(), dense.const_data_ptr(), dense.nbytes());
  return bytes;
}

bool can_be_known(c10::ScalarType dtype, size_t nbytes) {
  return c10::isIntegralType(dtype, /*includeBool=*/true) && !c10::isBarebonesUnsignedType(dtype) &&
         nbytes <= kMostKnownElements * c10::elementSize(dtype) && settings.computes_known &&
         settings.mode != Mode::Debug && !in_graph && !drops_padding && !Capture::current();
}

bool are_known(c10::ArrayRef<const at::Tensor*> tensors) {
  const auto is_integer = [](const at::Tensor* tensor) { return can_be_known(tensor->scalar_type(), 0); };
  if (!can_be_known(at::kLong, 0) || !std::ranges::all_of(tensors, is_integer)) return false;
  std::lock_guard lock(tape.mutex);
  return std::ranges::all_of(tensors, [](const at::Tensor* tensor) { return is_known(*tensor); });
}

bool compute_known(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto& schema = op.schema().arguments();
  torch::jit::Stack on_host(stack.end() - schema.size(), stack.end());
  // An op that writes has one target, which is then its one result.
  const bool has_out = schema.back().is_out(), is_in_place = op.schema().is_mutable() && !has_out;
  const c10::IValue target = has_out ? on_host.back() : on_host.front();
  if (has_out && cell_of(target.toTensor()).nbytes > 0) return false;
  HostCopies copies;
  for (size_t i = 0; i < schema.size(); ++i) {
    if (!copies.replace(on_host[i], is_in_place && i == 0)) return false;
  }
  if (!succeeds([&] { op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_host); })) return false;
  if (!is_in_place && !std::ranges::all_of(on_host, can_be_kept)) return false;
  if (!copies.write_back()) return false;
  ++counters.host_ops;
  if (has_out) fill_empty(target.toTensor(), on_host[0].toTensor());
  torch::jit::drop(stack, schema.size());
  for (const c10::IValue& result : on_host) {
    stack.push_back(is_in_place || has_out ? target : result.isTensor() ? known_tensor(result.toTensor()) : result);
  }
  return true;
}

bool copy_known(const at::Tensor& target, const at::Tensor& source) {
  if (!are_known({&target, &source})) return false;
  HostCopies copies;
  const at::Tensor to = copies.of(target, true), from = copies.of(source, false);
  if (!to.defined() || !from.defined() || !succeeds([&] { to.copy_(from); })) return false;
  if (!copies.write_back()) return false;
  ++counters.host_ops;
  return true;
}

}  // namespace torchtpu
