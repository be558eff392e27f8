#include "capture/replay.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>

#include "device/copy.h"
#include "launch/failures.h"
#include "launch/launcher.h"
#include "profile/origins.h"
#include "launch/segment.h"
#include "record/doubt.h"

namespace torchtpu {
namespace {

at::Tensor tensor_on(const c10::Storage& storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                     int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                               c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

// A program takes buffers of one type, and reuses the memory of those that it overwrites.
bool suits(const Cell& cell, const BufferType& type, bool is_written) {
  return cell.value && !cell.value->staged.defined() && cell.type == type && !(is_written && cell.value->cells > 1);
}

void make_suit(const c10::Storage& storage, const BufferType& type, bool is_written) {
  const auto does_suit = [&] {
    std::lock_guard lock(tape.mutex);
    return suits(cell_of(storage), type, is_written);
  };
  if (does_suit()) return;
  const at::Tensor whole = tensor_on(storage, c10::scalarTypeToTypeMeta(type.dtype), type.shape, c10::contiguous_strides(type.shape), 0);
  const BufferType present = buffer_type(whole);
  if (does_suit()) return;
  const bool has_its_shape = present.dtype == type.dtype && present.shape == type.shape;
  if (has_its_shape && present != type && pad_on_host(whole, type.bounds, true)) return;
  if (!has_its_shape || present == type || type.bounds.empty()) give_exact_buffer(whole);
  if (!type.bounds.empty()) pad_buffer(whole, type.bounds);
  TORCH_INTERNAL_ASSERT(does_suit());
}

void write_wide(Scalars& scalars, size_t position, uint64_t number) {
  scalars.words[position] = number, scalars.words[position + 1] = number >> 32;
}

void write_number(Scalars& scalars, const NumberSite& site, const c10::Scalar& number) {
  if (site.packed_as == at::kDouble) scalars.doubles[site.position] = number.toDouble();
  else if (site.packed_as == at::kFloat) scalars.words[site.position] = std::bit_cast<uint32_t>(number.toFloat());
  else write_wide(scalars, site.position, number.toLong());
}

// Nothing else can write it, since it was made for the copy, as by torch.tensor([...], device="tpu").
bool is_constant(const at::Tensor& source) {
  return source.use_count() == 1 && source.storage().use_count() == 1 && source.storage().resizable();
}

// Python's hooks are the values of a dict, under numbers that are never used again.
template <class InPython, class Hook>
uint64_t with_hook(uint64_t digest, const Hook* hook) {
  if (!hook) return digest;
  // PyTorch does not export these types, so a dynamic cast cannot be linked.
  if (!std::strstr(typeid(*hook).name(), "PyFunction")) return mix(digest, reinterpret_cast<uintptr_t>(hook));
  const auto* in_python = static_cast<const InPython*>(hook);
  PyObject* key;
  for (Py_ssize_t next = 0; PyDict_Next(in_python->dict, &next, &key, nullptr);) digest = mix(digest, PyObject_Hash(key) + 1);
  return digest;
}

// Those of the tensor, and of the node that accumulates its gradient.
uint64_t digest_of_hooks(const at::Tensor& tensor) {
  using namespace torch::autograd;
  if (!tensor.requires_grad()) return 0;
  uint64_t digest = with_hook<PyFunctionTensorPostAccGradHooks>(0, impl::post_acc_grad_hooks(tensor).get());
  for (const auto& hook : impl::hooks(tensor)) digest = with_hook<PyFunctionTensorPreHook>(digest, hook.get());
  if (const auto accumulator = impl::try_get_grad_accumulator(tensor)) {
    for (const auto& hook : accumulator->pre_hooks()) digest = with_hook<PyFunctionPreHook>(digest, hook.get());
    for (const auto& hook : accumulator->post_hooks()) digest = with_hook<PyFunctionPostHook>(digest, hook.get());
  }
  return digest;
}

}  // namespace

Replay::Placement::Placement(const at::Tensor& tensor, size_t binding)
    : binding(binding),
      dtype(tensor.dtype()),
      sizes(tensor.sizes()),
      strides(tensor.strides()),
      offset(tensor.storage_offset()),
      is_conj(tensor.is_conj()),
      is_neg(tensor.is_neg()) {}

bool Replay::Placement::describes(const at::Tensor& tensor) const {
  return tensor.dtype() == dtype && tensor.sizes() == sizes && tensor.strides() == strides &&
         tensor.storage_offset() == offset && tensor.is_conj() == is_conj && tensor.is_neg() == is_neg;
}

Replay::Watched::Watched(const at::Tensor& tensor)
    : tensor(tensor),
      placement(tensor, 0),
      storage(tensor.storage().getWeakStorageImpl()),
      requires_grad(tensor.requires_grad()),
      hooks(digest_of_hooks(tensor)) {}

bool Replay::Watched::is_unchanged() const {
  return tensor.storage().unsafeGetStorageImpl() == storage._unsafe_get_target() && placement.describes(tensor) &&
         tensor.requires_grad() == requires_grad && (!requires_grad || digest_of_hooks(tensor) == hooks);
}

Replay::Replay(std::vector<at::Tensor> given, std::vector<at::Tensor> results, const std::vector<Leaf>& leaves) {
  const std::unique_ptr<Capture> capture = Capture::end();
  has_refused_ = capture->has_refused;
  written_mirrors_ = capture->written_mirrors;
  operations_ = std::move(capture->operations);
  for (const auto& [leaf, old] : leaves) {
    using Fate = Gradient::Fate;
    const at::Tensor& now = leaf.grad();
    const Fate fate = !now.defined() ? Fate::Dropped : old && old->is_same(now) ? Fate::Kept : Fate::Replaced;
    gradients_.push_back({leaf, old.has_value(), fate});
    if (old) given.push_back(*old);
    if (fate == Fate::Replaced) results.push_back(now), replaced_leaves_->emplace_back(leaf.getIntrusivePtr());
  }
  for (const at::Tensor& tensor : given) {
    bindings_[given_.emplace_back(tensor, bind(tensor.storage())).binding].kind = Binding::Kind::Given;
  }
  for (const at::Tensor& tensor : results) {
    Binding& binding = bindings_[results_.emplace_back(tensor, bind(tensor.storage())).binding];
    const Cell& cell = cell_of(tensor);
    const bool is_new = cell.nbytes == 0 || (cell.serial > capture->storages_before && !cell.value);
    if (is_new && binding.kind == Binding::Kind::Fixed) binding.kind = Binding::Kind::Fresh;
  }
  plan(*capture);
  numbering_.clear();
}

size_t Replay::bind(const c10::Storage& storage) {
  const auto [found, is_new] = numbering_.try_emplace(storage.unsafeGetStorageImpl(), bindings_.size());
  if (is_new) bindings_.push_back({Binding::Kind::Fixed, storage.nbytes(), storage.getWeakStorageImpl(), storage});
  return found->second;
}

void Replay::plan(Capture& capture) {
  using namespace py::literals;
  Nodes nodes;
  for (Node& node : capture.nodes) nodes.push_back(&node);
  const Segment segment(nodes, false);
  std::unordered_map<const Value*, int> slots;
  std::vector<const Value*> inputs(segment.inputs.begin(), segment.inputs.end());
  for (const auto* values : {&segment.inputs, &segment.produced}) {
    for (const Value* value : *values) slots[value] = value->slot;
  }

  std::vector<std::tuple<int, size_t, const Shadow*>> written;
  std::unordered_map<const Value*, const Shadow*> origins;
  for (const auto& [serial, shadow] : capture.shadows) {
    origins[shadow.before.get()] = &shadow;
    const c10::Storage storage(shadow.storage.lock());
    const Value* value = shadow.cell.value.get();
    if (!storage || cell_of(storage).serial != serial) continue;
    if (!shadow.before) {  // A later capture may read it before the first replay.
      std::lock_guard lock(tape.mutex);
      cell_of(storage).type = shadow.cell.type;
    }
    if (!value || value == shadow.before.get()) continue;
    // A copy of a whole tensor only shares its value.
    if (slots.try_emplace(value, -1 - static_cast<int>(inputs.size())).second) inputs.push_back(value);
    Binding& binding = bindings_[bind(storage)];
    binding.is_written = true, binding.is_older = shadow.before != nullptr;
    written.emplace_back(slots[value], bind(storage), &shadow);
  }
  std::ranges::stable_sort(written, {}, [](const auto& item) { return std::get<0>(item); });

  py::list read, outputs, places;
  for (const Node* node : nodes) places.append(handle_or_none(node->origin));
  for (const Value* input : inputs) {
    const Shadow& shadow = *origins.at(input);
    read.append(py::make_tuple(bind(shadow.older), input_types_.emplace_back(shadow.type_before).to_python()));
  }
  for (const auto& [slot, binding, shadow] : written) outputs.append(py::make_tuple(binding, shadow->cell.type.to_python(), slot));
  PlanningScope scope;
  const bool is_padded = std::ranges::any_of(nodes, [](const Node* node) { return node->plan->is_padded; });
  const auto plan = std::make_shared<Plan>(hooks().plan_replay(protocol("Captured")(
      "calls"_a = segment.calls_to_python(), "inputs"_a = read, "outputs"_a = outputs, "is_padded"_a = is_padded,
      "origins"_a = places)));
  plan->guarded_tensors.emplace();
  for (const auto& [slot, binding, shadow] : written) {
    if (shadow->guarded == shadow->cell.value.get()) plan->guarded_tensors->push_back(binding);
  }
  std::ranges::sort(*plan->guarded_tensors);
  plan_ = plan;
}

void Replay::watch(const std::vector<at::Tensor>& tensors, std::vector<at::Tensor> written, std::vector<size_t> written_given) {
  versioned_ = std::move(written), versioned_given_ = std::move(written_given);
  for (const at::Tensor& tensor : tensors) watched_.emplace_back(tensor);
}

void Replay::let_go() {
  for (Binding& binding : bindings_) binding.held = {};
}

// Empty if the given tensors do not fit.
std::vector<c10::Storage> Replay::storages_for(const std::vector<at::Tensor>& arguments) const {
  std::vector<const at::Tensor*> given;
  for (const at::Tensor& tensor : arguments) given.push_back(&tensor);
  for (const Gradient& gradient : gradients_) {
    if (gradient.leaf.grad().defined() != gradient.was_defined) return {};
    if (gradient.was_defined) given.push_back(&gradient.leaf.grad());
  }
  if (given.size() != given_.size()) return {};
  std::vector<c10::Storage> storages(bindings_.size());
  ska::flat_hash_map<const c10::StorageImpl*, size_t> of_given(2 * given.size());
  // One storage may stand for two, unless either is written.
  const auto can_share = [&](size_t first, size_t second) {
    return first == second || !(bindings_[first].is_written || bindings_[second].is_written);
  };
  for (size_t i = 0; i < given.size(); ++i) {
    if (!has_cell(*given[i]) || !given_[i].describes(*given[i])) return {};
    const size_t binding = given_[i].binding;
    const c10::Storage& storage = given[i]->storage();
    if (storages[binding] && !storages[binding].is_alias_of(storage)) return {};
    if (!can_share(of_given.emplace(storage.unsafeGetStorageImpl(), binding).first->second, binding)) return {};
    storages[binding] = storage;
  }
  for (size_t i = 0; i < bindings_.size(); ++i) {
    if (bindings_[i].kind == Binding::Kind::Fresh) continue;
    if (bindings_[i].kind == Binding::Kind::Fixed) storages[i] = c10::Storage(bindings_[i].storage.lock());
    if (!storages[i] || storages[i].nbytes() != bindings_[i].nbytes) return {};
    const auto shared = of_given.find(storages[i].unsafeGetStorageImpl());
    if (shared != of_given.end() && !can_share(shared->second, i)) return {};
  }
  return storages;
}

bool Replay::fits(const std::vector<at::Tensor>& given) const {
  return std::ranges::all_of(watched_, &Watched::is_unchanged) && storages_for(given).size() == bindings_.size();
}

Scalars Replay::next_scalars(const std::vector<std::pair<size_t, double>>& numbers, bool is_first) {
  Scalars scalars = operations_.scalars;
  for (const NumberSite& site : operations_.numbers) {
    if (!is_first && site.source.defined()) write_number(scalars, site, site.source.item());
  }
  for (const auto& [site, number] : numbers) write_number(scalars, operations_.numbers.at(site), number);
  for (GeneratorUse& use : operations_.generators) {
    // A capture that seeding ends is within the generator's lock already.
    std::unique_lock lock(use.generator.mutex(), std::defer_lock);
    if (!is_first) lock.lock();
    use.seed = use.generator.current_seed(), use.first_offset = use.generator.get_offset();
    use.generator.set_offset(use.first_offset + use.distance);
  }
  for (const DrawSite& site : operations_.draws) {
    const GeneratorUse& use = operations_.generators[site.generator];
    write_wide(scalars, site.position, use.seed);
    write_wide(scalars, site.position + 2, use.first_offset + site.distance);
  }
  return scalars;
}

std::vector<at::Tensor> Replay::append(const std::vector<at::Tensor>& given,
                                       const std::vector<std::pair<size_t, double>>& numbers, bool is_first,
                                       const PyRef& undo) {
  ensure_started();
  refuse_in_capture("A replay", "Capture the function itself.");
  std::vector<c10::Storage> storages;
  if (is_first) for (const Binding& binding : bindings_) storages.push_back(binding.held);
  else storages = storages_for(given);
  TORCH_CHECK(storages.size() == bindings_.size(),
              "The storage of a tensor that this graph uses has been resized since the capture. Capture it again.");
  for (const HostCopy& host : operations_.copies) {
    at::Tensor uploaded = host.uploaded;
    if (!is_first && !is_constant(host.source)) copy(uploaded, host.source, false);
  }
  for (size_t i = 0; i < input_types_.size(); ++i) {
    make_suit(storages[plan_->inputs[i]], input_types_[i], bindings_[plan_->inputs[i]].is_written);
  }
  c10::SmallVector<Cell*, 8> cells;
  for (size_t i = 0; i < bindings_.size(); ++i) {
    if (!storages[i]) storages[i] = c10::Storage(c10::Storage::use_byte_size_t(), bindings_[i].nbytes, device_allocator(), true);
    cells.push_back(&cell_of(storages[i]));
  }
  Scalars scalars = next_scalars(numbers, is_first);
  if (plan_->step) {
    PyRef origin = origin_of_op();
    std::lock_guard lock(tape.mutex);
    for (size_t i = 0; i < bindings_.size(); ++i) {
      // The last replay's results make room for the new ones.
      if (bindings_[i].is_written && !bindings_[i].is_older) cells[i]->assign(nullptr);
    }
    Node& node = tape.start_node();
    node.thread = current_thread();
    node.storages_before = storages_made;
    node.scalars = std::move(scalars);
    node.origin = std::move(origin);
    connect_in_doubt(node, plan_, cells, [&](int binding) { return &storages[binding]; });
    if (undo || !replaced_leaves_->empty()) {
      add_undo(node.undo = [undo, leaves = replaced_leaves_](int64_t position) {
        for (const WeakTensor& leaf : *leaves) set_gradient(leaf, {});
        if (undo) call_undo(undo, position);
      });
    }
    tape.finish_replay();
  }
  ++counters.ops, ++counters.iteration;

  std::vector<at::Tensor> results;
  if (is_first) return results;
  // Or autograd would not notice that a tensor which it has saved is overwritten.
  for (const at::Tensor& tensor : versioned_) tensor.unsafeGetTensorImpl()->bump_version();
  for (size_t position : versioned_given_) {
    if (!given[position].is_inference()) given[position].unsafeGetTensorImpl()->bump_version();
  }
  for (const Placement& result : results_) {
    results.push_back(tensor_on(storages[result.binding], result.dtype, result.sizes, result.strides, result.offset));
    if (result.is_conj) results.back()._set_conj(true);
    if (result.is_neg) results.back()._set_neg(true);
  }
  set_gradients(results);
  return results;
}

// Takes them off the end of the results.
void Replay::set_gradients(std::vector<at::Tensor>& results) const {
  for (auto gradient = gradients_.rbegin(); gradient != gradients_.rend(); ++gradient) {
    if (gradient->fate == Gradient::Fate::Dropped) gradient->leaf.mutable_grad().reset();
    if (gradient->fate != Gradient::Fate::Replaced) continue;
    gradient->leaf.mutable_grad() = std::move(results.back());
    results.pop_back();
  }
}

bool Replay::writes(const at::Tensor& tensor) const {
  const auto is_it = [&](const Binding& binding) {
    return binding.is_written && binding.kind == Binding::Kind::Fixed && binding.storage._unsafe_get_target() == storage_of(tensor);
  };
  return std::ranges::any_of(bindings_, is_it);
}

py::object Replay::fingerprint() const {
  using namespace py::literals;
  Scalars rest = operations_.scalars;
  py::list numbers, uploads;
  for (const NumberSite& site : operations_.numbers) {
    write_number(rest, site, 0);
    numbers.append(site.value.isFloatingPoint() ? py::cast(site.value.toDouble()) : py::cast(site.value.toLong()));
  }
  for (const DrawSite& site : operations_.draws) {
    write_wide(rest, site.position, reinterpret_cast<uintptr_t>(operations_.generators[site.generator].generator.unsafeGetGeneratorImpl()));
    write_wide(rest, site.position + 2, site.distance);
  }
  std::vector<int64_t> structure(rest.words.begin(), rest.words.end());
  structure.insert(structure.end(), plan_->inputs.begin(), plan_->inputs.end());
  for (const Plan::Output& output : plan_->outputs) structure.push_back(output.tensor);
  for (const GeneratorUse& use : operations_.generators) structure.push_back(use.distance);
  for (const Placement& result : results_) {
    structure.insert(structure.end(), {static_cast<int64_t>(result.binding), result.offset, result.is_conj, result.is_neg});
    for (const auto* part : {&result.sizes, &result.strides}) structure.insert(structure.end(), part->begin(), part->end());
  }
  ska::flat_hash_set<const c10::StorageImpl*> uploaded;
  for (const HostCopy& host : operations_.copies) {
    uploaded.insert(host.uploaded.storage().unsafeGetStorageImpl());
    uploads.append(host.uploaded);
  }
  for (const Binding& binding : bindings_) {
    const c10::StorageImpl* storage = binding.storage._unsafe_get_target();
    structure.push_back(binding.kind == Binding::Kind::Fixed && !uploaded.count(storage) ? reinterpret_cast<int64_t>(storage) : 0);
  }
  return protocol("Fingerprint")("digest"_a = plan_->digest, "structure"_a = structure, "numbers"_a = numbers, "uploads"_a = uploads);
}

py::object Replay::segment() const {
  if (!plan_->step) return py::none();
  Node node;
  std::vector<Cell> cells(bindings_.size());
  c10::SmallVector<Cell*, 8> pointers;
  for (Cell& cell : cells) pointers.push_back(&cell);
  for (int input : plan_->inputs) cells[input].assign(std::make_shared<Value>(0));
  node.scalars = operations_.scalars;
  c10::SmallVector<int, 8> guarded;
  for (size_t i = 0; plan_->check_count > 0 && i < plan_->outputs.size(); ++i) {
    if (plan_->can_guard(plan_->outputs[i], cells[plan_->outputs[i].tensor])) guarded.push_back(i);
  }
  node.connect(plan_, pointers, guarded);
  Node* only = &node;
  return Segment(only, false).to_python();
}

}  // namespace torchtpu
