// The end of a backward pass, which raises the errors of its step before an optimizer can run.
#pragma once

namespace torchtpu {

// Call it at each op. It acts once in a pass.
void watch_backward();
// Within a pass that is about to raise: Strict would have stopped before making these gradients.
void discard_gradients_made_after(uint64_t storages);

}  // namespace torchtpu
