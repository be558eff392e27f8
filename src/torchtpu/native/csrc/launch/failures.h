// Errors that are found after their op has returned: whose they are, and which values they spoil.
// All but current_thread() need the launch lock.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// The thread that answers for an op. In a backward pass, it is the one that ran the forward pass.
ThreadId current_thread();

struct Failure {
  PyRef error;
  ThreadId thread;
  // Only for an op that could not be launched: how many storages had been made before it.
  std::optional<uint64_t> storages_before;
  uint64_t number;
  // To its own thread, and to any.
  bool is_reported = false, has_been_raised = false;
  // Of the nodes that it kept from being launched, in their order.
  std::vector<std::function<void(int64_t)>> undos;
};

// Keeps the error until its thread asks.
FailurePtr add_failure(const PyRef& error, ThreadId thread, std::optional<uint64_t> storages_before = {});
// The same for a node that cannot be launched.
FailurePtr add_failure(const PyRef& error, const Node& node);
// Turns the exception in flight into an error to store, but lets Ctrl-C through.
PyRef current_error();

void fail(Value& value, const FailurePtr& failure);
// Drops the contents of the tensor's storage. Until it is overwritten, a read raises the error.
void give_up(const at::Tensor& tensor, py::object error);
// The error for which the node must not run, if there is one.
PyRef obstacle_to(const Node& node);
void raise_if_failed(const Value& value);

bool has_unreported();
// Also if another thread has been told of the error that this one's doubt has met.
bool has_error_to_raise();
// Raises this thread's first error, after undoing what followed it, and counts its later ones as
// reported. Everything must have been launched.
void raise_unreported();
// The first of each thread.
std::vector<py::object> take_errors_of_all_threads();

// Each launched node is noted, so that a check that fails later can fail all that followed from it.
void note_launched(c10::ArrayRef<Node*> nodes, const PyRef& executable, py::handle flags);
void note_restored(const Node::Replaced& replaced);
void note_collective(const Value& source, const ValuePtr& result, py::handle collective, bool replaces_source,
                     const DoubtPtr& doubt);

// Waits for the checks of every launch, or only of those so old that they take too much room.
void read_checks(uint64_t before = UINT64_MAX, bool reads_failures = true);
void read_old_checks();
// Those of a doubt that have been launched, up to the one with this number.
void read_checks_of(const Doubt& doubt, uint64_t last);
// Whether a wait for these checks is a wait for everything.
bool is_last_launch_unread(uint64_t before);
// A `before` that covers the launches so far.
uint64_t checks_so_far();
bool has_running_collective();
// A collective will never finish, so nothing queued after it may be waited for.
bool has_stalled();
// Whether a program's error only repeats that of a collective whose result it read.
bool is_reported_by_collective(const PyRef& error);

}  // namespace torchtpu
