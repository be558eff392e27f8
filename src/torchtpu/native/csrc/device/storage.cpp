#include "device/storage.h"

#include <c10/util/Exception.h>
#include <c10/util/accumulate.h>

#include <thread>

#include "cache.h"
#include "capture/capture.h"
#include "launch/launcher.h"

namespace torchtpu {
namespace {

// No process maps this range, so dereferencing a data_ptr() faults.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 54, kEndAddress = uintptr_t{1} << 55;
constexpr size_t kAlignment = 512;

using c10::CachingAllocator::Stat;

// Held for a few instructions at each allocation, where a mutex costs more than they do.
class SpinLock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

struct Memory {
  Memory() { end.address = kEndAddress; }

  SpinLock mutex;
  // The next cell goes at `next_address`, below `next_cell`.
  Cell end, *next_cell = &end;
  uintptr_t next_address = kFirstAddress;
  Stat storages, storage_bytes, buffer_bytes;
  size_t total = 0, limit = 0;
  int64_t refusals = 0;
};
auto& memory = immortal<Memory>();

size_t address_span(size_t nbytes) { return (nbytes / kAlignment + 1) * kAlignment; }

// Addresses only rise until the range is used up; then the gaps between live cells are reused.
void give_address(Cell& cell) {
  while (memory.next_address + address_span(cell.nbytes) > memory.next_cell->address) {
    const Cell* passed = std::exchange(memory.next_cell, memory.next_cell->above);
    memory.next_address = passed == &memory.end ? kFirstAddress : passed->address + address_span(passed->nbytes);
  }
  cell.address = std::exchange(memory.next_address, memory.next_address + address_span(cell.nbytes));
  cell.above = memory.next_cell;
  cell.below = std::exchange(cell.above->below, &cell);
  cell.below->above = &cell;
}

void take_back_address(Cell& cell) {
  if (memory.next_cell == &cell) memory.next_cell = cell.above;
  cell.below->above = cell.above;
  cell.above->below = cell.below;
}

void refuse_unless_room(size_t nbytes, size_t used) {
  if (used + nbytes <= memory.limit) return;
  ++memory.refusals;
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "tpu is out of memory. Tried to allocate ",
                   format_size(nbytes), " with ", format_size(memory.buffer_bytes.current), " of ",
                   format_size(memory.limit), " in use. Free some tensors or use a smaller batch.");
}

void report_to_profiler(const Cell& cell, int64_t sign) {
  if (!c10::memoryProfilingEnabled()) return;
  const size_t allocated = memory.storage_bytes.current;
  c10::reportMemoryUsageToProfiler(reinterpret_cast<void*>(cell.address), sign * static_cast<int64_t>(cell.nbytes), allocated,
                                   std::max<size_t>(allocated, memory.buffer_bytes.current), this_device());
}

void delete_cell(void* context) {
  if (is_in_bad_fork()) return;
  std::unique_ptr<Cell> cell(static_cast<Cell*>(context));
  if (cell->nbytes == 0) return;
  std::lock_guard lock(memory.mutex);
  take_back_address(*cell);
  memory.storages.decrease(1);
  memory.storage_bytes.decrease(cell->nbytes);
  report_to_profiler(*cell, -1);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    ensure_started();
    auto cell = std::make_unique<Cell>();
    cell->nbytes = nbytes;
    cell->type = BufferType::flat(c10::ScalarType::Byte, nbytes);
    if (nbytes > 0) {
      std::lock_guard lock(memory.mutex);
      refuse_unless_room(nbytes, 0);  // Fusion may never give the storage a buffer.
      give_address(*cell);
      cell->serial = storages_made.load(std::memory_order_relaxed) + 1;
      storages_made.store(cell->serial, std::memory_order_relaxed);
      memory.storages.increase(1);
      memory.storage_bytes.increase(nbytes);
      report_to_profiler(*cell, 1);
    }
    void* address = reinterpret_cast<void*>(cell->address);
    return {address, cell.release(), delete_cell, settle_device()};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "tpu memory cannot be copied by address. Use Tensor.clone().");
  }

  bool initialized() override { return is_started(); }

  void emptyCache(c10::MempoolId_t) override { release_memory(); }

  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    check_device({kDeviceType, index});
    std::lock_guard lock(memory.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = memory.storages;
    stats.allocated_bytes[0] = stats.requested_bytes[0] = memory.storage_bytes;
    stats.active_bytes[0] = memory.buffer_bytes;
    Stat& reserved = stats.reserved_bytes[0] = memory.buffer_bytes;
    reserved.current = std::max(reserved.current, memory.storage_bytes.current);
    reserved.peak = std::max(reserved.peak, memory.storage_bytes.peak);
    stats.num_ooms = memory.refusals;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override { reset(&Stat::reset_accumulated); }
  void resetPeakStats(c10::DeviceIndex) override { reset(&Stat::reset_peak); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    ensure_started();
    const size_t reserved = getDeviceStats(index).reserved_bytes[0].current;
    return {memory.total - std::min(memory.total, reserved), memory.total};
  }

  static void reset(void (Stat::*method)()) {
    std::lock_guard lock(memory.mutex);
    for (Stat* stat : {&memory.storages, &memory.storage_bytes, &memory.buffer_bytes}) (stat->*method)();
  }
};

}  // namespace

