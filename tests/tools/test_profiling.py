import json
import sys

import jax.profiler
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function
from torch.tpu.profiler import TpuProfilerConfig, named_scope

from tests.helpers import compiles_of, run_python, warm_up
from torchtpu.native.protocol import Launch
from torchtpu.profiling import runs, xprof
from torchtpu.profiling.tracer import Piece

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
ON_DEVICE = torch.autograd.DeviceType.PrivateUse1
ODD_NAME = 'naïve "scope" \\ 名'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)

    def forward(self, x):
        y = self.linear(x)
        with named_scope("mixing"):
            return y @ y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def profile_of(function, **options):
    with torch.profiler.profile(activities=BOTH, **options) as profile:
        function()
    return profile


def planes_in(folder):
    (path,) = folder.glob("plugins/profile/*/*.xplane.pb")
    return [*jax.profiler.ProfileData.from_file(str(path)).planes]


def line_of(folder, title):
    (plane,) = (plane for plane in planes_in(folder) if plane.name == xprof.PLANE)
    return [event for line in plane.lines if line.name.startswith(title) for event in line.events]


def scope_paths(folder):
    """Each event's name, after the names of those that hold it."""
    around = []
    for event in line_of(folder, "Scopes"):
        around = [outer for outer in around if outer.end_ns > event.start_ns] + [event]
        assert around[max(0, len(around) - 2)].end_ns >= event.end_ns
        yield " > ".join(outer.name for outer in around)


def test_torch_profiler_shows_launches_and_compiles():
    x = torch.ones(1543).to("tpu")
    with torch.profiler.profile() as profile:
        for _ in range(3):
            x.cos()
            line = sys._getframe().f_lineno - 1
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::cos"] == counts["torchtpu::launch"] == counts["cos"] == 3
    assert counts["torchtpu::compile"] == 1
    assert counts[f"torchtpu::compile cos for test_profiling.py:{line}"] == 1


def test_device_time_and_memory_go_to_the_op_that_caused_them():
    small, large = torch.ones(8, 8).to("tpu"), torch.ones(768, 768).to("tpu")

    def work():
        with record_function("small"):
            small @ small
        with record_function("large"):
            large @ large

    warm_up(work)
    large @ large  # It must not be taken for the profile's first launch.
    rows = {row.key: row for row in profile_of(work, profile_memory=True).key_averages()}
    assert rows["large"].device_time_total > 10 * rows["small"].device_time_total > 0
    assert rows["aten::mm"].self_device_time_total == pytest.approx(rows["mm"].device_time_total)
    assert rows["aten::mm"].self_device_memory_usage == small.nbytes + large.nbytes


def test_the_chrome_trace_has_fused_programs_scopes_and_memory(fused, tmp_path):
    x = torch.ones(64, 64).to("tpu")

    def work():
        with record_function("naïve"):
            return (x @ x).sin().sum().item()

    warm_up(work)
    profile_of(work, profile_memory=True).export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (program,) = (event for event in events if event.get("cat") == "kernel")
    (launch,) = (event for event in events if event["name"] == "torchtpu::launch")
    assert (program["name"], program["args"]["scope"]) == ("fused_3_ops", "naïve")
    assert program["args"]["External id"] == launch["args"]["External id"]
    assert -1e3 < program["ts"] - launch["ts"] < 1e6
    sizes = [
        e["args"]["Bytes"] for e in events if e["name"] == "[memory]" and e["args"]["Device Type"]
    ]
    assert {x.nbytes, -x.nbytes} <= {*sizes}


def test_a_trace_for_xprof_has_the_devices_work(mode, tmp_path):
    x = torch.ones(256, 256, device="tpu")
    with torch.tpu.profiler.trace(tmp_path), record_function(ODD_NAME):
        product = x @ x
    events = [
        event for plane in planes_in(tmp_path) for line in plane.lines for event in line.events
    ]
    assert any(("hlo_module", "jit_mm") in event.stats for event in events)
    assert [*scope_paths(tmp_path)] == [ODD_NAME, f"{ODD_NAME} > mm"]
    assert product[0, 0] == 256


