"""The log has one line for each costly decision, with the user's line and the reason."""

import gc
import itertools
import logging
import sys

import pytest
import torch

from tests.helpers import error_of_python, finish, start_python
from torchtpu.programs import reasons
from torchtpu.runtime import events, notices

UNSEEN_LENGTHS = itertools.count(15001, 100)


@pytest.fixture
def log(caplog):
    """Gives the lines since it was last called that start with one of some words."""
    caplog.set_level(logging.DEBUG, "torchtpu")

    def take(*starts):
        lines = [record.getMessage() for record in caplog.records if record.name == "torchtpu"]
        caplog.clear()
        return [line for line in lines if line.startswith(starts)]

    return take


@pytest.fixture
def length():
    with torch.tpu.set_dynamic_shapes(False):
        yield next(UNSEEN_LENGTHS)


def last_line():
    return f"{__file__}:{sys._getframe(1).f_lineno - 1}"


def test_a_compile_names_what_differs_from_the_nearest_program(log, length, mode):
    found = []
    for columns, dtype, k in [
        (length, torch.float32, 2),
        (length + 1, torch.float32, 2),
        (length + 1, torch.float16, 2),
        (length, torch.float32, 3),
    ]:
        largest = torch.ones(2, columns, dtype=dtype).to("tpu").topk(k)
        start = f"compile topk at {last_line()}: "
        largest.values.cpu()
        (line,) = log("compile")
        assert line.startswith(start)
        found.append(line.removeprefix(start))
    assert found[1:] == [
        f"dimension 1 of 'self' is {length + 1}, not {length}",
        "the dtype of 'self' is torch.float16, not torch.float32",
        "'k' is 3, not 2",
    ]


def test_a_fused_program_names_the_op_that_differs(log, length, fused):
    for size in (length, length, length + 1, length + 1):
        (torch.ones(size).to("tpu").erf() * 2).cpu()
    assert log("compile fused_2_ops")[1].endswith(
        f"in erf, dimension 0 of 'self' is {length + 1}, not {length}"
    )


def test_a_compile_says_that_it_is_for_a_bucket_or_cuts_padding(log):
    for size in (40, 70):
        x = torch.tpu.mark_dynamic(torch.ones(37, size).to("tpu"), 1)
        x.erfc().cpu()
    assert "a new bucket, as dimension 1 of 'self' is 70, not 40" in log("compile erfc")[1]
    x.kthvalue(2).values.cpu()
    assert log("compile kthvalue")[0].endswith("since it has no rule for padding")


def test_only_cuts_of_fused_ops_are_told(log, mode):
    y = torch.ones(3).to("tpu").exp().cos()
    y.cpu()
    expected = [f"cut after 2 ops at {last_line()}: the host reads a tensor"]
    assert log("cut") == (expected if mode == "fused" else [])


def test_the_cuts_of_a_training_step_have_their_reasons(log, fused):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(50))).to("tpu")
    model(torch.ones(2, 4).to("tpu")).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert {line.rpartition(": ")[2] for line in log("cut")} == {
        "the ops repeat, so they can share a program",
        "a backward pass has ended",
        "an optimizer step has ended",
    }


