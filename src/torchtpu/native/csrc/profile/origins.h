// Where ops come from, and what was launched, for as long as a profile or a capture wants to know.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// Calls nest. Meanwhile Python is asked about each op, and told of each record_function.
void watch_origins(bool watches);
// Null unless they are watched. It calls Python.
PyRef origin_of_op();

// The profiler's numbers for the events that this thread is within.
inline thread_local std::vector<uint64_t> open_events;

// These need the GIL. The first gives the protocol.Launch of each since its last call.
py::list exchange_keeps_launches(bool keeps);
void note_launch(const PyRef& executable, c10::ArrayRef<Node*> nodes);

}  // namespace torchtpu
