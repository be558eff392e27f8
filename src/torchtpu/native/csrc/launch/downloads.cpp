#include "launch/downloads.h"

#include "device/registration.h"
#include "launch/executables.h"
#include "launch/failures.h"
#include "launch/launcher.h"

namespace torchtpu {
namespace {

// Marks a CPU tensor whose contents are still to come. No release of PyTorch gives it kernels, and
// it comes before autograd, so it also sees the composite ops that numpy() and tolist() call.
constexpr auto kAwaited = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

struct Marks : c10::TensorImpl {
  static void set(const at::Tensor& tensor, bool is_awaited) {
    c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*&Marks::key_set_;
    keys = is_awaited ? keys.add(kAwaited) : keys.remove(kAwaited);
  }
};

bool is_ours(const c10::StorageImpl* storage);

// The storage's own hook is called for data_ptr() and for writes, but not for a kernel's reads.
// Returns whether the hook is now as asked.
bool set_hook(c10::StorageImpl& storage, bool is_awaited) {
  if (is_awaited && storage.has_materializer()) return is_ours(&storage);
  if (is_awaited) {
    storage.set_materializer([](c10::StorageImpl* awaited) { wait_for_downloads_to(awaited); });
  } else {
    storage.clear_materializer();
  }
  return true;
}

struct Download {
  ~Download() { --value->readers; }

  c10::Storage storage;
  std::vector<at::Tensor> marked;
  ValuePtr value;
  Fill fill;
  // Set once the value has been launched: its transfer, and the checks on which it may depend.
  PyRef transfer;
  uint64_t checks = 0;
};
auto& downloads = immortal<std::deque<std::shared_ptr<Download>>>();
std::atomic<bool> has_any_download = false, has_any_failed_download = false;

// The storages whose last copy failed. One that was to be filled whole holds nothing worth reading.
struct FailedDownload {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  FailurePtr failure;
  bool is_whole;
};
auto& failed_downloads = immortal<std::unordered_map<const c10::StorageImpl*, FailedDownload>>();

bool is_ours(const c10::StorageImpl* storage) { return has_download_to(storage) || failed_downloads.contains(storage); }

bool is_whole_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

void note_whether_any() {
  std::erase_if(failed_downloads, [](const auto& entry) { return entry.second.storage.expired(); });
  has_any_download = !downloads.empty();
  has_any_failed_download = !failed_downloads.empty();
}

std::vector<at::Tensor> with_base(const at::Tensor& tensor) {
  return tensor.is_view() ? std::vector{tensor, at::Tensor(tensor._base())} : std::vector{tensor};
}

void begin_transfers() {
  for (const auto& download : std::vector(downloads.begin(), downloads.end())) {
    if (download->transfer || !download->value->buffer) continue;
    download->checks = checks_so_far();
    download->transfer = hold(hooks().begin_download(handle(download->value->buffer)));
  }
}

bool finish(const Download& download, bool waits) {
  if (!download.transfer && !download.value->failure) return false;
  if (download.transfer && !waits && !handle(download.transfer).attr("is_ready")().cast<bool>()) return false;
  read_checks(download.checks);
  FailurePtr failure = download.value->failure;
  try {
    if (download.value->buffer) download.fill(download.transfer, const_cast<void*>(download.storage.data()));
  } catch (...) {
    failure = add_failure(current_error(), current_thread());
  }
  c10::StorageImpl* storage = download.storage.unsafeGetStorageImpl();
  const bool is_whole = is_whole_storage(download.marked[0]);
  if (is_whole) failed_downloads.erase(storage);
  if (!failure) return true;
  const bool is_unfilled = is_whole && (failure != download.value->failure || !download.value->buffer);
  failed_downloads.try_emplace(storage, FailedDownload{download.storage.getWeakStorageImpl(), failure, is_unfilled});
  return true;
}

// Views inherit the mark, and a copy from the device takes its turn.
bool needs_contents(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kBlind{"aten::alias", "aten::is_pinned", "aten::narrow", "aten::select", "aten::slice"};
  if (op.schema().name() == "aten::copy_") return !has_cell(arguments[1].toTensor());
  return !kBlind.contains(op.schema().name());
}

bool overwrites_first(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kOverwriting{"aten::copy_", "aten::fill_", "aten::zero_"};
  return kOverwriting.contains(op.schema().name()) && arguments[0].toTensor().key_set().has(kAwaited);
}

void await_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const bool waits = needs_contents(op, arguments);
  if (waits && overwrites_first(op, arguments)) overwrite_download(arguments[0].toTensor());
  for (const c10::IValue& argument : waits ? arguments : arguments.slice(0, 0)) {
    for (const c10::IValue& leaf : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!leaf.isTensor() || !leaf.toTensor().key_set().has(kAwaited)) continue;
      wait_for_downloads_to(storage_of(leaf.toTensor()));
      Marks::set(leaf.toTensor(), false);
    }
  }
  const c10::impl::ExcludeDispatchKeyGuard within_op(kAwaited);
  op.redispatchBoxed(keys.remove(kAwaited), stack);
}

}  // namespace

