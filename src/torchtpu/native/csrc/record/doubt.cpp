#include "record/doubt.h"

#include <torch/csrc/autograd/graph_task.h>

#include "capture/capture.h"
#include "launch/failures.h"

namespace torchtpu {
namespace {

constexpr size_t kMostUndoBytes = 32 << 20, kBytesOfOneUndo = 1 << 10;

auto& doubts = immortal<std::unordered_map<ThreadId, DoubtPtr>>();

DoubtPtr take_doubt_of(ThreadId thread) {
  std::lock_guard lock(tape.mutex);
  const auto entry = doubts.extract(thread);
  return entry ? entry.mapped() : nullptr;
}

}  // namespace

DoubtPtr current_doubt() {
  if (doubts.empty()) return nullptr;
  const auto found = doubts.find(current_thread());
  return found == doubts.end() ? nullptr : found->second;
}

DoubtPtr find_doubt() {
  std::lock_guard lock(tape.mutex);
  return current_doubt();
}

DoubtPtr begin_doubt(uint64_t storages_before) {
  DoubtPtr& doubt = doubts[current_thread()];
  if (!doubt) doubt = std::make_shared<Doubt>();
  doubt->storages_before_last_check = std::max(doubt->storages_before_last_check, storages_before);
  return doubt;
}

void add_undo(UndoAction action, size_t nbytes) {
  const DoubtPtr doubt = current_doubt();
  if (!doubt || doubt->passed_checks == doubt->checks) return;
  doubt->undo_bytes += doubt->undos.emplace_back(doubt->checks, nbytes + kBytesOfOneUndo, std::move(action)).nbytes;
  if (doubt->undo_bytes > kMostUndoBytes) has_too_many_undos = true;
}

void keep_for_undo(const c10::Storage& storage, const Cell& cell) {
  const DoubtPtr doubt = current_doubt();
  if (!doubt || !cell.value || cell.serial > doubt->storages_before_last_check || Capture::current()) return;
  const auto kept = std::make_shared<Cell>();
  kept->assign(cell.value);
  kept->type = cell.type;
  kept->serial = cell.serial;
  const auto put_back = [kept, weak = storage.getWeakStorageImpl()](int64_t) {
    const c10::Storage alive(weak.lock());
    std::lock_guard lock(tape.mutex);
    if (!alive || cell_of(alive).serial != kept->serial) return;
    cell_of(alive).assign(kept->value);
    cell_of(alive).type = kept->type;
  };
  add_undo(put_back, cell.value->nbytes);
}

void connect_in_doubt(Node& node, const std::shared_ptr<const Plan>& plan, c10::ArrayRef<Cell*> cells,
                      c10::function_ref<const c10::Storage*(int)> state_of) {
  const bool checks = plan->check_count > 0 && !node.repeats_checks;
  const DoubtPtr doubt = checks ? begin_doubt(node.storages_before) : current_doubt();
  if (!doubt) return node.connect(plan, cells);
  if (checks) node.check_number = ++doubt->checks;
  c10::SmallVector<int, 2> guarded;
  for (size_t i = 0; i < plan->outputs.size(); ++i) {
    const Plan::Output& output = plan->outputs[i];
    const Cell& cell = *cells[output.tensor];
    if (!cell.value || cell.serial > doubt->storages_before_last_check) continue;
    const c10::Storage* storage = state_of(output.tensor);
    if (!storage) continue;
    if (!plan->can_guard(output, cell)) {
      keep_for_undo(*storage, cell);
      continue;
    }
    guarded.push_back(i);
    // A collective whose peer has died spoils every result of a program that waits for it.
    node.awaits_collectives |= doubt->collective_mark != cell.value->collective_mark && doubt->collective_mark &&
                               !in_collective_call && torch::autograd::get_current_graph_task_id() == -1;
  }
  if (checks || !guarded.empty()) node.doubt = doubt;
  node.connect(plan, cells, guarded);
  for (const auto& [output, input] : node.guards) node.outputs[output]->collective_mark = node.inputs[input]->collective_mark;
}

void note_passed(Doubt& doubt, uint64_t check) {
  std::vector<Doubt::Undo> needless;  // Freeing a tensor may take the GIL.
  std::lock_guard lock(tape.mutex);
  doubt.passed_checks = check;
  for (; !doubt.undos.empty() && doubt.undos.front().checks_before <= check; doubt.undos.pop_front()) {
    doubt.undo_bytes -= needless.emplace_back(std::move(doubt.undos.front())).nbytes;
  }
}

FailurePtr end_doubt() {
  const DoubtPtr doubt = take_doubt_of(current_thread());
  if (!doubt) return nullptr;
  const auto undos = std::exchange(doubt->undos, {});
  for (auto undo = undos.rbegin(); doubt->failure && undo != undos.rend(); ++undo) {
    if (undo->checks_before < doubt->failed_check) break;
    undo->action(undo->checks_before == doubt->failed_check ? doubt->position_of_failure : -1);
  }
  return doubt->failure;
}

void forget_doubt_of(ThreadId thread) {
  if (!is_in_bad_fork()) take_doubt_of(thread);
}

}  // namespace torchtpu
