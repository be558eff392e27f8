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

// The storage's own hook is called for data_ptr() and for writes, but not for a kernel's reads.
// PyTorch 2.11 has none. Returns whether the hook is now as asked.
template <class Storage>
bool set_hook(Storage& storage, bool is_awaited) {
  if constexpr (requires { storage.has_materializer(); }) {
    if (!is_awaited) return storage.clear_materializer(), true;
    if (storage.has_materializer()) return has_download_to(&storage);
    return storage.set_materializer([](Storage* awaited) { wait_for_downloads_to(awaited); }), true;
  }
  return false;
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
std::atomic<bool> has_any_download = false;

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

// A value that has failed leaves the target as it was, and its error waits to be raised.
bool finish(const Download& download, bool waits) {
  if (!download.transfer) return download.value->failure != nullptr;
  if (!waits && !handle(download.transfer).attr("is_ready")().cast<bool>()) return false;
  read_checks(download.checks);
  try {
    if (download.value->buffer) download.fill(download.transfer, const_cast<void*>(download.storage.data()));
  } catch (...) {
    add_failure(current_error(), current_thread());
  }
  return true;
}

// Views inherit the mark, and a copy from the device takes its turn.
bool needs_contents(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kBlind{"aten::alias", "aten::is_pinned", "aten::narrow", "aten::select", "aten::slice"};
  if (op.schema().name() == "aten::copy_") return !has_cell(arguments[1].toTensor());
  return !kBlind.contains(op.schema().name());
}

void await_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  for (const c10::IValue& argument : needs_contents(op, arguments) ? arguments : arguments.slice(0, 0)) {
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
    has_any_download = !downloads.empty();
    c10::StorageImpl* storage = download->storage.unsafeGetStorageImpl();
    if (has_download_to(storage)) continue;
    set_hook(*storage, false);
    // With an error to tell, the marks stay for the next op to raise it.
    for (const at::Tensor& tensor : download->marked) Marks::set(tensor, has_unreported());
  }
}

bool has_downloads() { return has_any_download; }

}  // namespace torchtpu