void register_downloads() {
  library("_", kAwaited).fallback(torch::CppFunction::makeFromBoxedFunction<await_arguments>());
}

bool can_make_users_wait(const at::Tensor& target) {
  std::set<const c10::TensorImpl*> marked;
  size_t others = 0;
  for (const at::Tensor& tensor : with_base(target)) marked.insert(tensor.unsafeGetTensorImpl());
  for (const auto& download : downloads) {
    if (!download->storage.is_alias_of(target.storage())) continue;
    for (const at::Tensor& tensor : download->marked) marked.insert(tensor.unsafeGetTensorImpl());
    ++others;
  }
  return target.storage().use_count() <= marked.size() + others && set_hook(*storage_of(target), true);
}

void add_download(const at::Tensor& target, ValuePtr value, Fill fill) {
  downloads.emplace_back(new Download{target.storage(), with_base(target), std::move(value), std::move(fill)});
  for (const at::Tensor& tensor : downloads.back()->marked) Marks::set(tensor, true);
  has_any_download = true;
}

bool has_download_to(const c10::StorageImpl* storage) {
  return std::ranges::any_of(downloads, [&](const auto& download) { return download->storage.unsafeGetStorageImpl() == storage; });
}

void finish_downloads(size_t awaited) {
  if (downloads.empty()) return;
  PlanningScope scope;
  CollectorPause pause;  // A finalizer could otherwise overtake the copy that is being made.
  begin_transfers();
  for (size_t count = 0; !downloads.empty() && finish(*downloads.front(), count < awaited); ++count) {
    const auto download = std::move(downloads.front());
    downloads.pop_front();
    note_whether_any();
    c10::StorageImpl* storage = download->storage.unsafeGetStorageImpl();
    if (is_ours(storage)) continue;
    set_hook(*storage, false);
    // With an error to tell, the marks stay for the next op to raise it.
    for (const at::Tensor& tensor : download->marked) Marks::set(tensor, has_unreported());
  }
}

void raise_if_download_failed(const c10::StorageImpl* storage) {
  const auto found = failed_downloads.find(storage);
  if (found == failed_downloads.end()) return;
  const FailedDownload failed = found->second;
  if (failed.is_whole || !std::exchange(failed.failure->has_been_raised, true)) raise_copy(failed.failure->error);
  failed_downloads.erase(found);
  set_hook(*failed.storage.lock(), false);
  note_whether_any();
}

void forget_failed_download(const at::Tensor& target) {
  if (!is_whole_storage(target) || !failed_downloads.erase(storage_of(target))) return;
  set_hook(*storage_of(target), false);
  note_whether_any();
}

bool has_downloads() { return has_any_download; }
bool has_unfilled_targets() { return has_any_download || has_any_failed_download; }

}  // namespace torchtpu
