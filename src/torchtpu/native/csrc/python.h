// How to call Python safely from any thread.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>

#include "ending.h"
#include "protocol.h"

namespace torchtpu {

// A Python reference that may be dropped on any thread and under any lock.
using PyRef = std::shared_ptr<PyObject>;

PyRef hold(py::object object);
inline py::handle handle(const PyRef& reference) { return reference.get(); }
inline py::handle handle_or_none(const PyRef& reference) { return reference ? reference.get() : Py_None; }

// Frees what dropped references held. Needs the GIL, and may run finalizers.
void release_dropped();

// Starts the runtime on first use, and refuses a forked child.
void ensure_started();
bool is_started();
bool is_in_bad_fork();

// Takes the GIL and hides the backend's own Python from Dynamo, and from a capture's observer.
class PythonScope {
 public:
  PythonScope();
  ~PythonScope();

 private:
  Visit visit_;
  py::gil_scoped_acquire gil_;
  py::object frame_evaluator_;
  const bool is_hidden_from_observer_;
};

// Also sets aside the caller's modes, autocast, transforms and profiler.
class PlanningScope : PythonScope {
 public:
  PlanningScope();

 private:
  at::ThreadLocalStateGuard state_;
};

// For Python that implements an op: the ops that it calls go straight to the device.
class KernelScope : PythonScope {
 public:
  KernelScope();

 private:
  at::ThreadLocalStateGuard restore_state_{at::ThreadLocalState()};
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

py::object python_operator(const c10::OperatorHandle& op);
py::list python_arguments(const c10::FunctionSchema& schema, const torch::jit::Stack& stack);

// Replaces the op's arguments on the stack with the results of function(op, arguments).
void call_in_python(const PyRef& function, const c10::OperatorHandle& op, torch::jit::Stack& stack);

// Raises a new copy, so that a stored error collects no tracebacks.
[[noreturn]] void raise_copy(const PyRef& error);

}  // namespace torchtpu
