#include "capture/frames.h"

#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE

namespace torchtpu {
namespace {

const _PyInterpreterFrame& interpreter_frame(pybind11::handle frame) {
  if (!PyFrame_Check(frame.ptr())) throw pybind11::type_error("Expected a frame.");
  return *reinterpret_cast<PyFrameObject*>(frame.ptr())->f_frame;
}

#if PY_VERSION_HEX >= 0x030E0000
// The low bits say whether the reference is counted.
PyObject* object_in(_PyStackRef slot) { return reinterpret_cast<PyObject*>(slot.bits & ~uintptr_t{3}); }
#else
PyObject* object_in(PyObject* slot) { return slot; }
#endif

}  // namespace

pybind11::list slots_of(pybind11::handle frame, int first, int count) {
  pybind11::list values;
  for (int i = first; i < first + count; ++i) {
    if (PyObject* value = object_in(interpreter_frame(frame).localsplus[i])) values.append(pybind11::handle(value));
  }
  return values;
}

pybind11::object function_of(pybind11::handle frame) {
#if PY_VERSION_HEX >= 0x030C0000
  PyObject* function = object_in(interpreter_frame(frame).f_funcobj);
#else
  PyObject* function = reinterpret_cast<PyObject*>(interpreter_frame(frame).f_func);
#endif
  return pybind11::reinterpret_borrow<pybind11::object>(function);
}

}  // namespace torchtpu
