// Recorded ops that have not been launched, and where they are cut into segments.
#pragma once

#include <array>
#include <deque>
#include <unordered_set>

#include "cache.h"
#include "record/plan.h"
#include "record/repeats.h"

namespace torchtpu {

struct Settings {
  std::atomic<Mode> mode = Mode::Strict;
  std::atomic<bool> check_finite = false;
  // Overrides PyTorch's float32 matmul precision.
  std::atomic<std::optional<Precision>> precision;
  // After a backward pass, the host waits if it has launched more than this without waiting.
  std::atomic<size_t> most_bytes_ahead = SIZE_MAX;
  std::atomic<Padding> padding = Padding::Seek;
  std::atomic<bool> computes_known = true;
  std::atomic<bool> is_in_job = false;
  // Within a function that every rank runs alike. Its ops, on any thread, become one program.
  std::atomic<bool> is_spmd = false;
  // Names the options that the user has given the compiler.
  std::atomic<int64_t> compiler_options = 0;
};
inline Settings settings;

// The ops of a compiled graph, which become one program.
inline thread_local bool in_graph = false;
// The result must have its exact shape.
inline thread_local bool drops_padding = false;
// Its tensors have the shapes of parameters, which do not vary.
inline thread_local bool in_optimizer_step = false;

struct Counters {
  std::atomic<int64_t> ops, launches, syncs, host_ops;
  // Rises at least once in an iteration of most loops: at reads, backward passes and steps.
  std::atomic<uint64_t> iteration;
};
inline Counters counters;

// The values of a program's scalar operands. TPUs cannot rebuild a double from two words.
struct Scalars {
  c10::SmallVector<uint32_t, 6> words;
  c10::SmallVector<double, 1> doubles;
};

using ThreadId = uint64_t;
struct Doubt;
using DoubtPtr = std::shared_ptr<Doubt>;

// It does not keep a leaf alive.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
inline void set_gradient(const WeakTensor& leaf, const at::Tensor& gradient) {
  if (const at::Tensor alive(leaf.lock()); alive.defined()) alive.mutable_grad() = gradient;
}

struct Node {
  // What a write replaced, so that it can be put back if the op fails. The node is one of its readers.
  struct Replaced {
    ValuePtr before, after;
    uint64_t storage;
  };

  // Reads the plan's inputs from these cells, and points its outputs' cells at new values.
  // What a guarded output replaces is one more input, unless the plan reads it anyway.
  void connect(const std::shared_ptr<const Plan>& plan, c10::ArrayRef<Cell*> cells, c10::ArrayRef<int> guarded = {});

  std::shared_ptr<const Plan> plan;
  c10::SmallVector<ValuePtr, 4> inputs;
  c10::SmallVector<ValuePtr, 2> outputs;
  c10::SmallVector<Replaced, 1> replaced;
  // The outputs that stay as these inputs are, once a check has failed.
  c10::SmallVector<std::pair<int, int>, 1> guards;
  // Set if it has guards or checks. Then the second counts the checks of that doubt, from 1.
  DoubtPtr doubt;
  uint64_t check_number = 0;
  // Its checks are those that the forward pass has made, so nothing waits for them.
  bool repeats_checks = false;
  bool awaits_collectives = false;
  ThreadId thread = 0;
  uint64_t storages_before = 0;
  Scalars scalars;
  bool follows_backward = false, is_replicated = false, in_graph = false;
  // Why its segment ends here, until that has been told.
  const char* cut_because = nullptr;
  // Why its collectives could not be launched. Its peers would not follow it in a second attempt.
  PyRef refusal;
  // Of a replay: takes back what the host did for it, if it cannot be launched.
  std::function<void(int64_t)> undo;
  // Only while origins are watched.
  PyRef origin;
};

using Nodes = c10::SmallVector<Node*, 1>;

// Never call Python or take the GIL while holding `mutex`. It also guards every cell.
class Tape {
 public:
  std::mutex mutex;

  Node& start_node() { return nodes_.emplace_back(); }
  // Takes over the node's reads of its inputs. Returns whether a segment is now due.
  bool finish_node();
  // The same for a replay, which is due at once.
  void finish_replay();
  // The first op after a backward pass belongs to a new iteration, even while it is planned.
  void count_finished_backward();
  // Ends the last segment, and makes every segment due. With a reason, that is an event.
  void cut(const char* because = nullptr);
  // The nodes of the first segment that is not queued, if it is due. They stay until pop().
  Nodes due_segment();
  // Makes each of that segment's nodes a segment of its own.
  void split_due_segment();
  // Puts that segment behind those that wait for their programs.
  void queue_due_segment();
  // Each of these is of the first segment, whether it is queued or not.
  Nodes first_segment();
  void pop();
  // Makes every queued segment due again.
  void unqueue();
  bool has_queue() const { return queued_ > 0; }
  // Whether the storage is older than some op that is neither launched nor queued.
  bool has_deferred_op_after(uint64_t storage) const;

  // Whether the thread's ops are fused. It needs the mutex.
  bool fuses(ThreadId thread) const { return settings.mode == Mode::Fused || fusing_threads.contains(thread); }
  // Those that run a captured step's Python.
  std::unordered_set<ThreadId> fusing_threads;

  // Whether a backward pass has run since the last optimizer step.
  std::atomic<bool> has_gradients = false;
  // A job's optimizer step is cut by its own ops alone, and so alike on every rank.
  std::atomic<bool> in_isolated_step = false;

  // Rises whenever segments are split, queued or popped.
  uint64_t version() const { return version_; }

 private:
  void cut_at_doubts(bool starts_backward);
  void end_segment(size_t count, const char* because);
  bool has_due_segment() const;
  Nodes nodes_at(size_t first, size_t count);

  std::deque<Node> nodes_;
  // Counts of nodes from the front: in ended segments, in those that are due whatever follows
  // them, and in queued ones.
  size_t ended_ = 0, forced_ = 0, queued_ = 0;
  // The same count up to the last node that has a doubt.
  size_t doubted_ = 0;
  std::deque<size_t> segment_lengths_, queued_lengths_;
  std::atomic<uint64_t> version_ = 0;
  bool in_backward_ = false, has_uncounted_backward_ = false;

  Repeats repeats_;
};

inline auto& tape = immortal<Tape>();

}  // namespace torchtpu
