// Looks into a running Python frame, for which CPython has no public function. It needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace torchtpu {

// A frame's slots are its variables, then its stack. These must be in use. Empty ones are left out.
pybind11::list slots_of(pybind11::handle frame, int first, int count);
pybind11::object function_of(pybind11::handle frame);

}  // namespace torchtpu