@pytest.mark.parametrize("how", ["strict", "fused", "captured", "compiled", "dynamic"])
def test_modules_and_scopes_name_the_work_and_cost_no_compile(how, tmp_path):
    model, x = Model().to("tpu"), torch.randn(128, 128).to("tpu")
    is_graph = how in ("compiled", "dynamic")
    forward = torch.compile(model, fullgraph=True, dynamic=how == "dynamic") if is_graph else model

    def step(x):
        model.zero_grad()
        with record_function("training"):
            (y := forward(x)).backward(x)
        return y.detach()

    def traced():
        with torch.tpu.profiler.trace(tmp_path):
            step(x)

    step = torch.tpu.capture(step) if how == "captured" else step
    with torch.tpu.set_eager_mode("strict" if how == "strict" else "fused"):
        warm_up(lambda: step(x), 5)
        assert compiles_of(traced) == 0
    paths = [*scope_paths(tmp_path)]
    for layer in ("layers.0", "layers.1"):
        own = [path for path in paths if layer in path]
        forwards = [path for path in own if path.startswith("training > Model")]
        backwards = [path for path in own if path.startswith("backward > training > Model")]
        for chosen in (forwards, backwards):
            assert any(path.endswith(f"{layer}.linear") for path in chosen), paths
            assert any("mixing" in path and "linear" not in path for path in chosen), paths


def test_named_scope_is_a_decorator_that_compiles_and_exports(tmp_path):
    x, square = torch.ones(96, 96).to("tpu"), named_scope(ODD_NAME)(lambda x: x @ x)
    with torch.tpu.profiler.trace(tmp_path):
        assert torch.compile(square, fullgraph=True)(x)[0, 0] == 96
    assert ODD_NAME in scope_paths(tmp_path)
    assert [
        e.name for e in line_of(tmp_path, "Compiler") if "region for test_profiling.py:" in e.name
    ]
    with torch.fx.traceback.preserve_node_meta():
        graph = torch.export.export(Block(), (torch.ones(128, 128),)).graph
    assert sum("mixing" in node.meta.get("custom", {}).values() for node in graph.nodes) == 1


def test_the_config_has_torch_profiler_write_for_xprof_too(tmp_path):
    x, folder = torch.ones(32, 32).to("tpu"), tmp_path / "a, b = #1"
    config = TpuProfilerConfig(run_dir=folder, worker_rank="3")
    profile = profile_of(lambda: x @ x, experimental_config=config)
    assert [event.name for event in profile.events() if event.device_type == ON_DEVICE] == ["mm"]
    assert [event.name for event in line_of(folder, "Programs")] == ["mm"]
    assert [*folder.glob("plugins/profile/*/*_3.xplane.pb")]
    with pytest.raises(ValueError, match="levels 0 to 3"):
        TpuProfilerConfig(host_tracer_level=4)


def test_profiles_may_overlap(tmp_path):
    x = torch.ones(32, 32).to("tpu")

    def work():
        x.cos()
        with torch.tpu.profiler.trace(tmp_path):
            x @ x
        x.sin()

    programs = [e.name for e in profile_of(work).events() if e.device_type == ON_DEVICE]
    assert programs == ["cos", "mm", "sin"]
    assert [event.name for event in line_of(tmp_path, "Programs")] == ["mm"]
    with jax.profiler.trace(tmp_path / "own"), pytest.warns(match="no times for tpu"):
        profile_of(x.cos)


def test_a_profile_may_begin_before_the_device_does():
    code = """
    import torch, torchtpu
    with torch.profiler.profile() as profile:
        torch.ones(999, device="tpu").cos()
    print({row.key: row.device_time_total > 0 for row in profile.key_averages()}["aten::cos"])
    """
    assert run_python(code) == "True"


def test_a_chips_own_lines_are_read():
    """A made-up trace, with the names of the plane and the lines that XProf reads for a TPU."""
    names = ["jit_mm(12)", "%fusion.1 = f32[8] fusion(%p)"]
    text = f"""planes {{ name: "/device:TPU:0"
        lines {{ name: "XLA Modules"
            events {{ metadata_id: 1 offset_ps: 1000 duration_ps: 9000 }} }}
        lines {{ id: 1 name: "XLA Ops"
            events {{ metadata_id: 2 offset_ps: 2000 duration_ps: 3000 }} }}
        event_metadata {{ key: 1 value {{ id: 1 name: "{names[0]}" }} }}
        event_metadata {{ key: 2 value {{ id: 2 name: "{names[1]}" }} }} }}"""
    launch = Launch(type("Executable", (), {"name": "mm"}), (), 0, 0)
    trace = jax.profiler.ProfileData.text_proto_to_serialized_xspace(text)
    found = runs.read(Piece(trace, [launch], (), print)).runs
    assert found == [runs.Run(1, 10, "mm", [(2, 5, "fusion.1")], launch)]


def test_a_compile_names_the_line_of_a_notebooks_cell():
    cell = compile("\nx.tanh().cpu()", "/no/such/folder/123.py", "exec")
    profile = profile_of(lambda: exec(cell, {"x": torch.ones(1549).to("tpu")}))
    assert "torchtpu::compile tanh for 123.py:2" in [event.name for event in profile.events()]
