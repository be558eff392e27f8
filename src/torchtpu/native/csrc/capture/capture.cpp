#include "capture/capture.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "launch/failures.h"
#include "profile/origins.h"

namespace torchtpu {

Capture* Capture::of_this_thread() { return owner_ == current_thread() && !active_->is_paused_ ? active_ : nullptr; }

void Capture::begin(bool seeks_padding, PyRef escape) {
  ensure_started();
  TORCH_CHECK(!active_, "tpu is already capturing, and captures cannot overlap. End the other one first.");
  at::autocast::clear_cache();  // Or a weight that was cast earlier would never be cast again.
  active_ = new Capture(seeks_padding);
  active_->escape = std::move(escape);
  owner_ = current_thread();
  watch_origins(true);  // A later profile sees only the replays.
}

std::unique_ptr<Capture> Capture::end() {
  TORCH_CHECK(current(), "tpu is not capturing on this thread. Call capture_begin() first.");
  at::autocast::clear_cache();
  owner_ = 0;
  watch_origins(false);
  std::unique_ptr<Capture> capture(std::exchange(active_, nullptr));
  for (GeneratorUse& use : capture->operations.generators) {
    use.distance = use.generator.get_offset() - use.first_offset;
    use.generator.set_offset(use.first_offset);
  }
  return capture;
}

Cell& Capture::shadow_of(const c10::Storage& storage, Cell& cell) {
  if (cell.nbytes == 0) return cell;
  const auto [found, is_new] = shadows.try_emplace(cell.serial);
  Shadow& shadow = found->second;
  // Resizing moves a cell to another storage.
  if (shadow.storage._unsafe_get_target() != storage.unsafeGetStorageImpl()) shadow.storage = storage.getWeakStorageImpl();
  if (!is_new) return shadow.cell;
  shadow.cell.type = cell.type;
  shadow.cell.nbytes = cell.nbytes;
  shadow.cell.serial = cell.serial;
  if (cell.serial <= storages_before || cell.value) {
    shadow.older = storage;
    shadow.type_before = cell.type;
    shadow.cell.assign(shadow.before = std::make_shared<Value>(cell.nbytes));
    shadow.guarded = shadow.before.get();
  }
  return shadow.cell;
}

at::Tensor Capture::upload(const at::Tensor& source, const at::TensorOptions& options) {
  is_paused_ = true;
  const auto resume = c10::make_scope_exit([&] { is_paused_ = false; });
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  return operations.copies.emplace_back(HostCopy{source, at::empty(source.sizes(), options).copy_(source)}).uploaded;
}

GeneratorUse& Capture::note_use(const c10::GeneratorImpl& generator) {
  for (GeneratorUse& use : operations.generators) {
    if (use.generator.unsafeGetGeneratorImpl() == &generator) return use;
  }
  at::Generator held(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(const_cast<c10::GeneratorImpl*>(&generator)));
  return operations.generators.emplace_back(GeneratorUse{held, generator.current_seed(), generator.get_offset()});
}

void Capture::connect(Node& node, const std::shared_ptr<const Plan>& plan, c10::ArrayRef<Cell*> cells) {
  c10::SmallVector<int, 2> guarded;
  c10::SmallVector<Shadow*, 2> written;
  for (size_t i = 0; i < plan->outputs.size(); ++i) {
    const Cell& cell = *cells[plan->outputs[i].tensor];
    const auto found = shadows.find(cell.serial);
    if (found == shadows.end() || !cell.value || found->second.guarded != cell.value.get()) continue;
    if (plan->can_guard(plan->outputs[i], cell)) guarded.push_back(i), written.push_back(&found->second);
  }
  node.connect(plan, cells, guarded);
  for (Shadow* shadow : written) shadow->guarded = shadow->cell.value.get();
  check_count += plan->check_count;
}

void Capture::add_mirror(const at::Tensor& original, const at::Tensor& copy) {
  std::lock_guard lock(tape.mutex);
  mirrors_.push_back({{original, copy}, {cell_of(original).value, cell_of(copy).value}});
}

void Capture::update_mirrors() {
  if (mirrors_.empty() || std::exchange(is_mirroring_, true)) return;
  const auto done = c10::make_scope_exit([&] { is_mirroring_ = false; });
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  // The copies go first, since another one may overlap with the original that they write.
  for (int side : {1, 0}) {
    for (size_t i = 0; i < mirrors_.size(); ++i) {
      auto& [tensors, values] = mirrors_[i];
      if (cell_of(tensors[side]).value == values[side]) continue;
      written_mirrors.insert(i);
      tensors[1 - side].copy_(tensors[side]);
      values = {cell_of(tensors[0]).value, cell_of(tensors[1]).value};
    }
  }
}

void Capture::note_operands(c10::ArrayRef<c10::Scalar> numbers, c10::ArrayRef<at::Tensor> sources,
                            const at::Generator& generator) {
  const Plan& plan = *nodes.back().plan;
  has_backward |= torch::autograd::get_current_graph_task_id() != -1;
  auto& [words, doubles] = operations.scalars;
  words.append(nodes.back().scalars.words);
  doubles.append(nodes.back().scalars.doubles);
  // A node's scalars end with its numbers, and then its seed and offset.
  size_t word = words.size(), wide = doubles.size();
  if (plan.draws > 0) {
    word -= 4;
    GeneratorUse& use = note_use(*generator.unsafeGetGeneratorImpl());
    const uint64_t offset = words[word + 2] | uint64_t{words[word + 3]} << 32;
    operations.draws.push_back({word, static_cast<size_t>(&use - operations.generators.data()), offset - use.first_offset});
    use.furthest = std::max(use.furthest, generator.get_offset() - use.first_offset);
  }
  for (size_t i = plan.numbers.size(); i-- > 0;) {
    const c10::ScalarType type = plan.numbers[i].packed_as;
    const size_t position = type == at::kDouble ? --wide : word -= type == at::kFloat ? 1 : 2;
    operations.numbers.push_back({position, type, numbers[i], sources[i]});
  }
}

void refuse_in_capture(const std::string& what, const std::string& remedy) {
  Capture* capture = Capture::current();
  if (!capture) return;
  if (const PyRef escape = capture->escape) {
    PlanningScope scope;
    return void(handle(escape)(what));
  }
  capture->has_refused = true;
  TORCH_CHECK(false, what, " cannot be captured, since a replay runs on the tpu alone. ", remedy);
}

}  // namespace torchtpu
