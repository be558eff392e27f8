"""Recording goes on while programs compile, and each is compiled once."""

import itertools
import os
import pty
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

from tests.helpers import assert_same, error_of_python, finish, run_python, start_python
from torchtpu.runtime import compiler

UNSEEN_LENGTHS = itertools.count(12001)
SLOW_COMPILER = """
    import time, torch, torchtpu
    from torchtpu.runtime import compiler
    original = compiler.compile_function
    compiler.compile_function = lambda *arguments: (slow_down(), original(*arguments))[1]
    torch.tpu.set_dynamic_shapes(False)
"""


@pytest.fixture
def unseen():
    with torch.tpu.set_dynamic_shapes(False):
        yield torch.rand(next(UNSEEN_LENGTHS))


@pytest.fixture
def release(monkeypatch):
    """No compile finishes before this is set."""
    event, original = threading.Event(), compiler.compile_function
    monkeypatch.setattr(compiler, "compile_function", lambda *a: event.wait(60) and original(*a))
    yield event
    event.set()


def test_ops_are_recorded_past_a_miss_and_launched_in_order(unseen, release):
    def work(x):
        before = x * 2
        x.add_(1).mul_(before)
        return before, x.add_(1) - before

    results = work(unseen.to("tpu"))
    with pytest.raises(RuntimeError, match=r"size|shape"):
        results[0] + results[0][1:]
    with pytest.raises(torch.OutOfMemoryError):
        results[0].repeat(2**33)
    assert (torch.tpu.stats().launches, torch.tpu.stats().compiles) == (0, 4)
    assert not torch.tpu.current_stream().query()
    release.set()
    assert_same(results, work(unseen))


def test_waiting_in_the_queue_does_not_change_the_programs(unseen, release):
    def work():
        x = unseen.to("tpu")
        return torch.empty_like(x).fill_(2).copy_(x.neg().add_(x).mul_(x)) + x.mul_(3)

    threading.Timer(0.5, release.set).start()
    first = work().cpu()
    torch.tpu.reset_stats()
    assert torch.equal(work().cpu(), first)
    assert torch.tpu.stats().compiles == 0


def test_an_op_with_no_room_raises_at_once_although_it_must_compile(unseen):
    x = unseen.repeat(100).to("tpu")
    torch.tpu.empty_cache()
    total = torch.tpu.mem_get_info()[1]
    torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_reserved() + x.nbytes / 2) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            x.neg()
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)


def test_workers_compile_at_the_same_time(tmp_path):
    code = """
    import threading
    slow_down = threading.Barrier(5, timeout=60).wait
    print([x.item() for x in [torch.ones(n).to("tpu").sum() for n in range(2, 7)]])
    """
    variables = {"TORCH_TPU_COMPILE_WORKERS": 5, "TORCH_TPU_CACHE_DIR": tmp_path}
    assert run_python(SLOW_COMPILER + code, **variables) == "[2.0, 3.0, 4.0, 5.0, 6.0]"


@pytest.mark.parametrize("name", ["TORCH_TPU_COMPILE_WORKERS", "TORCH_TPU_PROGRAM_MEMORY_MB"])
def test_a_bad_count_is_named(name):
    code = "import torch, torchtpu; torch.ones(1).to('tpu')"
    assert f"{name} is '0'" in error_of_python(code, **{name: "0"})


def test_processes_that_need_one_program_compile_it_once(tmp_path):
    code = f"""
    import os, pathlib
    def slow_down():
        while len(list(pathlib.Path({str(tmp_path)!r}).glob("asked-*"))) < 2:
            time.sleep(0.01)
        time.sleep(1)
    total = torch.ones(7).to("tpu").sum()
    pathlib.Path({str(tmp_path)!r}, f"asked-{{os.getpid()}}").touch()
    print(total.item(), torch.tpu.stats().compiles, torch.tpu.stats().disk_hits)
    """
    processes = [start_python(SLOW_COMPILER + code, TORCH_TPU_CACHE_DIR=tmp_path) for _ in range(2)]
    assert sorted(finish(process)[0] for process in processes) == ["7.0 0 1", "7.0 1 0"]
    assert not list(tmp_path.rglob("*.lock"))


