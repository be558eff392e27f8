#include "record/repeats.h"

namespace torchtpu {
namespace {

// Shorter pieces do not repay their launch.
constexpr size_t kShortestRepeat = 20;
// A cut in a chain of pointwise ops costs a pass over memory, so only a long chain is cut.
constexpr size_t kShortestChain = 160;

}  // namespace

void Repeats::add(uint64_t digest, size_t count) {
  std::shift_left(window_.begin(), window_.end(), 1);
  window_.back() = digest;
  contexts_.resize(count);
  for (uint64_t each : window_) contexts_.back() = mix(contexts_.back(), each);
}

void Repeats::cut(bool is_pointwise, c10::function_ref<void(size_t)> cut_after) {
  const uint64_t context = contexts_.back();
  const Key key{static_cast<int64_t>(context)};
  const size_t shortest = is_pointwise ? kShortestChain : kShortestRepeat;
  if (!anchors_.find(key)) {
    if (contexts_.size() - first_position_.try_emplace(context, contexts_.size()).first->second < shortest) return;
    anchors_.make_room();
    anchors_.insert(key, true);
    // Cut the earlier occurrences too, as the next run of this code will.
    for (size_t count = shortest; count < contexts_.size(); ++count) {
      if (contexts_[count - 1] == context) cut_after(std::exchange(count, shortest - 1));
    }
  }
  if (contexts_.size() >= shortest) cut_after(contexts_.size());
}

void Repeats::end_piece(size_t count) {
  contexts_.erase(contexts_.begin(), contexts_.begin() + std::min(count, contexts_.size()));
  if (!first_position_.empty()) first_position_.clear();
}

std::vector<size_t> find_repeats(const std::vector<std::pair<int64_t, bool>>& ops) {
  Repeats repeats;
  std::vector<size_t> cuts;
  for (int pass = 0; pass < 2; ++pass) {  // The second knows every anchor from the start.
    size_t ended = 0, count = 0;
    cuts.clear();
    for (const auto& [digest, is_pointwise] : ops) {
      repeats.add(digest, ++count - ended);
      repeats.cut(is_pointwise, [&](size_t length) { cuts.push_back(ended += length), repeats.end_piece(length); });
    }
    repeats.end_piece(count - ended);
    repeats.interrupt();
  }
  return cuts;
}

}  // namespace torchtpu
