// Plans that serve every size in a bucket. See `Formula` in native/protocol.py.
#pragma once

#include "cache.h"
#include "record/plan.h"

namespace torchtpu {

// The plans with formulas for calls that differ only in their integers. The tape's mutex guards it.
class BucketPlans {
 public:
  void add(std::shared_ptr<const Plan> plan);
  // The oldest whose conditions these integers meet, with its sizes worked out. It may be null.
  std::shared_ptr<const Plan> find(const Key& integers);

  template <class Predicate>
  bool has(Predicate predicate) const {
    return std::ranges::any_of(entries_, [&](const Entry& entry) { return predicate(entry.general); });
  }

 private:
  struct Entry {
    std::shared_ptr<const Plan> general;
    // Each layer of a model repeats the call.
    Key last_integers;
    std::shared_ptr<const Plan> last;
  };
  std::vector<Entry> entries_;
};

// What `Operation::Length` looks up. The tape's mutex guards it.
inline auto& lengths = immortal<std::unordered_map<int64_t, int64_t>>();
void set_lengths(std::unordered_map<int64_t, int64_t> bounds);

// A gradient has the sizes of its tensor, and should have its bounds. The first needs the tape's mutex.
void note_forward_bounds(const BufferType& type);
std::pair<int64_t, bool> bound_in_forward(int64_t size);

}  // namespace torchtpu