py::object BufferType::to_python() const {
  using namespace py::literals;
  return protocol("BufferType")("dtype"_a = dtype, "shape"_a = shape_to_python(shape), "bounds"_a = shape_to_python(bounds));
}

BufferType BufferType::from_python(py::handle object) {
  const auto shape = field<std::vector<int64_t>>(object, "shape");
  return {field<c10::ScalarType>(object, "dtype"), {shape.begin(), shape.end()}, field<std::vector<int64_t>>(object, "bounds")};
}

BufferType BufferType::of(const at::Tensor& dense) {
  if (has_tpu_limits && dense.scalar_type() == at::kComplexDouble) return flat(at::kDouble, 2 * dense.numel());
  c10::SmallVector<std::pair<int64_t, int64_t>, 5> dimensions;
  for (int64_t i = 0; i < dense.dim(); ++i) {
    if (dense.sizes()[i] != 1) dimensions.emplace_back(dense.strides()[i], dense.sizes()[i]);
  }
  std::sort(dimensions.rbegin(), dimensions.rend());
  BufferType type{dense.scalar_type(), {}};
  for (auto [stride, size] : dimensions) type.shape.push_back(size);
  return type;
}

BufferType BufferType::flat(c10::ScalarType dtype, int64_t length) {
  if (has_tpu_limits && dtype == at::kComplexDouble) return flat(at::kDouble, 2 * length);
  return length == 1 ? BufferType{dtype, {}} : BufferType{dtype, {length}};
}

std::vector<int64_t> BufferType::padded_shape() const {
  std::vector<int64_t> lengths(shape.begin(), shape.end());
  for (size_t i = 0; i < bounds.size(); ++i) lengths[i] = std::max(lengths[i], bounds[i]);
  return lengths;
}

size_t BufferType::bytes_on_device() const {
  if (!has_tpu_limits) return c10::multiply_integers(padded_shape()) * c10::elementSize(dtype);
  PythonScope scope;
  return hooks().bytes_on_device(dtype, padded_shape()).cast<size_t>();
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.nbytes() == cell_of(tensor).nbytes &&
         tensor.is_non_overlapping_and_dense();
}

void Value::set_buffer(PyRef array) {
  const bool had_buffer = on_device.exchange(array != nullptr);
  buffer = std::move(array);
  if (had_buffer == on_device) return;
  std::lock_guard lock(memory.mutex);
  had_buffer ? memory.buffer_bytes.decrease(nbytes) : memory.buffer_bytes.increase(nbytes);
}

void Cell::assign(ValuePtr next) {
  if (next) ++next->cells;
  if (value && --value->cells == 0 && value->readers > value->queued_readers && (value->on_device || value->was_queued)) {
    stranded_bytes += value->nbytes;
  }
  value = std::move(next);
}

bool has_cell(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get_deleter() == delete_cell;
}

Cell& cell_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  if (auto* cell = pointer.cast_context<Cell>(delete_cell)) {
    Capture* capture = Capture::current();
    return capture ? capture->shadow_of(storage, *cell) : *cell;
  }
  // Serialization wraps our address in a storage of its own.
  static auto& empty = immortal<Cell>();
  if (storage.nbytes() == 0) return empty;
  refuse_in_capture("Saving a tensor", "Save it outside the captured step.");
  std::lock_guard lock(memory.mutex);
  for (Cell* cell = memory.end.below; cell != &memory.end; cell = cell->below) {
    if (cell->address == reinterpret_cast<uintptr_t>(pointer.get())) return *cell;
  }
  TORCH_CHECK(false, "This tpu storage was made from a raw address, which names no tpu memory. ",
              "Use a view of the tensor that owns the data.");
}

c10::DeviceAllocator* device_allocator() {
  static auto& allocator = immortal<Allocator>();
  return &allocator;
}

void set_memory_size(size_t total, size_t limit) {
  std::lock_guard lock(memory.mutex);
  memory.total = total;
  memory.limit = limit;
}

void check_room_for(size_t nbytes) {
  std::lock_guard lock(memory.mutex);
  refuse_unless_room(nbytes, memory.buffer_bytes.current);
}

int64_t room_to_come() {
  std::lock_guard lock(memory.mutex);
  const int64_t limit = std::min<size_t>(memory.limit, INT64_MAX);
  return limit - std::max(memory.buffer_bytes.current, memory.storage_bytes.current);
}

}  // namespace torchtpu
