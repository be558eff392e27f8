#include "launch/executables.h"

#include <ATen/record_function.h>

namespace torchtpu {
namespace {

// Python bounds the memory of the programs themselves, and has these forgotten when it drops some.
constexpr size_t kChoicesPerGeneration = 32768;

auto& choices = immortal<Cache<ChoicePtr>>(kChoicesPerGeneration);

}  // namespace

Executable::Executable(py::object executable)
    : object(hold(executable)),
      execute(hold(executable.attr("execute"))),
      handlers(hold(executable.attr("handlers"))),
      all_fine(hold(executable.attr("all_fine"))),
      outputs(field<std::vector<int>>(executable, "outputs")),
      donated(field<std::vector<int>>(executable, "donated")),
      working_bytes(field<size_t>(executable, "working_bytes")),
      hot_after(field<uint64_t>(executable, "hot_after")),
      words(executable, "words"),
      doubles(executable, "doubles") {}

Choice::Choice(py::handle selection) : baked_(field<decltype(baked_)>(selection, "baked")) {
  if (py::object pending = selection.attr("pending"); !pending.is_none()) pending_ = hold(std::move(pending));
  else executable_.emplace(selection.attr("executable"));
}

bool Choice::is_ready() const {
  static const py::handle is_done = py::str("is_done").release();
  return !pending_ || handle(pending_).attr(is_done).ptr() == Py_True;
}

void Choice::wait() const {
  RECORD_FUNCTION("torchtpu::wait_for_program", c10::ArrayRef<const c10::IValue>{});
  PythonScope scope;
  if (const PyRef pending = pending_) handle(pending).attr("wait")();
}

Executable* Choice::executable() {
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

bool Choice::has_become_hot() const {
  return executable_ && executable_->hot_after > 0 && executable_->launches >= executable_->hot_after;
}

bool Choice::accepts(const Segment& segment) const {
  if (baked_.empty()) return true;
  const Scalars scalars = segment.scalars();
  return std::ranges::all_of(baked_, [&](const auto& word) { return scalars.words[word.first] == word.second; });
}

ChoicePtr choose_for(const Segment& segment) {
  const ChoicePtr* known = choices.find(segment.key);
  const bool is_hot = known && (*known)->has_become_hot();
  if (known && !is_hot && !(*known)->has_failed() && (*known)->accepts(segment)) return *known;

  RECORD_FUNCTION("torchtpu::compile", c10::ArrayRef<const c10::IValue>{});
  std::optional<CollectorPause> pause(std::in_place);
  PlanningScope scope;
  const py::object description = is_hot ? segment.to_python((*known)->executable()->words.changed()) : segment.to_python();
  pause.reset();
  const py::object selection = hooks().choose_executable(description);
  if (selection.attr("executable").is_none() && selection.attr("pending").is_none()) return nullptr;
  auto choice = std::make_shared<Choice>(selection);
  if (field<bool>(selection, "is_final")) {
    choices.make_room();
    choices.insert(segment.key, choice);
  }
  return choice;
}

void forget_choices() { choices.clear(); }

}  // namespace torchtpu
