// The functions that Python calls. native/core.pyi declares and describes them.
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/engine.h>

#include "capture/frames.h"
#include "capture/replay.h"
#include "capture/snapshot.h"
#include "device/copy.h"
#include "device/generator.h"
#include "device/registration.h"
#include "launch/backend.h"
#include "launch/chain.h"
#include "launch/downloads.h"
#include "launch/failures.h"
#include "launch/launcher.h"
#include "profile/origins.h"
#include "record/doubt.h"
#include "record/formula.h"
#include "record/lookup.h"

namespace torchtpu {
namespace {

// Autograd starts its device threads once, at the first backward pass.
struct EngineProbe : torch::autograd::Engine {
  static bool has_started_without_device_threads() {
    const Engine& engine = get_default_engine();
    return engine.*&EngineProbe::thread_pool_shared_ && (engine.*&EngineProbe::device_ready_queues_).empty();
  }
};

void run_unclaimed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  ensure_started();
  PythonScope scope;
  call_in_python(hold(hooks().run_unclaimed), op, *stack);
}

void register_backend(py::handle early_hooks) {
  set_early_hooks(early_hooks);
  register_guard();
  register_accelerator();
  register_tensor_kernels();
  register_autocast();
  register_refusals();
  register_downloads();
  register_profiler();
  library("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_unclaimed>());
}

void claim(const std::string& library_name, const std::vector<std::string>& names) {
  torch::Library& claims = library(library_name);
  for (const std::string& name : names) {
    claims.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Recorder>()));
  }
}

void set_mode(py::handle mode, bool check_finite) {
  flush();
  settings.mode = enum_from_python<Mode>(mode);
  settings.check_finite = check_finite;
}

void set_precision(py::handle precision) {
  settings.precision = precision.is_none() ? std::nullopt : std::optional(enum_from_python<Precision>(precision));
}

void set_in_optimizer_step(bool is_inside) {
  const bool is_isolated = settings.is_in_job && !settings.is_spmd;
  // What an optimizer keeps on the host cannot be guarded, so it must not step on a bad batch.
  if (is_inside && !settings.is_spmd && !Capture::current() && find_doubt()) settle("an optimizer step begins after a check");
  else if (is_isolated) flush();
  in_optimizer_step = is_inside;
  if (is_isolated) tape.in_isolated_step = is_inside;
}

void end_optimizer_step() {
  tape.in_isolated_step = tape.has_gradients = in_optimizer_step = false;
  ++counters.iteration;
  if (!settings.is_spmd) flush_and_report("an optimizer step has ended");
}

// An optimizer calls no hook when its step raises, but it does close its range for the profiler.
void watch_optimizer_steps() {
  const auto leave = [](const at::RecordFunction& range, at::ObserverContext*) {
    if (in_optimizer_step && std::string_view(range.name()).starts_with("Optimizer.step#")) tape.in_isolated_step = in_optimizer_step = false;
  };
  at::addGlobalCallback(at::RecordFunctionCallback(nullptr, leave).scopes({at::RecordScope::USER_SCOPE}));
}

void set_spmd(bool is_inside) {
  ensure_started();
  {
    const auto leave = c10::make_scope_exit([] { settings.is_spmd = false; });
    flush_and_report("a function marked spmd_safe begins or ends");
  }
  settings.is_spmd = is_inside;
  std::lock_guard lock(tape.mutex);
  if (is_inside) begin_doubt(storages_made);  // So that all ranks guard the same writes.
}

void undo_on_failure(py::object action) {
  const auto undo = [held = hold(std::move(action))](int64_t position) { call_undo(held, position); };
  std::lock_guard lock(tape.mutex);
  add_undo(undo);
}

void finish_copies_to(const at::Tensor& tensor) {
  if (has_unfilled_targets() && tensor.is_cpu()) wait_for_downloads_to(storage_of(tensor));
}

void raise_if_unreadable(const c10::Storage& storage) {
  std::unique_lock lock(tape.mutex);
  const ValuePtr value = cell_of(storage).value;
  lock.unlock();
  if (value && value->is_lost()) buffer_of(*value);
}

double elapsed_time(py::handle start, py::handle end) {
  const auto event = [](py::handle object) -> c10::Event& { return reinterpret_cast<THPEvent*>(object.ptr())->event; };
  return event(start).elapsedTime(event(end));
}

bool exchange_in_graph(bool is_inside) {
  const bool was_inside = std::exchange(in_graph, is_inside);
  {
    std::lock_guard lock(tape.mutex);
    tape.cut(was_inside ? nullptr : "a graph follows");
  }
  return was_inside;
}

std::tuple<size_t, size_t, bool, size_t> captured_so_far() {
  const Capture* capture = Capture::current();
  TORCH_INTERNAL_ASSERT(capture);
  return {capture->nodes.size(), capture->operations.numbers.size(), capture->has_backward, capture->check_count};
}

std::unique_ptr<Replay> end_capture(const std::vector<at::Tensor>& given, const std::vector<at::Tensor>& results,
                                    const std::vector<Replay::Leaf>& leaves) {
  return std::make_unique<Replay>(given, results, leaves);
}

std::vector<at::Tensor> append_replay(Replay& replay, const std::vector<at::Tensor>& given,
                                      const std::vector<std::pair<size_t, double>>& numbers, bool is_first,
                                      py::object undo) {
  const PyRef held = undo.is_none() ? nullptr : hold(std::move(undo));
  return replay.append(given, numbers, is_first, held);
}

