// A storage holds a cell, and a cell points to a value. Writes repoint the cell, so ops
// recorded earlier keep reading the value they saw.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "device/devices.h"
#include "python.h"

namespace torchtpu {

// Memory is then made of tiles, and has no complex128: that is stored as pairs of doubles.
inline std::atomic<bool> has_tpu_limits = false;

// The array behind a storage: its dimensions in memory order, without those of size 1.
struct BufferType {
  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::SmallVector<int64_t, 5> shape;
  // Empty unless the array is padded. Then each dimension's padded length, or 0 where it is exact.
  std::vector<int64_t> bounds;

  bool operator==(const BufferType&) const = default;

  std::vector<int64_t> padded_shape() const;
  // With its padding and a TPU's tiles. It may call Python.
  size_t bytes_on_device() const;

  py::object to_python() const;
  static BufferType from_python(py::handle object);
  static BufferType of(const at::Tensor& dense);
  static BufferType flat(c10::ScalarType dtype, int64_t length);
};

// Whether each byte of the storage belongs to exactly one element of the tensor.
bool covers_storage(const at::Tensor& tensor);

struct Failure;
using FailurePtr = std::shared_ptr<Failure>;

// Pending until it gets a buffer or a failure. Both change only under the launch lock.
struct Value {
  explicit Value(size_t nbytes) : nbytes(nbytes) {}
  ~Value() { set_buffer(nullptr); }

  void set_buffer(PyRef array);
  bool is_lost() const { return has_failed && !on_device; }

  const size_t nbytes;
  PyRef buffer;
  // With a buffer too, a write to it was left out. It can be read once that has been reported.
  FailurePtr failure;
  // Bytes that wait on the host for the first op on the device, which shows the type of raw ones.
  at::Tensor staged;
  // The host's copy of a few integers, without padding. It stays when they are uploaded.
  at::Tensor known;
  std::atomic<bool> on_device = false, has_failed = false;
  std::atomic<int> cells = 0, readers = 0;
  // Timing decides whether an op is queued or launched, so no cut or program may depend on which.
  std::atomic<int> queued_readers = 0;
  std::atomic<bool> was_queued = false;
  // It comes from reduced gradients, so every rank must round it alike.
  bool is_replicated = false;
  // It came from the host, so it can go back there without a wait.
  bool is_upload = false;
  // That of the doubt whose collective gave it, or gave what it has overwritten.
  uint64_t collective_mark = 0;

  // The launcher's scratch space for numbering a segment.
  uint64_t segment = 0;
  int slot = 0, reads_in_segment = 0;
};
using ValuePtr = std::shared_ptr<Value>;

// Changes only under the tape's mutex. With no value it is blank, and reads as zeros.
struct Cell {
  ~Cell() { assign(nullptr); }

  void assign(ValuePtr next);

  ValuePtr value;
  BufferType type;
  uintptr_t address = 0;
  size_t nbytes = 0;
  // Counts from 1, in the order of allocation.
  uint64_t serial = 0;
  // Cells that have an address form a ring, in the order of their addresses.
  Cell *below = this, *above = this;
};

// False for the meta tensors that tracing makes, which only claim to be on the device.
bool has_cell(const at::Tensor& tensor);
// To a thread that is capturing, it gives the cell's shadow.
Cell& cell_of(const c10::Storage& storage);
inline Cell& cell_of(const at::Tensor& tensor) { return cell_of(tensor.storage()); }

c10::DeviceAllocator* device_allocator();

inline std::atomic<uint64_t> storages_made;

// Bytes of buffers that only the tape keeps alive.
inline std::atomic<size_t> stranded_bytes;

void set_memory_size(size_t total, size_t limit);
// Throws OutOfMemoryError unless the device has room for this much more.
void check_room_for(size_t nbytes);
// What will be free once every tensor has its buffer. It may be negative.
int64_t room_to_come();

}  // namespace torchtpu
