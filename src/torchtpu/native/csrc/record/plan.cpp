#include "record/plan.h"

namespace torchtpu {
namespace {

Plan::Geometry parse_geometry(py::handle object) {
  return {field<c10::ScalarType>(object, "dtype"), field<std::vector<int64_t>>(object, "sizes"),
          field<std::vector<int64_t>>(object, "strides")};
}

Plan::Leaf parse_leaf(py::handle leaf) {
  if (leaf.is_none()) return {-1, at::Tensor()};
  if (py::isinstance<py::int_>(leaf)) return {-1, leaf.cast<int64_t>()};
  return {field<int>(leaf, "tensor"), {}};
}

}  // namespace

View::View(py::handle view)
    : object(hold(py::reinterpret_borrow<py::object>(view))),
      digest(field<int64_t>(view.attr("access"), "digest")),
      starts(field<std::vector<uint32_t>>(view, "starts")) {}

Formula::Formula(py::handle formula) : results(field<std::vector<int>>(formula, "results")) {
  for (const auto& [operation, first, second] : field<std::vector<std::array<int64_t, 3>>>(formula, "code")) {
    code.push_back({static_cast<Operation>(operation), first, second});
  }
}

Plan::Plan(py::handle plan) : kind(enum_from_python<PlanKind>(plan.attr("kind"))) {
  switch (kind) {
    case PlanKind::Record:
      parse_record(plan);
      break;
    case PlanKind::Redirect:
      kernel = hold(plan.attr("kernel"));
      break;
    case PlanKind::Split:
      pieces = field<decltype(pieces)>(plan, "pieces");
      break;
    case PlanKind::Resize:
      for (auto [tensor, geometry] : py::dict(plan.attr("targets"))) {
        resizes.emplace_back(tensor.cast<int>(), parse_geometry(geometry));
      }
      break;
    case PlanKind::Pad:
      bounds = field<decltype(bounds)>(plan, "bounds");
      break;
  }
  if (py::object given = py::getattr(plan, "formula", py::none()); !given.is_none()) formula = std::make_shared<Formula>(given);
}

bool Plan::can_guard(const Output& output, const Cell& cell) const {
  if (guarded_tensors) return std::ranges::binary_search(*guarded_tensors, output.tensor);
  return cell.type == output.type && (output.overwritten_input >= 0 || !cell.value->is_lost());
}

void Plan::parse_record(py::handle plan) {
  left_exact = field<std::vector<int64_t>>(plan, "left_exact");
  for (py::handle geometry : plan.attr("created")) created.push_back(parse_geometry(geometry));
  for (py::handle item : plan.attr("returns")) {
    Return& result = returns.emplace_back(Return{py::isinstance<py::list>(item), {}});
    if (!result.is_list) result.leaves.push_back(parse_leaf(item));
    else for (py::handle leaf : item) result.leaves.push_back(parse_leaf(leaf));
  }

  if (!plan.attr("check_numbers").is_none()) check_numbers = hold(plan.attr("check_numbers"));
  if (plan.attr("step").is_none()) return;
  this->step = hold(plan.attr("step"));
  const py::handle step = handle(this->step);
  digest = field<int64_t>(step, "digest");
  check_count = py::len(step.attr("checks"));
  runs_alone = field<bool>(step, "runs_alone");
  has_collectives = py::len(step.attr("collectives")) > 0;
  draws = field<int64_t>(step, "draws");
  inputs = field<std::vector<int>>(plan, "inputs");
  for (py::handle number : plan.attr("numbers")) {
    numbers.push_back({field<c10::ScalarType>(number, "packed_as"), field<double>(number, "lowest"),
                       field<double>(number, "highest"), field<bool>(number, "may_be_non_finite")});
  }
  const auto tensors = field<std::vector<int>>(plan, "outputs");
  const auto overwritten = field<std::vector<int>>(step, "overwritten_inputs");
  words = field<std::vector<uint32_t>>(plan, "words");
  is_padded = field<bool>(plan, "is_padded");
  for (py::handle type : plan.attr("output_types")) {
    outputs.push_back({tensors[outputs.size()], BufferType::from_python(type), overwritten[outputs.size()]});
  }
}

}  // namespace torchtpu
