// Turns the arguments of an op into the key by which its plan is found.
#pragma once

#include <ATen/Context.h>

#include <bit>

#include "profile/origins.h"
#include "record/recorder.h"

namespace torchtpu {

inline Precision matmul_precision() {
  if (const std::optional<Precision> chosen = settings.precision) return *chosen;
  switch (at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL)) {
    case at::Float32Precision::BF16: return Precision::Default;
    case at::Float32Precision::TF32: return Precision::High;
    default: return Precision::Highest;
  }
}

inline c10::Scalar read_number(const at::Tensor& tensor) {
  if (tensor.is_neg() || tensor._is_zerotensor()) return tensor.item();
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  return tensor.item();
}

inline bool is_same_double(const c10::IValue& first, const c10::IValue& second) {
  return first.isDouble() && std::bit_cast<int64_t>(first.toDouble()) == std::bit_cast<int64_t>(second.toDouble());
}

// One call's arguments, sorted into device tensors, operands and the key for all the rest.
struct Call {
  enum Tag : int64_t { kNone, kInt, kDouble, kBool, kComplex, kText, kList, kOperand, kOnDevice, kOnHost };

  Call(const void* op, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<Recorder::Parameter> parameters,
       bool may_multiply_matrices)
      : precision(may_multiply_matrices ? matmul_precision() : Precision::Highest) {
    key.add({reinterpret_cast<int64_t>(op), static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
             static_cast<int64_t>(precision), check_finite});
    for (size_t i = 0; i < arguments.size(); ++i) add(arguments[i], parameters[i]);
  }

  void add(const c10::IValue& value, const Recorder::Parameter& parameter) {
    if (value.isList()) {
      key.add({kList, static_cast<int64_t>(value.toListRef().size())});
      const auto items = value.toListRef();
      // An optimizer's scalars are usually one value. As one operand, its kernels compile once.
      const bool is_uniform = parameter.is_operand && items.size() > 1 && items[0].isDouble() &&
                              std::ranges::all_of(items, [&](const auto& item) { return is_same_double(item, items[0]); });
      key.push_back(is_uniform);
      for (const c10::IValue& item : is_uniform ? items.slice(0, 1) : items) add(item, parameter);
      if (is_uniform) leaves += items.size() - 1;
      return;
    }
    if (value.isTensor()) add_tensor(value.toTensor(), parameter);
    else if (value.isScalar()) add_number(value.toScalar(), parameter);
    else if (value.isGenerator()) generator = value.toGenerator(), key.push_back(kNone);
    else if (value.isString()) add_text(value.toStringView());
    else if (value.isDevice()) add_device(value.toDevice());
    else if (value.isNone()) key.push_back(kNone);
    else TORCH_CHECK(false, "tpu cannot record an argument of type ", value.tagKind());
    ++leaves;
  }

  void add_tensor(const at::Tensor& tensor, const Recorder::Parameter& parameter) {
    if (!tensor.defined()) return key.push_back(kNone);
    if (tensor.device().type() == kDeviceType) {
      key.push_back(kOnDevice);
      return tensors.push_back(&tensor);
    }
    const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    key.add({kOnHost, static_cast<int64_t>(tensor.device().type()),
                static_cast<int64_t>(tensor.scalar_type()), tensor.dim(), is_wrapped});
    if (!tensor.is_cpu() || tensor.dim() > 0) return;
    static const Recorder::Parameter always_operand{true, {}};
    add_number(read_number(tensor), is_wrapped ? parameter : always_operand);
  }

  void add_number(const c10::Scalar& number, const Recorder::Parameter& parameter) {
    const bool is_real = number.isFloatingPoint() || number.type() == at::kLong;
    if (is_real && parameter.is_operand && !std::ranges::count(parameter.special_values, number.toDouble())) {
      key.add({kOperand, number.isFloatingPoint()});
      numbers.push_back(number);
      operand_leaves.push_back(leaves);
    } else if (number.isBoolean()) {
      key.add({kBool, number.toBool()});
    } else if (number.isIntegral(false)) {
      const bool is_huge = number.type() != at::kLong;
      integers.push_back({leaves, key.size() + 2});
      key.add({kInt, is_huge, is_huge ? static_cast<int64_t>(number.toUInt64()) : number.toLong()});
    } else {
      const auto parts = number.toComplexDouble();
      key.add({number.isComplex() ? kComplex : kDouble, std::bit_cast<int64_t>(parts.real()),
                  std::bit_cast<int64_t>(parts.imag())});
    }
  }

  void add_text(std::string_view text) {
    key.add({kText, static_cast<int64_t>(text.size())});
    key.add(text);
  }

  void add_device(c10::Device device) {
    check_device(device);
    key.add({kInt, static_cast<int64_t>(device.type())});
  }

  const Precision precision;
  const bool check_finite = settings.check_finite;
  const uint64_t storages_before = storages_made.load(std::memory_order_relaxed);
  Key key;
  c10::SmallVector<const at::Tensor*, 8> tensors;
  c10::SmallVector<c10::Scalar, 2> numbers;
  c10::SmallVector<int, 2> operand_leaves;
  // The integers that are no operands: each one's place among the arguments, and in the key.
  struct Integer {
    int leaf;
    size_t in_key;
  };
  c10::SmallVector<Integer, 8> integers;
  std::optional<at::Generator> generator;
  int leaves = 0;
  const PyRef origin = origin_of_op();
};

}  // namespace torchtpu
