#include "record/formula.h"

#include <c10/util/generic_math.h>

#include "record/tape.h"

namespace torchtpu {
namespace {

// A plan may hold for one size alone, and a loop would then add them without end.
constexpr size_t kMostPlansOfOneKind = 256;

// What forward passes have done with a size, at the size's remainder.
struct InForward {
  int64_t size = 0, bound = 0;
  // The last iterations in which an axis of this size was padded, and one was not.
  uint64_t padded_in = UINT64_MAX, exact_in = UINT64_MAX;
};
std::array<InForward, 4093> in_forward;

InForward& entry_for(int64_t size) {
  InForward& entry = in_forward[static_cast<uint64_t>(size) % in_forward.size()];
  return entry.size == size ? entry : entry = {size};
}

// Adds a number for each instruction. False if a condition fails, or a result is not defined.
bool run(const Formula& formula, std::vector<int64_t>& numbers) {
  for (const auto& [operation, first, second] : formula.code) {
    if (operation == Operation::Constant) {
      numbers.push_back(first);
      continue;
    }
    const int64_t a = numbers[first], b = numbers[second];
    int64_t result = 0;
    bool holds = true;
    switch (operation) {
      case Operation::Add: holds = !__builtin_add_overflow(a, b, &result); break;
      case Operation::Subtract: holds = !__builtin_sub_overflow(a, b, &result); break;
      case Operation::Multiply: holds = !__builtin_mul_overflow(a, b, &result); break;
      case Operation::Divide: if ((holds = b != 0)) result = c10::div_floor_integer(a, b); break;
      case Operation::Modulo: if ((holds = b != 0)) result = a - b * c10::div_floor_integer(a, b); break;
      case Operation::Equal: holds = a == b; break;
      case Operation::Unequal: holds = a != b; break;
      case Operation::Less: holds = a < b; break;
      case Operation::AtMost: holds = a <= b; break;
      case Operation::Length: holds = lengths.contains(a) && lengths[a] == b; break;
      case Operation::Forward: holds = entry_for(a).bound == b; break;
      case Operation::Constant: break;
    }
    if (!holds) return false;
    numbers.push_back(result);
  }
  return true;
}

std::shared_ptr<const Plan> with_sizes(const Plan& general, const std::vector<int64_t>& numbers) {
  auto plan = std::make_shared<Plan>(general);
  auto next = general.formula->results.begin();
  const auto fill = [&](auto& sizes) {
    for (auto& size : sizes) size = numbers[*next++];
  };
  fill(plan->words);
  for (Plan::Geometry& geometry : plan->created) fill(geometry.sizes), fill(geometry.strides);
  for (Plan::Output& output : plan->outputs) fill(output.type.shape);
  return plan;
}

}  // namespace

void set_lengths(std::unordered_map<int64_t, int64_t> bounds) {
  std::lock_guard lock(tape.mutex);
  lengths = std::move(bounds);
}

void note_forward_bounds(const BufferType& type) {
  const uint64_t now = counters.iteration;
  const auto bound_of = [&](size_t axis) { return type.bounds.empty() ? 0 : type.bounds[axis]; };
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    InForward& own = entry_for(type.shape[axis]);
    (bound_of(axis) ? own.padded_in : own.exact_in) = now;
    if (bound_of(axis) || own.padded_in != now) own.bound = bound_of(axis);
    if (axis == 0 || !(bound_of(axis - 1) || bound_of(axis))) continue;
    // A view may merge two axes, as [batch, tokens]. An axis that has that size itself comes first.
    InForward& merged = entry_for(type.shape[axis - 1] * type.shape[axis]);
    if (merged.padded_in == now || merged.exact_in == now) continue;
    merged.bound = std::max(type.shape[axis - 1], bound_of(axis - 1)) * std::max(type.shape[axis], bound_of(axis));
  }
}

std::pair<int64_t, bool> bound_in_forward(int64_t size) {
  std::lock_guard lock(tape.mutex);
  const InForward& entry = entry_for(size);
  return {entry.bound, entry.padded_in != UINT64_MAX && entry.exact_in == entry.padded_in};
}

void BucketPlans::add(std::shared_ptr<const Plan> plan) {
  if (entries_.size() == kMostPlansOfOneKind) entries_.erase(entries_.begin());
  entries_.push_back({std::move(plan)});
}

std::shared_ptr<const Plan> BucketPlans::find(const Key& integers) {
  for (const Entry& entry : entries_) {
    if (entry.last && entry.last_integers == integers) return entry.last;
  }
  static auto& numbers = immortal<std::vector<int64_t>>();
  for (Entry& entry : entries_) {
    numbers.assign(integers.begin(), integers.end());
    if (!run(*entry.general->formula, numbers)) continue;
    entry.last_integers = integers;
    return entry.last = with_sizes(*entry.general, numbers);
  }
  return nullptr;
}

}  // namespace torchtpu
