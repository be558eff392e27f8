// Kinds of tensor that the device does not have. The dispatcher's own error lists every backend.
#include "device/registration.h"

namespace torchtpu {
namespace {

void refuse_sparse(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu cannot run ", op.schema().name(),
                              " on such sparse tensors. Use dense ones (.to_dense()), or keep this one on the CPU.");
}

void refuse_quantized(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu has no quantized tensors, which ", op.schema().name(),
                              " needs. Call .dequantize() first, or keep this one on the CPU.");
}

void refuse_nested(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu cannot run ", op.schema().name(),
                              " on strided nested tensors. Pad them to one size, and use a mask.");
}

}  // namespace

void register_refusals() {
  using c10::DispatchKey;
  using torch::CppFunction;
  library("_", DispatchKey::SparsePrivateUse1).fallback(CppFunction::makeFromBoxedFunction<refuse_sparse>());
  library("_", DispatchKey::SparseCsrPrivateUse1).fallback(CppFunction::makeFromBoxedFunction<refuse_sparse>());
  library("_", DispatchKey::QuantizedPrivateUse1).fallback(CppFunction::makeFromBoxedFunction<refuse_quantized>());
  library("_", DispatchKey::NestedTensorPrivateUse1).fallback(CppFunction::makeFromBoxedFunction<refuse_nested>());
}

}  // namespace torchtpu
