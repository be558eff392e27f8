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

  std::lock_guard lock(tape.mutex);
  for (const Node* node : nodes) {
    key.push_back(node->plan->digest);
    has_checks |= node->plan->has_checks;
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
      if (output.overwritten_input < 0) continue;
      const Value& input = *node->inputs[output.overwritten_input];
      if (input.slot < 0 && !is_held_outside(input)) donatable.push_back(-1 - input.slot);
    }
  }

  key.add(live);
  key.add(donatable);
  key.add({static_cast<int64_t>(live.size()), static_cast<int64_t>(donatable.size()), settings.compiler_options});
}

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
    calls.append(py::make_tuple(handle(node->plan->step), std::vector<int64_t>(first, word)));
  }
  return calls;
}

py::object Segment::to_python(const std::optional<std::vector<size_t>>& changed_words) const {
  using namespace py::literals;
  const auto words = scalars().words;
  return protocol("Segment")("calls"_a = calls_to_python(), "live"_a = std::vector<int>(live.begin(), live.end()),
                             "donatable"_a = std::vector<int>(donatable.begin(), donatable.end()),
                             "cut_count"_a = tape.cut_count(), "words"_a = std::vector<uint32_t>(words.begin(), words.end()),
                             "changed_words"_a = changed_words,
                             "is_graph"_a = std::ranges::all_of(nodes, &Node::in_graph), "origin"_a = handle_or_none(nodes[0]->origin));
}

}  // namespace torchtpu