@pytest.mark.filterwarnings("ignore:.*runs on the host")
def test_each_fallback_is_told(log, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_HOST_FALLBACK", "warn")
    library = torch.library.Library("events_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    for _ in range(2):
        torch.ops.events_test.twice(torch.ones(3).to("tpu"))
        expected = f"fallback events_test::twice at {last_line()}: it has no lowering"
        assert log("fallback") == [expected]


def test_a_retrace_has_dynamos_reason(log):
    @torch.compile
    def scaled(x, how):
        return x * len(how)

    for how in ("a", "a", "%s {0}"):
        scaled(torch.ones(3).to("tpu"), how)
        start = f"retrace scaled at {last_line()}: how == 'a'"
    (line,) = log("retrace")
    assert line.startswith(start)


def test_only_a_refused_replay_is_told(log):
    settings = {"scale": 2}

    @torch.tpu.capture
    def step(x):
        return x * settings["scale"]

    for _ in range(5):
        step(torch.ones(3).to("tpu"))
    assert log("no replay") == []
    settings["scale"] = 3
    step(torch.ones(3).to("tpu"))
    start = f"no replay of step at {last_line()}: "
    step(torch.ones(4).to("tpu"))
    changed, new_shape = log("no replay")
    assert changed.startswith(start) and "scale" in changed
    assert new_shape.endswith("its tensors' shapes are new: [[4]]")


@pytest.mark.filterwarnings("ignore:The captured step")
def test_a_step_that_has_given_up_says_why_in_each_call(log):
    step = torch.tpu.capture(lambda x: x * x.sum().item())
    for _ in range(9):
        step(torch.ones(3).to("tpu"))
    lines = log("no replay")
    assert len(lines) == 8 and all("needs the host" in line for line in lines)


def test_a_users_text_stays_text_on_one_line(log):
    events.note(events.Kind.PADDING, "%s {0}", "a\nb\x1b[2J %d")
    assert log("padding") == [f"padding %s {{0}} at {last_line()}: a b [2J %d"]


def test_the_variable_works_in_a_server_that_takes_over_logging(tmp_path):
    (script := tmp_path / "server.py").write_text(
        "import logging.config, torch\n"
        "logging.config.dictConfig({'version': 1, 'disable_existing_loggers': True})\n"
        "logging.disable()\n"
        "torch.ones(3).to('tpu').exp().cpu()\n"
    )
    code = f"import runpy; runpy.run_path({str(script)!r})"
    variables = {"TORCH_TPU_PLATFORM": "cpu", "TORCH_TPU_CACHE_DIR": tmp_path / "cache"}
    for verb, setting in [("compile", "compiles"), ("load", "compiles"), (None, None)]:
        _, errors = finish(start_python(code, TORCH_TPU_LOGS=setting, **variables))
        lines = [line for line in errors.splitlines() if line.startswith("torchtpu: ")]
        assert lines == ([f"torchtpu: {verb} exp at {script}:4: it is new"] if verb else [])


def test_an_unknown_value_gets_the_choices():
    code = "import torch, torchtpu; torch.ones(1).to('tpu')"
    assert "Set it to one of compiles" in error_of_python(code, TORCH_TPU_LOGS="all")


@pytest.fixture
def still_compiling(recwarn, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    reasons._iterations.clear()
    return lambda: [text for each in recwarn if "still compiling" in (text := str(each.message))]


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_job_that_keeps_compiling_warns_once(still_compiling, is_padded):
    x = torch.ones(2, 200 + is_padded).to("tpu")
    x = torch.tpu.mark_dynamic(x, 0) if is_padded else x
    for step in range(40):
        assert step > 30 or still_compiling() == []
        torch.avg_pool1d(x, step + 1, 1).cpu()
        line = last_line()
    (warning,) = still_compiling()
    assert f"avg_pool2d at {line}: 'kernel_size[1]' is " in warning


def test_a_job_that_enters_many_buckets_does_not_warn(still_compiling):
    for rows, columns in itertools.product((3, 5, 9, 17, 33, 65), (9, 17, 33, 65, 129, 257, 513)):
        x = torch.ones(rows, columns).to("tpu")
        torch.tpu.mark_dynamic(torch.tpu.mark_dynamic(x, 0), 1).sinh().cpu()
    assert torch.tpu.stats().compiles > 32
    assert still_compiling() == []


def test_a_job_that_meets_a_new_shape_now_and_then_does_not_warn(still_compiling, length):
    for step in range(40 * 64):
        torch.ones(length + step // 64).to("tpu").neg().cpu()
    assert torch.tpu.stats().compiles == 40
    assert still_compiling() == []


def test_finding_the_line_keeps_no_tensor_alive(log, length):
    gc.disable()
    try:
        before = torch.tpu.memory_allocated()
        torch.ones(length).to("tpu").exp().cpu()
        assert log("compile exp") and torch.tpu.memory_allocated() == before
    finally:
        gc.enable()
