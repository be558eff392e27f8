// From a check until its thread has learned the verdict, that thread is in doubt. Its writes to
// older storages must then be left out, or taken back, if the check fails.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// Gets the position of the failed check within the node before it, or -1 if an earlier node failed.
using UndoAction = std::function<void(int64_t)>;

inline void call_undo(const PyRef& action, int64_t position) {
  PythonScope scope;
  handle(action)(position);
}

struct Doubt {
  struct Undo {
    uint64_t checks_before;
    size_t nbytes;
    UndoAction action;
  };

  // The tape's mutex guards these. Checks are counted by the nodes that make them.
  uint64_t storages_before_last_check = 0, checks = 0, passed_checks = 0;
  std::deque<Undo> undos;
  size_t undo_bytes = 0;
  // Unique. It is set at the first collective, and marks the values that those give.
  uint64_t collective_mark = 0;

  // The launch lock guards these. The device's flag is true while every check has passed.
  PyRef is_fine;
  // The notes of launches that end with the last check, and with the last collective.
  uint64_t links_to_last_check = 0, links_to_last_collective = 0;
  FailurePtr failure;
  uint64_t failed_check = 0, storages_before_failure = 0;
  int64_t position_of_failure = 0;
};

// The writes that deliver a collective's result do not wait for it.
inline thread_local bool in_collective_call = false;
// Set for a compiled backward pass that holds only PyTorch's own formulas.
inline thread_local bool repeats_checks = false;
// Too much memory is kept for undoing, so the verdicts must be waited for.
inline std::atomic<bool> has_too_many_undos = false;

// These need the tape's mutex, and are all about the current thread.
DoubtPtr current_doubt();
// Every storage made so far counts as older than a check.
DoubtPtr begin_doubt(uint64_t storages_before);
// Call it before the cell gets a value in any other way than by a guarded write.
void keep_for_undo(const c10::Storage& storage, const Cell& cell);
void add_undo(UndoAction action, size_t nbytes = 0);
// Makes the node's writes to older storages depend on the checks so far, its own too, and connects it.
// `state_of` gives the storage of one of the plan's tensors, or null if that is no state worth keeping.
void connect_in_doubt(Node& node, const std::shared_ptr<const Plan>& plan, c10::ArrayRef<Cell*> cells,
                      c10::function_ref<const c10::Storage*(int)> state_of);

// These take the mutex themselves.
DoubtPtr find_doubt();
void note_passed(Doubt& doubt, uint64_t check);
// All its checks must have been read. If one has failed, this undoes what followed, and gives the failure.
FailurePtr end_doubt();
void forget_doubt_of(ThreadId thread);

}  // namespace torchtpu
