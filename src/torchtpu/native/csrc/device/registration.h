// Nothing is registered while the library loads, so a refused import leaves PyTorch untouched.
#pragma once

#include <torch/library.h>

namespace torchtpu {

void register_guard();
void register_accelerator();
void register_tensor_kernels();
void register_autocast();
void register_downloads();
void register_profiler();
void register_refusals();
// Call it once the device has its name.
void register_graph();

// Registrations last as long as their library, and these are never destroyed.
inline torch::Library& library(const std::string& name, c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace torchtpu
