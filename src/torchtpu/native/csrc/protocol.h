// The C++ side of native/protocol.py: its enums and its hooks. All of it needs the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <array>

namespace torchtpu {

enum class Mode { Debug, Strict, Fused };
enum class Precision : uint8_t { Default, High, Highest };
enum class Padding { Drop, Keep, Seek };
enum class PlanKind { Record, Redirect, Split, Resize, Pad };
enum class Operation { Constant, Add, Subtract, Multiply, Divide, Modulo, Equal, Unequal, Less, AtMost, Length, Forward };

// An enum's name in Python, then the names of its members.
constexpr std::array<const char*, 4> names_of(Mode) { return {"Mode", "DEBUG", "STRICT", "FUSED"}; }
constexpr std::array<const char*, 4> names_of(Precision) { return {"Precision", "DEFAULT", "HIGH", "HIGHEST"}; }
constexpr std::array<const char*, 4> names_of(Padding) { return {"Padding", "DROP", "KEEP", "SEEK"}; }
constexpr std::array<const char*, 6> names_of(PlanKind) { return {"PlanKind", "RECORD", "REDIRECT", "SPLIT", "RESIZE", "PAD"}; }
constexpr std::array<const char*, 13> names_of(Operation) {
  return {"Operation", "CONSTANT", "ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "MODULO", "EQUAL", "UNEQUAL", "LESS", "AT_MOST", "LENGTH", "FORWARD"};
}

// One of that module's classes.
py::object protocol(const char* name);

template <class Enum>
py::object enum_to_python(Enum value) {
  const auto names = names_of(value);
  return protocol(names[0]).attr(names[1 + static_cast<int>(value)]);
}

template <class Enum>
Enum enum_from_python(py::handle member) {
  for (size_t i = 0; i + 1 < names_of(Enum()).size(); ++i) {
    if (member.is(enum_to_python(static_cast<Enum>(i)))) return static_cast<Enum>(i);
  }
  TORCH_CHECK_TYPE(false, "Expected a ", names_of(Enum())[0], ", but got ", py::repr(member).cast<std::string>());
}

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

py::tuple shape_to_python(c10::IntArrayRef shape);

struct Hooks {
  py::object start, set_eval_frame, new_graph, start_profile, origin_of_op, enter_scope;
  py::object find_operator, describe_parameters, describe_view, may_compute_known, make_plan, run_unclaimed;
  py::object plan_replay, pad_buffer, note_ids;
  py::object choose_executable, note_cut, upload, download, begin_download, bytes_on_device, explain;
};

const Hooks& hooks();
void set_early_hooks(py::handle early);
void set_hooks(py::handle later);

}  // namespace torchtpu
