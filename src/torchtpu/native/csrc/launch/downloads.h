// Copies to pinned memory that the host has not waited for.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// Gets what the download hook should be given, and the bytes of the target's storage.
using Fill = std::function<void(const PyRef&, void*)>;

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Whether every use of the target's memory can be made to wait. If so, add_download() must follow.
// This and the next five need the launch lock.
bool can_make_users_wait(const at::Tensor& target);
// Takes over a read of the value.
void add_download(const at::Tensor& target, ValuePtr value, Fill fill);
bool has_download_to(const c10::StorageImpl* storage);
// Finishes, in order, those whose values have been launched and are ready. Waits for the first `awaited`.
void finish_downloads(size_t awaited = 0);
// In any thread. A target that was to be filled whole raises until it has been overwritten.
void raise_if_download_failed(const c10::StorageImpl* storage);
void forget_failed_download(const at::Tensor& target);

// These need no lock. The second counts the targets of failed downloads too.
bool has_downloads();
bool has_unfilled_targets();

}  // namespace torchtpu
