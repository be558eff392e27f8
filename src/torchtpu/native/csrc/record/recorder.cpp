#include "record/recorder.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include <bit>

#include "capture/capture.h"
#include "device/copy.h"
#include "device/generator.h"
#include "launch/backward.h"
#include "launch/failures.h"
#include "launch/launcher.h"
#include "record/doubt.h"
#include "record/formula.h"
#include "record/known.h"
#include "record/lookup.h"

namespace torchtpu {
namespace {

constexpr size_t kVerdictsPerGeneration = 4096;

// Guarded by the tape's mutex.
auto& known_verdicts = immortal<Cache<bool>>(kVerdictsPerGeneration);

// A mark's bound may span sizes on both sides of the host's limit, and must still compile once.
bool has_marked_size(const Call& call) {
  const auto is_marked = [](int64_t size) { return lengths.contains(size) && lengths[size] > 0; };
  return std::ranges::any_of(call.tensors, [&](const at::Tensor* tensor) { return std::ranges::any_of(tensor->sizes(), is_marked); }) ||
         std::ranges::any_of(call.integers, [&](const Call::Integer& integer) { return is_marked(call.key[integer.in_key]); });
}

// For a call whose inputs are known.
bool may_compute_known(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call) {
  Key key = call.key;
  for (const at::Tensor* tensor : call.tensors) {
    key.add({static_cast<int64_t>(tensor->scalar_type()), tensor->dim()});
    for (int64_t size : tensor->sizes()) key.push_back(size ? std::bit_ceil<uint64_t>(size) : 0);
  }
  std::unique_lock lock(tape.mutex);
  if (has_marked_size(call)) return false;
  if (const bool* verdict = known_verdicts.find(key)) return *verdict;
  lock.unlock();
  bool verdict;
  {
    PlanningScope scope;
    verdict = hooks().may_compute_known(python_operator(op), python_arguments(op.schema(), stack)).cast<bool>();
  }
  lock.lock();
  known_verdicts.make_room();
  known_verdicts.insert(key, verdict);
  return verdict;
}

bool is_same_number(const c10::Scalar& first, const c10::Scalar& second) {
  return first.isFloatingPoint() ? first.toDouble() == second.toDouble() : first.toLong() == second.toLong();
}

void check_numbers(const Plan& plan, const Call& call, std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  {
    PythonScope scope;
    py::list numbers;
    for (const c10::Scalar& number : call.numbers) {
      numbers.append(number.isFloatingPoint() ? py::cast(number.toDouble()) : py::cast(number.toLong()));
    }
    handle(plan.check_numbers)(numbers);
  }
  lock.lock();
  plan.accepted_numbers.assign(call.numbers.begin(), call.numbers.end());
}

void append_wide(Scalars& scalars, uint64_t number) {
  scalars.words.append({static_cast<uint32_t>(number), static_cast<uint32_t>(number >> 32)});
}

Scalars pack_scalars(const c10::OperatorHandle& op, const Plan& plan, const Call& call, const Operands& operands) {
  Scalars scalars;
  if (!plan.formula) {
    for (const View* view : operands.views) scalars.words.append(view->starts.begin(), view->starts.end());
  }
  scalars.words.append(plan.words.begin(), plan.words.end());
  for (size_t i = 0; i < plan.numbers.size(); ++i) {
    const auto [packed_as, lowest, highest, may_be_non_finite] = plan.numbers[i];
    const double number = call.numbers[i].toDouble();
    TORCH_CHECK((number >= lowest && number <= highest) || (may_be_non_finite && !std::isfinite(number)),
                op.schema().name(), ": value ", number,
                " cannot be converted to the tensor's type without overflow");
    if (packed_as == at::kDouble) scalars.doubles.push_back(number);
    else if (packed_as == at::kFloat) scalars.words.push_back(std::bit_cast<uint32_t>(static_cast<float>(number)));
    else append_wide(scalars, call.numbers[i].toLong());
  }
  if (plan.draws > 0) {
    const auto [seed, offset] = reserve_draws(chosen_or_default(call.generator), plan.draws);
    append_wide(scalars, seed);
    append_wide(scalars, offset);
  }
  return scalars;
}

bool is_forward_pass(const Call& call) {
  return c10::GradMode::is_enabled() &&
         std::ranges::any_of(call.tensors, [](const at::Tensor* tensor) { return tensor->requires_grad(); });
}

// PyTorch's formulas for gradients use only the indices that the forward pass has checked.
// No Python runs between autograd's engine and them. It takes the GIL.
bool is_in_gradient_formula() {
  PythonScope scope;
  const py::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  return repeats_checks || !frame || field<std::string>(frame.attr("f_code"), "co_name") == "_engine_run_backward";
}

// Returns whether a segment is now due.
bool append_node(const std::shared_ptr<const Plan>& plan, Scalars&& scalars, const Call& call,
                 c10::ArrayRef<Cell*> cells, bool repeats_checks) {
  Node& node = tape.start_node();
  node.thread = current_thread();
  node.storages_before = call.storages_before;
  node.scalars = std::move(scalars);
  node.origin = call.origin;
  node.repeats_checks = repeats_checks;
  connect_in_doubt(node, plan, cells, [&](int number) -> const c10::Storage* {
    // Autograd lets no leaf be written, so such a tensor is a part of a forward pass.
    const bool is_activation = c10::GradMode::is_enabled() && call.tensors[number]->requires_grad();
    return is_activation && plan->check_count == 0 ? nullptr : &call.tensors[number]->storage();
  });
  const auto is_replicated = [](const ValuePtr& input) { return input->is_replicated; };
  if (std::ranges::any_of(node.inputs, is_replicated) && !tape.in_isolated_step && !is_forward_pass(call)) {
    node.is_replicated = true;
    for (const ValuePtr& output : node.outputs) output->is_replicated = true;
  }
  return tape.finish_node();
}

void append_to_capture(Capture& capture, const std::shared_ptr<const Plan>& plan, Scalars&& scalars, const Call& call,
                       c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<Cell*> cells, bool repeats_checks) {
  std::vector<const c10::IValue*> leaves;
  for (const c10::IValue& argument : arguments) {
    for (const c10::IValue& leaf : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) leaves.push_back(&leaf);
  }
  std::vector<at::Tensor> sources;
  for (int position : call.operand_leaves) {
    const c10::IValue& leaf = *leaves[position];
    const bool is_users = leaf.isTensor() && !leaf.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    sources.push_back(is_users ? leaf.toTensor() : at::Tensor());
  }
  Node& node = capture.nodes.emplace_back();
  node.scalars = std::move(scalars);
  node.origin = call.origin;
  node.repeats_checks = repeats_checks;
  capture.connect(node, plan, cells);
  capture.note_operands(call.numbers, sources, plan->draws > 0 ? chosen_or_default(call.generator) : at::Generator());
}

// Autograd adds gradients in place or not by their reference counts, which planning raises. With
// one form for both, that does not change a captured program.
bool adds_gradients_apart(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const auto add_in_place = c10::Dispatcher::singleton().findSchemaOrThrow("aten::add_", "Tensor");
  if (op != add_in_place || torch::autograd::get_current_graph_task_id() == -1) return false;
  const auto arguments = torch::jit::last(stack, 3);
  at::Tensor total = arguments[0].toTensor();
  const at::Tensor& other = arguments[1].toTensor();
  if (total.sizes() != other.sizes() || total.dtype() != other.dtype() || !has_cell(total)) return false;
  copy(total, at::add(total, other, arguments[2].toScalar()), false);
  torch::jit::drop(stack, 2);
  return true;
}

void replace_arguments(const Plan& plan, const Call& call, c10::ArrayRef<at::Tensor> created,
                       size_t argument_count, torch::jit::Stack& stack) {
  const auto resolve = [&](const Plan::Leaf& leaf) -> c10::IValue {
    if (leaf.tensor < 0) return leaf.constant;
    const size_t index = leaf.tensor;
    return index < call.tensors.size() ? *call.tensors[index] : created[index - call.tensors.size()];
  };
  c10::SmallVector<c10::IValue, 4> results;
  for (const Plan::Return& result : plan.returns) {
    if (!result.is_list) {
      results.push_back(resolve(result.leaves[0]));
      continue;
    }
    c10::List<at::Tensor> tensors;
    for (const Plan::Leaf& leaf : result.leaves) tensors.push_back(resolve(leaf).toTensor());
    results.emplace_back(std::move(tensors));
  }
  torch::jit::drop(stack, argument_count);
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

// PyTorch bumps versions above the backend, except for tensors in a list.
void bump_versions_in_lists(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensorList()) continue;
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (!alias || !alias->isWrite()) continue;
    for (const c10::IValue& item : arguments[i].toListRef()) {
      if (!item.toTensor().is_inference()) item.toTensor().unsafeGetTensorImpl()->bump_version();
    }
  }
}

void resize_outputs(const Plan& plan, const Call& call) {
  for (const auto& [index, geometry] : plan.resizes) {
    const at::Tensor& out = *call.tensors[index];
    at::native::resize_output(out, geometry.sizes);
    out.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides);
  }
}

}  // namespace

