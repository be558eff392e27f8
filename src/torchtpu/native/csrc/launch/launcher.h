// Runs the tape's segments on the device, in order.
#pragma once

#include "launch/downloads.h"

namespace torchtpu {

// Launches the segments that are due, and raises the error of an op of this thread's that failed.
// A segment whose program is still compiling is queued, and so are all that follow it.
void launch_due();
// Launches everything recorded so far, and waits only for compiles. The second raises like launch_due().
void flush();
void flush_and_report(const char* because = "an error is to be raised");
// The same, after waiting for this thread's checks, but for nothing that was launched behind them.
void settle(const char* because);
// At 1 a read of the device warns, and at 2 it raises.
inline std::atomic<int> sync_debug_mode = 0;
// Waits for the checks of this thread's launches, but for the latest few, and raises if one has failed.
void await_checks_but(uint64_t latest);
// Waits for all checks, if that frees much that is kept for undoing.
void limit_undos();
// Waits for the device, and raises this thread's first error that has not been reported yet.
void synchronize();
// The first error of each thread that has not been told.
std::vector<py::object> take_unreported_errors();
// Waits for the device, but an error stays for later.
void drain();
// Flushes, and says whether the device has finished.
bool is_idle();

// Launches the queued segments, and none that is not due.
void wait_for_queue();
// The same, but only if this much more in memory could leave them without room.
void let_upload_overtake_queue(size_t nbytes);
// Frees the buffers that no tensor and no unfinished launch holds.
void release_memory();

// The value's device array. Raises this thread's first error not reported yet, or the value's own.
PyRef buffer_of(const Value& value);
// Has `fill` called once the value is ready, or the target is used. Returns false if that cannot be.
bool download_later(const at::Tensor& target, const ValuePtr& value, Fill fill);
// Raises like launch_due().
void wait_for_downloads_to(const c10::StorageImpl* storage);
// The same, but it does not raise, for a CPU tensor that is about to be written without being read.
void overwrite_download(const at::Tensor& target);

// Launches everything, then the collective. Its errors come like those of an op's checks.
void launch_collective(const Value& source, const ValuePtr& result, py::handle collective, bool replaces_source);

// Drops the executables that the launcher holds, so that Python is asked again.
void forget_executables();

}  // namespace torchtpu
