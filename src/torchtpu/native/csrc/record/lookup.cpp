#include "record/lookup.h"

#include <c10/util/flat_hash_map.h>

#include "capture/capture.h"
#include "device/copy.h"
#include "record/formula.h"

namespace torchtpu {
namespace {

constexpr size_t kViewsPerGeneration = 32768, kPlansPerGeneration = 8192;

// These are guarded by the tape's mutex.
auto& view_cache = immortal<Cache<View>>(kViewsPerGeneration);
auto& plan_cache = immortal<Cache<std::shared_ptr<const Plan>>>(kPlansPerGeneration);
auto& bucket_cache = immortal<Cache<BucketPlans>>(kPlansPerGeneration);

Padding padding_policy() {
  if (drops_padding || settings.check_finite) return Padding::Drop;
  const Capture* capture = Capture::current();
  const bool may_seek = (in_graph || (capture ? capture->seeks_padding : settings.mode != Mode::Debug)) && !in_optimizer_step;
  return std::min(settings.padding.load(), may_seek ? Padding::Seek : Padding::Keep);
}

void add_kind(Key& key, const at::Tensor& tensor, const Cell& cell) {
  key.add({cell.value == nullptr, static_cast<int64_t>(cell.type.dtype), static_cast<int64_t>(tensor.scalar_type()),
           tensor.is_conj(), tensor.is_neg(), tensor.dim(), static_cast<int64_t>(cell.type.shape.size()),
           static_cast<int64_t>(cell.type.bounds.size())});
  key.add(cell.type.bounds);
}

// In the order in which a formula takes them.
void add_integers(Key& key, const at::Tensor& tensor, const Cell& cell) {
  key.push_back(tensor.storage_offset());
  key.add(tensor.sizes());
  key.add(tensor.strides());
  key.add(cell.type.shape);
}

Key view_key(const at::Tensor& tensor, const Cell& cell) {
  Key key;
  add_kind(key, tensor, cell);
  add_integers(key, tensor, cell);
  return key;
}

// A call as its integers, and a key for all the rest.
struct Bucket {
  Bucket(const Call& call, const Operands& operands) : key(call.key) {
    for (const Call::Integer& integer : call.integers) integers.push_back(std::exchange(key[integer.in_key], 0));
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      const at::Tensor& tensor = *call.tensors[i];
      const Cell& cell = *operands.cells[i];
      add_kind(key, tensor, cell);
      key.add({operands.aliases[i], tensor.requires_grad() && tensor.is_leaf()});
      add_integers(integers, tensor, cell);
      integers.push_back(cell.value && is_small_upload(*cell.value));
    }
    key.push_back(static_cast<int64_t>(operands.padding));
  }

  Key key, integers;
};

void learn_views(const Call& call, const Operands& operands, std::unique_lock<std::mutex>& lock) {
  using namespace py::literals;
  struct Unseen {
    Key key;
    const at::Tensor* tensor;
    BufferType buffer;
    bool is_blank;
  };
  std::vector<Unseen> unseen;
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const Cell& cell = *operands.cells[i];
    Key key = view_key(*call.tensors[i], cell);
    if (!view_cache.find(key)) unseen.push_back({std::move(key), call.tensors[i], cell.type, !cell.value});
  }
  lock.unlock();
  std::vector<View> views;
  {
    PlanningScope scope;
    for (const auto& [key, tensor, buffer, is_blank] : unseen) {
      views.emplace_back(hooks().describe_view(protocol("ViewRequest")(
          "dtype"_a = tensor->scalar_type(), "sizes"_a = shape_to_python(tensor->sizes()),
          "strides"_a = shape_to_python(tensor->strides()), "offset"_a = tensor->storage_offset(),
          "is_conj"_a = tensor->is_conj(), "is_neg"_a = tensor->is_neg(), "buffer"_a = buffer.to_python(),
          "is_blank"_a = is_blank)));
    }
  }
  lock.lock();
  view_cache.make_room();
  for (size_t i = 0; i < views.size(); ++i) view_cache.insert(unseen[i].key, std::move(views[i]));
}