uint64_t ambient_settings() {
  const at::Context& context = at::globalContext();
  return KeyHash()({c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(), at::autocast::is_autocast_enabled(kDeviceType),
                    static_cast<int64_t>(at::autocast::get_autocast_dtype(kDeviceType)), static_cast<int64_t>(matmul_precision()),
                    static_cast<int64_t>(c10::get_default_dtype_as_scalartype()), context.deterministicAlgorithms(),
                    context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                    context.userEnabledOverrideableSDP(), torch::autograd::AnomalyMode::is_enabled()});
}

void Recorder::describe(const c10::OperatorHandle& op) {
  PlanningScope scope;
  std::vector<Parameter> parameters;
  for (py::handle special_values : hooks().describe_parameters(python_operator(op))) {
    if (special_values.is_none()) parameters.push_back({false, {}});
    else parameters.push_back({true, special_values.cast<std::vector<double>>()});
  }
  if (described_) return;  // The GIL orders this with another thread's first call.
  parameters_ = std::move(parameters);
  is_pointwise_ = op.hasTag(at::Tag::pointwise);
  described_ = true;
}

void Recorder::record_in_pieces(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, parameters_.size());
  std::vector<at::Tensor> results(arguments[0].toListRef().size());
  for (const std::vector<size_t>& piece : plan.pieces) {
    torch::jit::Stack part = arguments.vec();
    for (c10::IValue& argument : part) {
      if (!argument.isList() || argument.toListRef().empty()) continue;
      c10::impl::GenericList items(argument.toList().elementType());
      items.reserve(piece.size());
      for (size_t index : piece) items.push_back(argument.toListRef()[index]);
      argument = std::move(items);
    }
    (*this)(op, {}, &part);
    for (size_t i = 0; i < piece.size() && !part.empty(); ++i) results[piece[i]] = part[0].toListRef()[i].toTensor();
  }
  torch::jit::drop(stack, arguments.size());
  if (!op.schema().returns().empty()) stack.emplace_back(std::move(results));
}

void Recorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
  ensure_started();
  // torch.jit.trace leaves some ops, such as convolution, to be recorded as the ops that they call.
  constexpr auto kComposite = c10::DispatchKey::CompositeExplicitAutograd;
  if (torch::jit::tracer::isTracing() && op.hasKernelForDispatchKey(kComposite)) {
    return op.callBoxedForDispatchKey(kComposite, *stack);
  }
  if (Capture::current() && adds_gradients_apart(op, *stack)) return;
  if (!described_) describe(op);
  watch_backward();
  const auto arguments = torch::jit::last(*stack, parameters_.size());
  const Call call(this, arguments, parameters_, !is_pointwise_);
  if (are_known(call.tensors) && may_compute_known(op, *stack, call) && compute_known(op, *stack)) return limit_undos();

  // Whatever needs Python happens without the mutex, after which the cells are read again.
  std::optional<bool> is_repeat;
  decltype(Plan::bounds) tried_bounds;
  for (bool has_checked_numbers = false;;) {
    std::unique_lock lock(tape.mutex);
    Operands operands(call);
    if (operands.staged) {
      lock.unlock();
      upload_staged(*operands.staged);
      continue;
    }
    const std::shared_ptr<const Plan> plan = find_plan(call, operands);
    if (!plan) {
      learn(op, *stack, call, operands, lock);
      continue;
    }
    if (plan->kind == PlanKind::Pad) {
      lock.unlock();
      if (plan->bounds == tried_bounds) {  // They cannot be padded here, or would be too large.
        const auto restore = c10::make_scope_exit([did = std::exchange(drops_padding, true)] { drops_padding = did; });
        return (*this)(op, {}, stack);
      }
      for (const auto& [tensor, bounds] : tried_bounds = plan->bounds) pad_buffer(*call.tensors[tensor], bounds);
      continue;
    }
    if (plan->kind == PlanKind::Redirect) {
      lock.unlock();
      return call_in_python(plan->kernel, op, *stack);
    }
    if (plan->kind == PlanKind::Split) {
      lock.unlock();
      return record_in_pieces(op, *plan, *stack);
    }
    if (plan->kind == PlanKind::Resize) {
      lock.unlock();
      resize_outputs(*plan, call);
      continue;
    }
    if (plan->check_numbers && !has_checked_numbers &&
        !std::ranges::equal(call.numbers, plan->accepted_numbers, is_same_number)) {
      check_numbers(*plan, call, lock);
      has_checked_numbers = true;
      continue;
    }

    if (plan->check_count > 0 && !plan->has_collectives && !is_repeat && torch::autograd::get_current_graph_task_id() != -1) {
      lock.unlock();
      is_repeat = is_in_gradient_formula();
      continue;
    }

    c10::SmallVector<at::Tensor, 2> created;
    for (const auto& [dtype, sizes, strides] : plan->created) {
      created.push_back(at::detail::empty_strided_generic(
          sizes, strides, device_allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype));
      operands.cells.push_back(&cell_of(created.back()));
    }
    bool is_due = false;
    if (plan->step) {
      Scalars scalars = pack_scalars(op, *plan, call, operands);
      Capture* capture = Capture::current();
      if (capture) append_to_capture(*capture, plan, std::move(scalars), call, arguments, operands.cells, is_repeat == true);
      else is_due = append_node(plan, std::move(scalars), call, operands.cells, is_repeat == true);
      if (plan->is_padded || is_forward_pass(call)) {
        for (const Cell* cell : operands.cells) note_forward_bounds(cell->type);
      }
    }
    // The mutex orders these, so no atomic addition is needed.
    counters.ops.store(counters.ops.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    lock.unlock();

    bump_versions_in_lists(op.schema(), arguments);
    if (is_due) launch_due();
    if (Capture* capture = Capture::current()) capture->update_mirrors();
    limit_undos();
    return replace_arguments(*plan, call, created, arguments.size(), *stack);
  }
}

}  // namespace torchtpu
