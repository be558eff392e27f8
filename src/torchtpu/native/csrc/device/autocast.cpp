// CUDA's autocast policies, applied on the stack: a typed wrapper per op is slow to build.
#include <ATen/autocast_mode.h>

#include <span>

#include "device/registration.h"
#include "device/storage.h"

namespace torchtpu {
namespace {

enum class Policy { LowerPrecision, Float32, Float32Result, Widest };

bool is_eligible(const c10::IValue& value) {
  return value.isTensor() && at::autocast::is_eligible(value.toTensor(), kDeviceType);
}

void cast_argument(c10::IValue& value, at::ScalarType dtype) {
  if (is_eligible(value)) value = at::autocast::cached_cast(dtype, value.toTensor(), kDeviceType);
  else if (value.isTensorList()) {
    value = at::autocast::cached_cast(dtype, at::TensorList(value.toTensorVector()), kDeviceType);
  }
}

template <Policy policy>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments(stack->end() - op.schema().arguments().size(), stack->end());
  if constexpr (policy == Policy::Float32Result) {
    c10::IValue& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && is_eligible(arguments[0])) dtype = at::kFloat;
  } else {
    at::ScalarType dtype = policy == Policy::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
    for (const c10::IValue& value : arguments) {
      if (policy == Policy::Widest && is_eligible(value) && value.toTensor().scalar_type() != dtype) dtype = at::kFloat;
    }
    for (c10::IValue& value : arguments) cast_argument(value, dtype);
  }
  op.callBoxed(stack);
}

template <Policy policy>
void register_policy(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* name : names) aten.impl(name, torch::CppFunction::makeFromBoxedFunction<autocast<policy>>());
}

}  // namespace

void register_autocast() {
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten", c10::DispatchKey::AutocastPrivateUse1);
#define TORCHTPU_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  register_policy<Policy::LowerPrecision>(aten, {AT_FORALL_LOWER_PRECISION_FP(TORCHTPU_NAME)});
  register_policy<Policy::Float32>(aten, {AT_FORALL_FP32(TORCHTPU_NAME) "norm.Scalar", "norm.ScalarOpt_dim",
                                          "binary_cross_entropy"});
  register_policy<Policy::Float32Result>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(TORCHTPU_NAME)});
  register_policy<Policy::Widest>(aten, {AT_FORALL_PROMOTE(TORCHTPU_NAME)});
#undef TORCHTPU_NAME
  register_policy<Policy::LowerPrecision>(library("torch_attn", c10::DispatchKey::AutocastPrivateUse1), {"_varlen_attn"});
}

}  // namespace torchtpu
