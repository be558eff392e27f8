#include "record/tape.h"

#include <torch/csrc/autograd/graph_task.h>

namespace torchtpu {
namespace {

// A longer one takes too long to compile.
constexpr size_t kLongestSegment = 400;
// A segment waits this many ops, so that the temporaries at its end die and are not outputs.
constexpr size_t kLaunchLag = 8;
constexpr size_t kOutputsOfPiece = 8;
constexpr size_t kMostStrandedBytes = size_t{128} << 20;
constexpr const char* kRepeats = "the ops repeat, so they can share a program";

template <class Function>
void for_each_read(const Node& node, Function function) {
  for (const ValuePtr& input : node.inputs) function(*input);
  for (const Node::Replaced& replaced : node.replaced) function(*replaced.before);
}

void note_one_reader_less(const Value& value) {
  if (value.cells > 0 || value.readers > value.queued_readers) return;
  stranded_bytes -= std::min(stranded_bytes.load(), value.nbytes);
}

}  // namespace

void Node::connect(const std::shared_ptr<const Plan>& its_plan, c10::ArrayRef<Cell*> cells, c10::ArrayRef<int> guarded) {
  plan = its_plan;
  for (int tensor : plan->inputs) inputs.push_back(cells[tensor]->value);
  for (int index : guarded) {
    const Plan::Output& output = plan->outputs[index];
    guards.emplace_back(index, output.overwritten_input >= 0 ? output.overwritten_input : inputs.size());
    if (output.overwritten_input < 0) inputs.push_back(cells[output.tensor]->value);
  }
  // Count the reads first, so that a replaced buffer is seen to be held by the tape.
  for (const ValuePtr& input : inputs) ++input->readers;
  for (const Plan::Output& output : plan->outputs) {
    Cell& cell = *cells[output.tensor];
    const ValuePtr& value = outputs.emplace_back(std::make_shared<Value>(output.nbytes));
    if (cell.value && cell.type == output.type) {
      replaced.push_back({cell.value, value, cell.serial});
      ++cell.value->readers;
    }
    cell.assign(value);
    cell.type = output.type;
  }
}

void Tape::finish_replay() {
  nodes_.back().follows_backward = true;  // Like backward passes, replays must not pile up.
  end_segment(nodes_.size() - 1, "a captured step follows");
  cut();
}

bool Tape::finish_node() {
  Node& node = nodes_.back();
  const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
  if (!settings.is_spmd) cut_at_doubts(in_backward && !in_backward_);
  node.follows_backward = std::exchange(in_backward_, in_backward) && !in_backward;
  if (in_backward) has_gradients = has_uncounted_backward_ = true;
  else count_finished_backward();
  node.in_graph = in_graph || settings.is_spmd;
  if (node.in_graph && !node.plan->runs_alone) return false;
  // Fusion changes rounding, and ranks that diverge fuse differently.
  const bool must_round_alike = node.is_replicated && !in_backward;
  const bool runs_alone = !fuses(node.thread) || node.plan->runs_alone || must_round_alike;
  // Cutting after a backward pass frees its activations before the next forward pass runs.
  if (runs_alone || node.follows_backward) {
    end_segment(nodes_.size() - 1, runs_alone ? "a graph follows, or an op that must run alone" : "a backward pass has ended");
    repeats_.interrupt();
  }
  if (runs_alone) {
    cut();
    return true;
  }

  repeats_.add(node.plan->digest, nodes_.size() - ended_);
  // The pieces of a long list repeat, but only whole sequences of them gain from fusion.
  if (!in_isolated_step && node.outputs.size() < kOutputsOfPiece) {
    repeats_.cut(node.plan->is_pointwise, [&](size_t count) { end_segment(ended_ + count, kRepeats); });
  }
  if (nodes_.size() - ended_ >= kLongestSegment) end_segment(nodes_.size(), "a longer segment would take too long to compile");
  if (stranded_bytes > kMostStrandedBytes) cut("ops that wait keep too much memory alive");
  return has_due_segment();
}

// A program has one flag, so it serves one thread's doubt. And the forward pass's verdicts must be
// ready while the backward pass still runs.
void Tape::cut_at_doubts(bool starts_backward) {
  const DoubtPtr& doubt = nodes_.back().doubt;
  if (doubted_ > ended_ && (starts_backward || (doubt && doubt != nodes_[doubted_ - 1].doubt))) {
    end_segment(nodes_.size() - 1, starts_backward ? "a backward pass begins after a check" : "another thread's checks follow");
  }
  if (doubt) doubted_ = nodes_.size();
}

void Tape::count_finished_backward() {
  if (!has_uncounted_backward_ || torch::autograd::get_current_graph_task_id() != -1) return;
  has_uncounted_backward_ = false;
  ++counters.iteration;
}

void Tape::end_segment(size_t count, const char* because) {
  if (count == ended_) return;
  nodes_[count - 1].cut_because = because;
  repeats_.end_piece(segment_lengths_.emplace_back(count - ended_));
  ended_ = count;
}

void Tape::cut(const char* because) {
  end_segment(nodes_.size(), because);
  forced_ = nodes_.size();
  repeats_.interrupt();
  stranded_bytes = 0;
}

bool Tape::has_due_segment() const {
  return forced_ > queued_ || (ended_ > queued_ && nodes_.size() >= queued_ + segment_lengths_.front() + kLaunchLag);
}

Nodes Tape::nodes_at(size_t first, size_t count) {
  Nodes nodes;
  for (size_t i = first; i < first + count; ++i) nodes.push_back(&nodes_[i]);
  return nodes;
}

Nodes Tape::due_segment() { return nodes_at(queued_, has_due_segment() ? segment_lengths_.front() : 0); }

Nodes Tape::first_segment() { return nodes_at(0, (queued_ ? queued_lengths_ : segment_lengths_).front()); }

bool Tape::has_deferred_op_after(uint64_t storage) const {
  return nodes_.size() > queued_ && storage <= nodes_[queued_].storages_before;
}

void Tape::split_due_segment() {
  const size_t count = std::exchange(segment_lengths_.front(), 1);
  segment_lengths_.insert(segment_lengths_.begin(), count - 1, 1);
  forced_ = std::max(forced_, queued_ + count);
  ++version_;
}

void Tape::queue_due_segment() {
  for (Node* node : due_segment()) {
    for_each_read(*node, [](Value& value) { ++value.queued_readers, note_one_reader_less(value); });
    for (const ValuePtr& output : node->outputs) output->was_queued = true;
  }
  queued_ += queued_lengths_.emplace_back(segment_lengths_.front());
  segment_lengths_.pop_front();
  forced_ = std::max(forced_, queued_);
  ++version_;
}

void Tape::unqueue() {
  for (Node* node : nodes_at(0, queued_)) for_each_read(*node, [](Value& value) { --value.queued_readers; });
  segment_lengths_.insert(segment_lengths_.begin(), queued_lengths_.begin(), queued_lengths_.end());
  queued_lengths_.clear();
  queued_ = 0;
  ++version_;
}

void Tape::pop() {
  const bool is_queued = queued_ > 0;
  auto& lengths = is_queued ? queued_lengths_ : segment_lengths_;
  const size_t count = lengths.front();
  lengths.pop_front();
  for (size_t i = 0; i < count; ++i) {
    for_each_read(nodes_.front(), [&](Value& value) {
      --value.readers;
      if (is_queued) --value.queued_readers;
      else note_one_reader_less(value);
    });
    nodes_.pop_front();
  }
  ended_ -= count;
  doubted_ -= std::min(doubted_, count);
  forced_ -= std::min(forced_, count);
  queued_ -= std::min(queued_, count);
  ++version_;
}

}  // namespace torchtpu