bool exchange_fuses(bool does) {
  std::lock_guard lock(tape.mutex);
  const bool did = tape.fusing_threads.erase(current_thread());
  if (did && !does) ++counters.iteration;  // As after a replay.
  if (does) tape.fusing_threads.insert(current_thread());
  else if (settings.mode != Mode::Fused) tape.cut("a captured step has ended");
  return did;
}

}  // namespace
}  // namespace torchtpu

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace torchtpu;
  const auto define = [&](const char* name, auto& function) { module.def(name, torch::wrap_pybind_function(function)); };
  define("is_too_late", EngineProbe::has_started_without_device_threads);
  define("register_backend", register_backend);
  define("set_hooks", set_hooks);
  define("claim", claim);
  define("ensure_started", ensure_started);
  define("is_started", is_started);
  define("is_in_bad_fork", is_in_bad_fork);

  module.def("device_count", [] { return static_cast<int>(device_count()); });
  define("raise_device_count", raise_device_count);
  module.def("device_index", [] { return static_cast<int>(this_device().index()); });
  define("check_device", check_device);
  define("select_device", select_device);
  module.def("default_generator", default_generator);
  define("elapsed_time", elapsed_time);

  define("set_mode", set_mode);
  define("set_precision", set_precision);
  module.def("set_computes_known", [](bool does) { settings.computes_known = does; });
  module.def("exchange_drops_padding", [](bool does) { return std::exchange(drops_padding, does); });
  module.def("set_compiler_options", [](int64_t digest) { settings.compiler_options = digest; });
  define("set_memory_size", set_memory_size);
  module.def("set_most_bytes_ahead", [](size_t nbytes) { settings.most_bytes_ahead = nbytes; });
  module.def("set_has_tpu_limits", [](bool has) { has_tpu_limits = has; });

  define("flush", torchtpu::flush);
  define("launch_due", launch_due);
  define("synchronize", synchronize);
  define("drain", drain);
  define("finish_copies_to", finish_copies_to);
  define("exchange_in_graph", exchange_in_graph);
  define("forget_executables", forget_executables);
  module.def("counters", [] {
    return std::tuple(counters.ops.load(), counters.launches.load(), counters.syncs.load(), counters.host_ops.load());
  });
  module.def("reset_counters", [] { counters.ops = counters.launches = counters.syncs = counters.host_ops = 0; });

  define("set_in_optimizer_step", set_in_optimizer_step);
  define("end_optimizer_step", end_optimizer_step);
  define("watch_optimizer_steps", watch_optimizer_steps);

  module.def("undo_on_failure", undo_on_failure);
  module.def("give_up", give_up);
  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  define("await_checks_but", await_checks_but);
  module.def("exchange_repeats_checks", [](bool does) { return std::exchange(repeats_checks, does); });
  define("raise_if_unreadable", raise_if_unreadable);

  module.def("take_unreported", take_unreported_errors);
  module.def("fail_at_exit", fail_at_exit);
  module.def("stop_other_threads", stop_other_threads, py::call_guard<py::gil_scoped_release>());

  define("register_graph", register_graph);
  module.def("begin_capture", torch::wrap_pybind_function([](bool seeks_padding, py::object escape) {
    Capture::begin(seeks_padding, escape.is_none() ? nullptr : hold(escape));
  }), py::arg(), py::arg() = py::none());
  module.def("add_mirror", [](const at::Tensor& original, const at::Tensor& copy) { Capture::current()->add_mirror(original, copy); });
  module.def("is_any_capturing", Capture::is_under_way);
  define("exchange_fuses", exchange_fuses);
  module.def("slots_of", slots_of);
  module.def("function_of", function_of);
  module.def("is_capturing", [] { return Capture::current() != nullptr; });
  define("captured_so_far", captured_so_far);
  define("ambient_settings", ambient_settings);
  define("refuse_in_capture", refuse_in_capture);
  define("end_capture", end_capture);
  module.def("snapshot", [](py::list items, py::list absent, py::list attributes, py::list sized, py::list typed) {
    return Snapshot(items, absent, attributes, sized, typed);
  });
  define("find_repeats", find_repeats);
  module.def("chain", [](py::list links, py::list constants, std::vector<size_t> results) {
    return Chain(std::move(links), std::move(constants), std::move(results));
  });
  py::class_<Chain>(module, "_Chain").def("execute", &Chain::execute);
  py::class_<Chain::Results>(module, "_Results").def("consume_with_handlers", [](const Chain::Results& results, py::handle) {
    return results.buffers;
  });
  py::class_<Snapshot>(module, "_Snapshot").def("is_unchanged", &Snapshot::is_unchanged);
  py::class_<Replay>(module, "_Replay")
      .def("watch", &Replay::watch)
      .def("let_go", &Replay::let_go)
      .def("fits", &Replay::fits)
      .def("append", torch::wrap_pybind_function(append_replay))
      .def("writes", &Replay::writes)
      .def("written_mirrors", &Replay::written_mirrors)
      .def("fingerprint", &Replay::fingerprint)
      .def("segment", &Replay::segment)
      .def("has_refused", &Replay::has_refused);

  define("watch_origins", watch_origins);
  define("exchange_keeps_launches", exchange_keeps_launches);

  define("export_buffer", export_buffer);
  define("import_buffer", import_buffer);

  module.def("make_backend", make_backend);
  module.def("note_job", [] { settings.is_in_job = true; });
  define("set_spmd", set_spmd);
  module.def("is_spmd", [] { return settings.is_spmd.load(); });
  define("launch_collective", copy_by_collective);

  module.def("set_padding", [](py::handle most) { settings.padding = enum_from_python<Padding>(most); });
  define("set_lengths", set_lengths);
  define("bound_in_forward", bound_in_forward);
  module.def("iteration", [] { return counters.iteration.load(); });
  define("forget_plans", forget_plans);
  module.def("buffer_type", [](const at::Tensor& tensor) { return buffer_type(tensor).to_python(); });
  define("is_upload", is_upload);
  define("pad_on_host", pad_on_host);
}
