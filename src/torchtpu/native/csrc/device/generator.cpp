#include "device/generator.h"

#include <ATen/EmptyTensor.h>

#include "cache.h"
#include "capture/capture.h"
#include "device/storage.h"

namespace torchtpu {
namespace {

// DTensor moves offsets in steps of 4, as CUDA's generator does.
constexpr uint64_t kOffsetPerDraw = 4;

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : c10::GeneratorImpl(this_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    refuse_seeding();
    state_ = {seed, 0};
  }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { move_to({state_.seed, offset}); }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "A tpu RNG state has ", sizeof(State), " bytes, but this one has ",
                state.numel(), ". Pass what torch.tpu.get_rng_state() returned.");
    State next;
    std::memcpy(&next, state.data(), sizeof(State));
    // Checkpointing goes back to a state that the step has been in.
    if (Capture* capture = Capture::current()) {
      const GeneratorUse& use = capture->note_use(*this);
      if (next.seed != use.seed || next.offset - use.first_offset > use.furthest) refuse_seeding();
    }
    move_to(next);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* clone = new Generator();
    clone->state_ = state_;
    return clone;
  }

  struct State {
    uint64_t seed, offset;
  } state_{c10::default_rng_seed_val, 0};

  void move_to(State next) {
    if (Capture* capture = Capture::current()) capture->note_use(*this);
    state_ = next;
  }

  static void refuse_seeding() { refuse_in_capture("Seeding a generator", "Seed it outside the captured step."); }
};

}  // namespace

at::Generator new_generator() { return at::make_generator<Generator>(); }

const at::Generator& default_generator() {
  static const auto& generator = []() -> at::Generator& {
    auto& unseeded = immortal<at::Generator>(new_generator());
    unseeded.seed();
    return unseeded;
  }();
  return generator;
}

const at::Generator& chosen_or_default(const std::optional<at::Generator>& chosen) {
  return chosen && chosen->defined() ? *chosen : default_generator();
}

std::pair<uint64_t, uint64_t> reserve_draws(at::Generator generator, int64_t draws) {
  TORCH_CHECK(generator.device().type() == kDeviceType, "Expected a 'tpu' device type for generator but found '",
              generator.device().type(), "'. Use torch.Generator('tpu'), or draw there and move the result.");
  std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + draws * kOffsetPerDraw);
  return {generator.current_seed(), offset};
}

}  // namespace torchtpu