void learn_plan(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call,
                const Operands& operands, std::unique_lock<std::mutex>& lock) {
  using namespace py::literals;
  const Bucket bucket(call, operands);
  std::vector<PyRef> located;
  for (const View* view : operands.views) located.push_back(view->object);
  tape.count_finished_backward();
  lock.unlock();
  std::shared_ptr<Plan> plan;
  {
    PlanningScope scope;
    py::list views;
    for (size_t i = 0; i < located.size(); ++i) views.append(py::make_tuple(handle(located[i]), operands.aliases[i]));
    py::dict integers;
    for (const Call::Integer& integer : call.integers) integers[py::int_(integer.leaf)] = call.key[integer.in_key];
    plan = std::make_shared<Plan>(hooks().make_plan(protocol("PlanRequest")(
        "op"_a = python_operator(op), "arguments"_a = python_arguments(op.schema(), stack), "views"_a = views,
        "operand_leaves"_a = std::vector<int>(call.operand_leaves.begin(), call.operand_leaves.end()),
        "integers"_a = integers, "precision"_a = enum_to_python(call.precision), "check_finite"_a = call.check_finite,
        "padding"_a = enum_to_python(operands.padding))));
  }
  plan->is_pointwise = op.hasTag(at::Tag::pointwise);
  plan->may_seek_padding = operands.padding == Padding::Seek;
  lock.lock();
  if (!plan->formula) {
    plan_cache.make_room();
    return plan_cache.insert(operands.key, std::move(plan));
  }
  bucket_cache.make_room();
  if (!bucket_cache.find(bucket.key)) bucket_cache.insert(bucket.key, {});
  bucket_cache.find(bucket.key)->add(std::move(plan));
}

}  // namespace

Operands::Operands(const Call& call) : key(call.key), padding(padding_policy()) {
  std::optional<ska::flat_hash_map<const Cell*, int>> first_use;
  if (call.tensors.size() > 16) first_use.emplace(2 * call.tensors.size());
  for (const at::Tensor* tensor : call.tensors) {
    Cell& cell = cell_of(*tensor);
    const size_t index = cells.size();
    cells.push_back(&cell);
    const int first =
        first_use ? first_use->emplace(&cell, index).first->second : std::ranges::find(cells, &cell) - cells.begin();
    aliases.push_back(first);
    if (cell.value && cell.value->staged.defined()) {
      staged = tensor;
      return;
    }
    if (cell.value && cell.value->is_replicated) padding = std::min(padding, Padding::Keep);
    const View* view = views.size() == index ? view_cache.find(view_key(*tensor, cell)) : nullptr;
    if (!view) continue;
    views.push_back(view);
    // Uploaded integers may be token ids, which are padded where a computed tensor would not be.
    const bool may_be_ids = cell.value && is_small_upload(*cell.value) && c10::isIntegralType(cell.type.dtype, true);
    key.add({view->digest, 2 * first + may_be_ids, tensor->storage_offset() - call.tensors[first]->storage_offset()});
  }
  key.push_back(static_cast<int64_t>(padding));
}

std::shared_ptr<const Plan> find_plan(const Call& call, const Operands& operands) {
  if (operands.views.size() == call.tensors.size()) {
    if (const auto* found = plan_cache.find(operands.key)) return *found;
  }
  const Bucket bucket(call, operands);
  BucketPlans* plans = bucket_cache.find(bucket.key);
  return plans ? plans->find(bucket.integers) : nullptr;
}

void learn(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const Call& call, const Operands& operands,
           std::unique_lock<std::mutex>& lock) {
  if (operands.views.size() < call.tensors.size()) learn_views(call, operands, lock);
  else learn_plan(op, stack, call, operands, lock);
}

void forget_plans(const std::optional<std::vector<int64_t>>& sizes) {
  const auto is_outdated = [&](const std::shared_ptr<const Plan>& plan) {
    return sizes ? std::ranges::find_first_of(plan->left_exact, *sizes) != plan->left_exact.end() : plan->may_seek_padding;
  };
  std::lock_guard lock(tape.mutex);
  plan_cache.erase_if(is_outdated);
  bucket_cache.erase_if([&](const BucketPlans& plans) { return plans.has(is_outdated); });
}

}  // namespace torchtpu
