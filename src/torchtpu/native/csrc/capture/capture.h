// While a thread captures, its ops are kept here and not on the tape. They see shadows of the
// storages' cells, so a capture changes nothing.
#pragma once

#include <ATen/core/Generator.h>

#include <map>
#include <set>

#include "record/tape.h"

namespace torchtpu {

// A storage that the captured ops have used.
struct Shadow {
  Cell cell;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
  // These three are set if the storage is older than the capture. `before` stands for its contents.
  c10::Storage older;
  ValuePtr before;
  BufferType type_before;
  // The last value that came from `before` by guarded writes alone.
  const Value* guarded = nullptr;
};

// One scalar operand, and its position among the words or the doubles.
struct NumberSite {
  size_t position;
  c10::ScalarType packed_as;
  c10::Scalar value;
  // The 0-d CPU tensor that it was read from, if any.
  at::Tensor source;
};

// Where one op's seed and offset are among the words, and how far that is into its generator's draws.
struct DrawSite {
  size_t position, generator;
  uint64_t distance;
};

struct GeneratorUse {
  at::Generator generator;
  uint64_t seed, first_offset;
  // Beyond the first: the furthest that it went, and where it ended.
  uint64_t furthest = 0, distance = 0;
};

// A copy from the host, which has filled `uploaded`.
struct HostCopy {
  at::Tensor source, uploaded;
};

// What a replay needs besides the storages.
struct Operations {
  Scalars scalars;
  std::vector<NumberSite> numbers;
  std::vector<DrawSite> draws;
  std::vector<GeneratorUse> generators;
  std::vector<HostCopy> copies;
};

class Capture {
 public:
  // Null unless this thread is capturing, or runs the backward pass of one that is.
  static Capture* current() { return owner_.load(std::memory_order_relaxed) ? of_this_thread() : nullptr; }
  static bool is_under_way() { return owner_ != 0; }
  static void begin(bool seeks_padding, PyRef escape);
  // Also puts the generators back.
  static std::unique_ptr<Capture> end();

  Cell& shadow_of(const c10::Storage& storage, Cell& cell);
  // Gives the device's copy of a host tensor, which exists outside the capture.
  at::Tensor upload(const at::Tensor& source, const at::TensorOptions& options);
  // Call it before the generator moves.
  GeneratorUse& note_use(const c10::GeneratorImpl& generator);
  // Guards the node's writes to the storages that are older than the capture.
  void connect(Node& node, const std::shared_ptr<const Plan>& plan, c10::ArrayRef<Cell*> cells);
  // For the last node. Each source is the CPU tensor of one of the numbers, or undefined.
  void note_operands(c10::ArrayRef<c10::Scalar> numbers, c10::ArrayRef<at::Tensor> sources, const at::Generator& generator);

  // The step has `copy` in place of `original`, a view of a larger storage.
  void add_mirror(const at::Tensor& original, const at::Tensor& copy);
  // After each write: has the other of each pair follow the one that has changed.
  void update_mirrors();

  const bool seeks_padding;
  // If set, it ends the capture in place of a refusal.
  PyRef escape;
  // The positions of the mirrors that have been written by either name.
  std::set<size_t> written_mirrors;
  const uint64_t storages_before = storages_made;
  std::deque<Node> nodes;
  // By the serial of the real cell.
  std::map<uint64_t, Shadow> shadows;
  Operations operations;
  size_t check_count = 0;
  bool has_refused = false, has_backward = false;

 private:
  explicit Capture(bool seeks_padding) : seeks_padding(seeks_padding) {}
  static Capture* of_this_thread();

  inline static std::atomic<ThreadId> owner_ = 0;
  inline static Capture* active_ = nullptr;
  bool is_paused_ = false, is_mirroring_ = false;
  struct Mirror {
    std::array<at::Tensor, 2> tensors;
    std::array<ValuePtr, 2> values;
  };
  std::vector<Mirror> mirrors_;
};

// If this thread is capturing, that ends or this raises. `what` is the subject of a sentence.
void refuse_in_capture(const std::string& what, const std::string& remedy);

}  // namespace torchtpu
