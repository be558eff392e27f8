#include "launch/executables.h"

#include <ATen/record_function.h>

namespace torchtpu {
namespace {

// Python bounds the memory of the programs themselves, and has these forgotten when it drops some.
constexpr size_t kSelectionsPerGeneration = 32768;

auto& selections = immortal<Cache<SelectionPtr>>(kSelectionsPerGeneration);

}  // namespace

Executable::Executable(py::object executable)
    : object(hold(executable)),
      execute(hold(executable.attr("execute"))),
      handlers(hold(executable.attr("handlers"))),
      all_fine(hold(executable.attr("all_fine"))),
      outputs(field<std::vector<int>>(executable, "outputs")),
      donated(field<std::vector<int>>(executable, "donated")),
      working_bytes(field<size_t>(executable, "working_bytes")),
      words(executable, "words"),
      doubles(executable, "doubles") {}

Selection::Selection(py::handle selection) : baked_(field<decltype(baked_)>(selection, "baked")) {
  if (py::object pending = selection.attr("pending"); !pending.is_none()) pending_ = hold(std::move(pending));
  else executable_.emplace(selection.attr("executable"));
}

bool Selection::is_ready() const {
  static const py::handle is_done = py::str("is_done").release();
  return !pending_ || handle(pending_).attr(is_done).ptr() == Py_True;
}

void Selection::wait() const {
  RECORD_FUNCTION("torchtpu::wait_for_program", c10::ArrayRef<const c10::IValue>{});
  PythonScope scope;
  if (const PyRef pending = pending_) handle(pending).attr("wait")();
}

Executable* Selection::executable() {
  if (pending_) {
    CollectorPause pause;
    const py::object error = handle(pending_).attr("error"), result = handle(pending_).attr("result");
    has_failed_ = result.is_none();
    if (!error.is_none()) {
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      throw py::error_already_set();
    }
    if (!has_failed_) executable_.emplace(result);
    pending_ = nullptr;
  }
  return executable_ ? &*executable_ : nullptr;
}

bool Selection::accepts(const Segment& segment) const {
  if (baked_.empty()) return true;
  const Scalars scalars = segment.scalars();
  return std::ranges::all_of(baked_, [&](const auto& word) { return scalars.words[word.first] == word.second; });
}

SelectionPtr select_for(const Segment& segment) {
  const SelectionPtr* known = selections.find(segment.key);
  if (known && !(*known)->has_failed() && (*known)->accepts(segment)) return *known;

  RECORD_FUNCTION("torchtpu::compile", c10::ArrayRef<const c10::IValue>{});
  std::optional<CollectorPause> pause(std::in_place);
  PlanningScope scope;
  const py::object description = segment.to_python();
  pause.reset();
  const py::object answer = hooks().choose_executable(description);
  if (answer.attr("executable").is_none() && answer.attr("pending").is_none()) return nullptr;
  auto selection = std::make_shared<Selection>(answer);
  if (field<bool>(answer, "is_final")) {
    selections.make_room();
    selections.insert(segment.key, selection);
  }
  return selection;
}

void forget_selections() { selections.clear(); }

}  // namespace torchtpu
