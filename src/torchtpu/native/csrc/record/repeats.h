// Finds where a sequence of ops repeats, for the tape, for captures and for compiled graphs.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>

#include "cache.h"

namespace torchtpu {

// A few ops that come round again within one piece become an anchor. Cutting at anchors gives
// identical layers, or iterations of a loop, identical pieces.
class Repeats {
 public:
  // The op is the last of the `count` that the open piece has.
  void add(uint64_t digest, size_t count);
  // Calls `cut_after` with the length of each piece that now ends. That must call `end_piece`.
  void cut(bool is_pointwise, c10::function_ref<void(size_t)> cut_after);
  void end_piece(size_t count);
  // The next op starts a run of its own.
  void interrupt() { window_ = {}; }

 private:
  static constexpr size_t kWindow = 4;

  std::array<uint64_t, kWindow> window_{};
  // For each op of the open piece, the hash of the window that ends with it.
  std::vector<uint64_t> contexts_;
  std::unordered_map<uint64_t, size_t> first_position_;
  Cache<bool> anchors_{1024};
};

// Of a whole sequence, with each op's digest and whether it is pointwise: the number before each cut.
std::vector<size_t> find_repeats(const std::vector<std::pair<int64_t, bool>>& ops);

}  // namespace torchtpu
