#include "python.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <pthread.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <thread>

#include "cache.h"
#include "capture/capture.h"

namespace torchtpu {
namespace {

auto& dropped_mutex = immortal<std::mutex>();
auto& dropped = immortal<std::vector<PyObject*>>();
std::atomic<bool> started, in_bad_fork;

const at::ThreadLocalState& state_of_a_new_thread() {
  static const at::ThreadLocalState* state = [] {
    at::ThreadLocalState* captured = nullptr;
    std::thread([&] { captured = new at::ThreadLocalState(); }).join();
    return captured;
  }();
  return *state;
}

py::object python_argument(const c10::Argument& argument, const c10::IValue& value) {
  c10::TypePtr type = argument.real_type();
  if (value.isNone()) return py::none();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType:
      return py::cast(value.toScalarType());
    case c10::TypeKind::MemoryFormatType:
      return py::cast(value.toMemoryFormat());
    case c10::TypeKind::LayoutType:
      return py::reinterpret_borrow<py::object>(
          reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
    default:
      return torch::jit::toPyObject(value);
  }
}

c10::IValue from_python(py::handle object, const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::TensorType && object.is_none()) return at::Tensor();
  return torch::jit::toIValue(object, type);
}

}  // namespace

PyRef hold(py::object object) {
  return PyRef(object.release().ptr(), [](PyObject* pointer) {
    if (in_bad_fork) return;  // The parent's threads may own the mutex and the buffer.
    std::lock_guard lock(dropped_mutex);
    dropped.push_back(pointer);
  });
}

void release_dropped() {
  std::vector<PyObject*> batch;
  {
    std::lock_guard lock(dropped_mutex);
    batch.swap(dropped);
  }
  for (PyObject* pointer : batch) Py_XDECREF(pointer);
}

void ensure_started() {
  TORCH_CHECK(!in_bad_fork,
              "Cannot use the tpu device in a forked subprocess: the parent process owns it. "
              "Use the 'spawn' start method, or keep this process's tensors on the CPU."
              " In a notebook, restart its kernel, and use the device only within the function that you launch.");
  if (started) return;
  PlanningScope scope;
  hooks().start();
  if (!started.exchange(true)) pthread_atfork(nullptr, nullptr, [] { in_bad_fork = true; });
}

bool is_started() { return started; }
bool is_in_bad_fork() { return in_bad_fork; }

PythonScope::PythonScope() : frame_evaluator_(hooks().set_eval_frame(py::none())), is_hidden_from_observer_(Capture::current()) {
  if (is_hidden_from_observer_) PyThreadState_EnterTracing(PyThreadState_Get());
}

PythonScope::~PythonScope() {
  if (is_hidden_from_observer_) PyThreadState_LeaveTracing(PyThreadState_Get());
  if (!frame_evaluator_.is_none()) hooks().set_eval_frame(frame_evaluator_);
}

PlanningScope::PlanningScope() : state_(state_of_a_new_thread()) {}

KernelScope::KernelScope() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
}

py::object python_operator(const c10::OperatorHandle& op) {
  return hooks().find_operator(op.schema().name(), op.schema().overload_name());
}

py::list python_arguments(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  py::list arguments;
  const c10::IValue* value = stack.data() + stack.size() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) arguments.append(python_argument(argument, *value++));
  return arguments;
}

void call_in_python(const PyRef& function, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  KernelScope scope;
  const auto& schema = op.schema();
  py::object result = handle(function)(python_operator(op), python_arguments(schema, stack));
  torch::jit::drop(stack, schema.arguments().size());
  const auto& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    py::object item = returns.size() == 1 ? result : py::object(result[py::int_(i)]);
    stack.push_back(from_python(item, returns[i].real_type()));
  }
}

void raise_copy(const PyRef& error) {
  PythonScope scope;
  PyErr_SetObject(py::type::handle_of(handle(error)).ptr(), handle(error).attr("args").ptr());
  throw py::error_already_set();
}

}  // namespace torchtpu
