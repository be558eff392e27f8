#include "record/recorder.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/Resize.h>
#include <c10/util/flat_hash_map.h>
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
#include "record/call.h"
#include "record/doubt.h"
#include "record/known.h"

namespace torchtpu {
namespace {

constexpr size_t kViewsPerGeneration = 32768, kPlansPerGeneration = 8192, kVerdictsPerGeneration = 4096;
// Each size has its own padded plans, which are small, since they share their steps.
constexpr size_t kPaddedPlansPerGeneration = 16384;
constexpr uint64_t kIterationsOfSettledPlan = 16;

// These are guarded by the tape's mutex.
auto& view_cache = immortal<Cache<View>>(kViewsPerGeneration);
auto& plan_cache = immortal<Cache<std::shared_ptr<const Plan>>>(kPlansPerGeneration);
auto& padded_plan_cache = immortal<Cache<std::shared_ptr<const Plan>>>(kPaddedPlansPerGeneration);
auto& host_work_cache = immortal<Cache<bool>>(kVerdictsPerGeneration);

Padding padding_policy() {
  if (drops_padding || settings.check_finite) return Padding::Drop;
  const Capture* capture = Capture::current();
  const bool may_seek = (in_graph || (capture ? capture->seeks_padding : settings.mode != Mode::Debug)) && !in_optimizer_step;
  return std::min(settings.padding.load(), may_seek ? Padding::Seek : Padding::Keep);
}

// A tensor and its storage's buffer, copied out so that Python can be asked without the tape's mutex.
struct UnseenView {
  Key key;
  const at::Tensor* tensor;
  BufferType buffer;
  bool is_blank;

  py::object to_python() const {
    using namespace py::literals;
    return protocol("ViewRequest")("dtype"_a = tensor->scalar_type(), "sizes"_a = shape_to_python(tensor->sizes()),
                                   "strides"_a = shape_to_python(tensor->strides()), "offset"_a = tensor->storage_offset(),
                                   "is_conj"_a = tensor->is_conj(), "is_neg"_a = tensor->is_neg(),
                                   "buffer"_a = buffer.to_python(), "is_blank"_a = is_blank);
  }
};

// What a call's device tensors hold right now. Valid while the tape's mutex is held.
struct Operands {
  explicit Operands(const Call& call) : key(call.key) {
    std::optional<ska::flat_hash_map<const Cell*, int>> first_use;
    if (call.tensors.size() > 16) first_use.emplace(2 * call.tensors.size());
    for (const at::Tensor* tensor : call.tensors) {
      Cell& cell = cell_of(*tensor);
      const int index = cells.size();
      cells.push_back(&cell);
      const int first =
          first_use ? first_use->emplace(&cell, index).first->second : std::ranges::find(cells, &cell) - cells.begin();
      aliases.push_back(first);
      if (cell.value && cell.value->staged.defined()) {
        staged = tensor;
        return;
      }
      if (cell.value && cell.value->is_replicated) padding = std::min(padding, Padding::Keep);
      Key geometry = view_key(*tensor, cell);
      views.push_back(view_cache.find(geometry));
      if (!views.back()) unseen.push_back({std::move(geometry), tensor, cell.type, !cell.value});
      else key.add({views.back()->digest, first, tensor->storage_offset() - call.tensors[first]->storage_offset()});
    }
    key.push_back(padding == Padding::Seek ? stated_bounds << 2 | 2 : static_cast<int64_t>(padding));
  }

  static Key view_key(const at::Tensor& tensor, const Cell& cell) {
    Key key;
    key.add({cell.value == nullptr, static_cast<int64_t>(cell.type.dtype), static_cast<int64_t>(tensor.scalar_type()),
             tensor.is_conj(), tensor.is_neg(), tensor.storage_offset(), tensor.dim(),
             static_cast<int64_t>(cell.type.shape.size())});
    key.add(tensor.sizes());
    key.add(tensor.strides());
    key.add(cell.type.shape);
    key.add(cell.type.bounds);
    return key;
  }

