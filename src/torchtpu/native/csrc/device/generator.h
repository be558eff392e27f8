// A counter-based generator: each draw is a pure function of the seed and an offset.
#pragma once

#include <ATen/core/Generator.h>

namespace torchtpu {

at::Generator new_generator();
const at::Generator& default_generator();
const at::Generator& chosen_or_default(const std::optional<at::Generator>& chosen);

// Returns the seed and the offset of the first draw, and moves the generator past the last.
std::pair<uint64_t, uint64_t> reserve_draws(at::Generator generator, int64_t draws);

}  // namespace torchtpu
