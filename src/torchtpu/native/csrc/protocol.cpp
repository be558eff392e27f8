#include "protocol.h"

#include "cache.h"

namespace torchtpu {
namespace {

auto& current_hooks = immortal<Hooks>();
py::handle protocol_module;

}  // namespace

py::object protocol(const char* name) { return protocol_module.attr(name); }

py::tuple shape_to_python(c10::IntArrayRef shape) { return py::tuple(py::cast(shape.vec())); }

const Hooks& hooks() { return current_hooks; }

void set_early_hooks(py::handle early) {
  protocol_module = py::module_::import("torchtpu.native.protocol").release();
  current_hooks.start = early.attr("start");
  current_hooks.set_eval_frame = early.attr("set_eval_frame");
  current_hooks.new_graph = early.attr("new_graph");
  current_hooks.start_profile = early.attr("start_profile");
  current_hooks.origin_of_op = early.attr("origin_of_op");
  current_hooks.enter_scope = early.attr("enter_scope");
}

void set_hooks(py::handle later) {
  current_hooks.find_operator = later.attr("find_operator");
  current_hooks.describe_parameters = later.attr("describe_parameters");
  current_hooks.describe_view = later.attr("describe_view");
  current_hooks.may_compute_known = later.attr("may_compute_known");
  current_hooks.make_plan = later.attr("make_plan");
  current_hooks.run_unclaimed = later.attr("run_unclaimed");
  current_hooks.plan_replay = later.attr("plan_replay");
  current_hooks.pad_buffer = later.attr("pad_buffer");
  current_hooks.note_ids = later.attr("note_ids");
  current_hooks.choose_executable = later.attr("choose_executable");
  current_hooks.note_cut = later.attr("note_cut");
  current_hooks.upload = later.attr("upload");
  current_hooks.download = later.attr("download");
  current_hooks.begin_download = later.attr("begin_download");
  current_hooks.bytes_on_device = later.attr("bytes_on_device");
  current_hooks.explain = later.attr("explain");
}

}  // namespace torchtpu
