// Runs the tape's segments on the device, in order.
#pragma once

#include "tape.h"

namespace torchtpu {

// Launches the segments that are due. Outside Fused, it raises the error of an op that failed.
void launch_due();
// Launches everything recorded so far, without waiting.
void flush();
// Waits for the device, and raises the first error that has not been reported yet.
void synchronize();
// Flushes, and says whether the device has finished.
bool is_idle();

// The value's device array. Raises the first error not reported yet, or the value's own.
PyRef buffer_of(const Value& value);

// Launches everything, then the collective. Its errors come like those of an op's checks.
void launch_collective(const Value& source, const ValuePtr& result, py::handle collective);

// Drops the executables that the launcher holds, so that Python is asked again.
void forget_executables();

}  // namespace torchtpu
