// The bounded map behind every lookup on the per-op path.
#pragma once

#include <c10/util/SmallVector.h>

#include <array>
#include <bit>
#include <cstdint>
#include <unordered_map>

namespace torchtpu {

inline uint64_t mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9E3779B97F4A7C15ULL;
  return state ^ (state >> 29);
}

// Keys are compared word by word, so a hash collision never picks a wrong entry.
struct Key : c10::SmallVector<int64_t, 24> {
  using SmallVector::SmallVector;

  // For a few words a loop beats the call to memmove in append().
  template <class Words = std::initializer_list<int64_t>>
  void add(const Words& words) {
    reserve(size() + words.size());
    int64_t* next = end();
    set_size(size() + words.size());
    for (int64_t word : words) *next++ = word;
  }
};

// The products are independent, so the processor overlaps them.
struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t state = key.size();
    for (int64_t word : key) state = std::rotl(state, 23) ^ (word * 0x9E3779B97F4A7C15ULL);
    return mix(state, 0);
  }
};

// Two generations approximate least-recently-used eviction with no list to maintain.
template <class Entry>
class Cache {
 public:
  explicit Cache(size_t generation_size) : generation_size_(generation_size) {}

  // The pointer is valid until the next make_room().
  Entry* find(const Key& key) {
    auto*& recent = recent_[KeyHash()(key) % recent_.size()];
    if (recent && std::ranges::equal(recent->first, key, std::equal_to())) return &recent->second;
    auto found = young_.find(key);
    if (found == young_.end()) {
      auto node = old_.extract(key);
      if (!node) return nullptr;
      found = young_.insert(std::move(node)).position;
    }
    recent = &*found;
    return &recent->second;
  }

  void insert(const Key& key, Entry entry) { young_.insert_or_assign(key, std::move(entry)); }

  // Separate from insert(), so that one op's entries cannot evict each other.
  void make_room() {
    if (young_.size() < generation_size_) return;
    old_ = std::move(young_);
    young_.clear();
    recent_ = {};
  }

  template <class Predicate>
  void erase_if(Predicate predicate) {
    for (auto* entries : {&young_, &old_}) std::erase_if(*entries, [&](const auto& item) { return predicate(item.second); });
    recent_ = {};
  }

  void clear() {
    young_.clear();
    old_.clear();
    recent_ = {};
  }

 private:
  size_t generation_size_;
  std::unordered_map<Key, Entry, KeyHash> young_, old_;
  // Shortcuts into `young_`, whose own lookup divides and follows three pointers.
  std::array<std::pair<const Key, Entry>*, 1024> recent_{};
};

// Threads may still run ops while the process exits, so shared state is never destroyed.
template <class T, class... Arguments>
T& immortal(Arguments... arguments) {
  return *new T(arguments...);
}

}  // namespace torchtpu
