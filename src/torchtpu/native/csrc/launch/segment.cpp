#include "launch/segment.h"

namespace torchtpu {

Segment::Segment(c10::ArrayRef<Node*> segment_nodes, bool is_behind_queue) : nodes(segment_nodes) {
  static std::atomic<uint64_t> segments = 0;
  const uint64_t serial = ++segments;
  const auto number = [&](Value& value, int slot) {
    value.segment = serial;
    value.slot = slot;
    value.reads_in_segment = 0;
  };
  const auto is_held_outside = [&](const Value& value) {
    return value.cells > 0 || value.readers - (is_behind_queue ? value.queued_readers.load() : 0) > value.reads_in_segment;
  };

  const auto offer = [&](const Value& input) {
    if (input.slot < 0 && !is_held_outside(input)) donatable.push_back(-1 - input.slot);
  };

  std::lock_guard lock(tape.mutex);
  for (const Node* node : nodes) {
    key.push_back(node->plan->digest);
    has_checks |= node->plan->check_count > 0;
    has_guards |= !node->guards.empty();
    awaits_collectives |= node->awaits_collectives;
    if (!doubt) doubt = node->doubt.get();
    has_collectives |= node->plan->has_collectives;
    for (const ValuePtr& input : node->inputs) {
      if (input->segment != serial) {
        inputs.push_back(input.get());
        number(*input, -static_cast<int>(inputs.size()));
      }
      ++input->reads_in_segment;
      key.push_back(input->slot);
    }
    for (const ValuePtr& output : node->outputs) {
      number(*output, produced.size());
      produced.push_back(output.get());
    }
  }

  for (const Node* node : nodes) {
    for (const Node::Replaced& replaced : node->replaced) ++replaced.before->reads_in_segment;
  }

  for (const Value* value : produced) {
    if (is_held_outside(*value)) live.push_back(value->slot);
  }
  if (has_collectives && live.empty() && !produced.empty()) live.push_back(0);  // Other ranks wait for it.
  if (nodes.size() == 1 && !live.empty()) {  // One program for an op, whichever results are kept.
    live.resize(produced.size());
    std::iota(live.begin(), live.end(), 0);
  }
  for (const Node* node : nodes) {
    for (const Plan::Output& output : node->plan->outputs) {
      if (output.overwritten_input >= 0) offer(*node->inputs[output.overwritten_input]);
    }
    for (size_t i = node->plan->inputs.size(); i < node->inputs.size(); ++i) offer(*node->inputs[i]);
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i]->guards.empty() && !skips_checks_of(*nodes[i])) continue;
    for (const auto& [output, input] : nodes[i]->guards) key.push_back(output);
    key.add({static_cast<int64_t>(i), static_cast<int64_t>(nodes[i]->guards.size()), skips_checks_of(*nodes[i])});
  }

  key.add(live);
  key.add(donatable);
  key.add({static_cast<int64_t>(live.size()), static_cast<int64_t>(donatable.size()), settings.compiler_options});
}

// An op by itself has one program for both passes.
bool Segment::skips_checks_of(const Node& node) const { return node.repeats_checks && nodes.size() > 1; }

Scalars Segment::scalars() const {
  Scalars all;
  for (const Node* node : nodes) {
    all.words.append(node->scalars.words);
    all.doubles.append(node->scalars.doubles);
  }
  return all;
}

py::list Segment::calls_to_python() const {
  const int64_t* word = key.data();
  py::list calls;
  for (const Node* node : nodes) {
    const int64_t* first = word + 1;
    word = first + node->inputs.size();
    py::object step = py::reinterpret_borrow<py::object>(handle(node->plan->step));
    if (!node->guards.empty() || skips_checks_of(*node)) {
      step = step.attr("guarding")(std::vector(node->guards.begin(), node->guards.end()), skips_checks_of(*node));
    }
    calls.append(py::make_tuple(step, std::vector<int64_t>(first, word)));
  }
  return calls;
}

py::object Segment::to_python() const {
  using namespace py::literals;
  const auto words = scalars().words;
  return protocol("Segment")("calls"_a = calls_to_python(), "live"_a = std::vector<int>(live.begin(), live.end()),
                             "donatable"_a = std::vector<int>(donatable.begin(), donatable.end()),
                             "words"_a = std::vector<uint32_t>(words.begin(), words.end()),
                             "is_graph"_a = std::ranges::all_of(nodes, &Node::in_graph), "origin"_a = handle_or_none(nodes[0]->origin));
}

}  // namespace torchtpu