  Key key;
  c10::SmallVector<Cell*, 8> cells;
  c10::SmallVector<const View*, 8> views;
  c10::SmallVector<int, 8> aliases;
  std::vector<UnseenView> unseen;
  const at::Tensor* staged = nullptr;
  Padding padding = padding_policy();
};

void learn_views(const std::vector<UnseenView>& unseen) {
  std::vector<View> views;
  {
    PlanningScope scope;
    for (const UnseenView& view : unseen) views.emplace_back(hooks().describe_view(view.to_python()));
  }
  std::lock_guard lock(tape.mutex);
  view_cache.make_room();
  for (size_t i = 0; i < views.size(); ++i) view_cache.insert(unseen[i].key, std::move(views[i]));
}

std::shared_ptr<const Plan> find_plan(const Key& key) {
  const auto* found = plan_cache.find(key);
  if (!found) found = padded_plan_cache.find(key);
  if (!found || ((*found)->is_provisional && (*found)->last_iteration != counters.iteration)) return nullptr;
  return *found;
}

// The plan is kept, unless it is a Retry.
void learn_plan(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call,
                const Operands& operands, std::unique_lock<std::mutex>& lock) {
  using namespace py::literals;
  std::vector<PyRef> accesses;
  for (const View* view : operands.views) accesses.push_back(view->object);
  tape.count_finished_backward();
  lock.unlock();
  std::shared_ptr<Plan> plan;
  {
    PlanningScope scope;
    py::list views;
    for (size_t i = 0; i < accesses.size(); ++i) views.append(py::make_tuple(handle(accesses[i]), operands.aliases[i]));
    plan = std::make_shared<Plan>(hooks().make_plan(protocol("PlanRequest")(
        "op"_a = python_operator(op), "arguments"_a = python_arguments(op.schema(), stack), "views"_a = views,
        "operand_leaves"_a = std::vector<int>(call.operand_leaves.begin(), call.operand_leaves.end()),
        "precision"_a = enum_to_python(call.precision), "check_finite"_a = call.check_finite,
        "padding"_a = enum_to_python(operands.padding))));
  }
  if (plan->kind == PlanKind::Retry) return;
  plan->is_pointwise = op.hasTag(at::Tag::pointwise);
  plan->may_seek_padding = operands.padding == Padding::Seek;
  lock.lock();
  plan->last_iteration = counters.iteration;
  auto& cache = plan->is_padded ? padded_plan_cache : plan_cache;
  cache.make_room();
  cache.insert(operands.key, std::move(plan));
}

// For a call whose inputs are known.
bool is_host_work(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call) {
  Key key = call.key;
  for (const at::Tensor* tensor : call.tensors) {
    key.add({static_cast<int64_t>(tensor->scalar_type()), tensor->dim()});
    key.add(tensor->sizes());
  }
  std::unique_lock lock(tape.mutex);
  if (const bool* verdict = host_work_cache.find(key)) return *verdict;
  lock.unlock();
  bool verdict;
  {
    PlanningScope scope;
    verdict = hooks().is_host_work(python_operator(op), python_arguments(op.schema(), stack)).cast<bool>();
  }
  lock.lock();
  host_work_cache.make_room();
  host_work_cache.insert(key, verdict);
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
  for (const View* view : operands.views) scalars.words.append(view->starts.begin(), view->starts.end());
  scalars.words.append(plan.sizes.begin(), plan.sizes.end());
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

void forget_unsettled_plans() {
  std::lock_guard lock(tape.mutex);
  const auto is_unsettled = [](const auto& plan) {
    return plan->may_seek_padding && plan->iterations_used < kIterationsOfSettledPlan;
  };
  plan_cache.erase_if(is_unsettled);
  padded_plan_cache.erase_if(is_unsettled);
}

void forget_host_work() {
  std::lock_guard lock(tape.mutex);
  host_work_cache.clear();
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
  if (are_known(call.tensors) && is_host_work(op, *stack, call) && compute_known(op, *stack)) return limit_undos();

  // Whatever needs Python happens without the mutex, after which the cells are read again.
  std::optional<bool> is_repeat;
  for (bool has_checked_numbers = false;;) {
    std::unique_lock lock(tape.mutex);
    Operands operands(call);
    if (operands.staged || !operands.unseen.empty()) {
      lock.unlock();
      operands.staged ? upload_staged(*operands.staged) : learn_views(operands.unseen);
      continue;
    }
    const std::shared_ptr<const Plan> plan = find_plan(operands.key);
    if (!plan) {
      learn_plan(op, *stack, call, operands, lock);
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

    const uint64_t iteration = counters.iteration.load(std::memory_order_relaxed);
    plan->iterations_used += std::exchange(plan->last_iteration, iteration) != iteration;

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