@pytest.mark.parametrize("length", [7, 240_001])
def test_an_op_keeps_its_program_and_its_bits_however_often_it_runs(length):
    x = torch.rand(length).to("tpu")
    first = x.lerp(x * x, 0.3).cpu()
    torch.tpu.reset_stats()
    for _ in range(300):
        last = x.lerp(x * x, 0.3)
    assert torch.equal(last.cpu(), first)
    assert (torch.tpu.stats().compiles, torch.tpu.stats().recompiles) == (0, 0)


def test_a_later_process_traces_only_what_it_must_compile(tmp_path):
    code = """
        import os, torch, torchtpu
        from torchtpu.graph import tracing
        traced, original = [], tracing.trace
        tracing.trace = lambda *args, **kwargs: traced.append(0) or original(*args, **kwargs)
        x = torch.arange(5000.0).to("tpu")
        for _ in range(3):
            y = (x / 2).sum()
            torch.set_default_dtype(torch.float64)
            result = y.item(), y.dtype
            torch.set_default_dtype(torch.float32)
            torch.tpu.wait_for_compiles()
        print(*result, len(traced), torch.tpu.stats().compiles)
    """
    runs = [
        run_python(code, TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_MODE=mode)
        for mode in ("strict", "strict", "fused")
    ]
    assert runs == [f"6248750.0 torch.float32 {counts}" for counts in ("2 2", "0 0", "2 1")]


def test_a_loop_that_outgrows_memory_keeps_most_programs_and_warns_once(tmp_path):
    code = """
        import torch, torchtpu
        torch.tpu.set_dynamic_shapes(False)
        inputs = [torch.ones(n).to("tpu") for n in range(2, 152)]
        for _ in range(8):
            torch.tpu.reset_stats()
            assert all(x.neg().cpu().sum() == -len(x) for x in inputs)
        print(torch.tpu.stats().disk_hits)
    """
    process = start_python(code, TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_PROGRAM_MEMORY_MB=24)
    output, errors = finish(process)
    assert 0 < int(output) < 100
    assert errors.count("raise TORCH_TPU_PROGRAM_MEMORY_MB") == 1


@pytest.mark.parametrize(
    ("is_terminal", "setting", "is_shown"),
    [(True, "", True), (True, "0", False), (False, "", False)],
)
def test_a_long_wait_shows_one_line_on_a_terminal(is_terminal, setting, is_shown, tmp_path):
    code = (
        SLOW_COMPILER
        + """
    slow_down = lambda: time.sleep(4)
    torch.ones(3).to("tpu").sum().item()
    """
    )
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    variables = {
        "TORCH_TPU_CACHE_DIR": str(tmp_path),
        "TORCH_TPU_PROGRESS": setting,
        "TERM": "vt100",
    }
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    subprocess.run(command, env=os.environ | variables, stderr=writer, check=True)
    os.write(writer, b"end")
    shown = ""
    while not shown.endswith("end"):
        shown += os.read(reader, 4096).decode()
    os.close(reader), os.close(writer)
    assert (shown.count("compiling 1 programs") > 1) == is_shown
    assert shown.endswith("\x1b[Kend") if is_shown else shown == "end"
    assert "\n" not in shown


def test_a_warm_start_does_not_import_dynamo(tmp_path):
    code = """
        import sys, torch, torchtpu
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to("tpu")
        (model(torch.randn(4, 8, device="tpu")) * 2).softmax(-1)[0, 0].backward()
        print(model[0].weight.grad.norm().item(), "torch._dynamo" in sys.modules)
    """
    cold, warm = (run_python(code, TORCH_TPU_CACHE_DIR=tmp_path).split() for _ in range(2))
    assert warm == [cold[0], "False"]
