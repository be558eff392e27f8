import traceback

import pytest
import torch

from tests.helpers import assert_same, run_python, warm_up
from torchtpu.runtime import environment

EagerMode = torch.tpu.EagerMode


def chain(x, length=6):
    for _ in range(length // 2):
        x = (x * 0.5).sin()
    return x


def test_tensors_are_plain():
    x = torch.ones(2, 3, device="tpu").t()
    assert (type(x), x.device, x.stride()) == (torch.Tensor, torch.device("tpu:0"), (1, 3))
    assert x.is_tpu


def test_the_mode_is_set_by_call_context_and_attribute():
    assert torch.tpu.eager_mode is EagerMode.STRICT
    with torch.tpu.set_eager_mode("fused"):
        assert torch.tpu.eager_mode is EagerMode.FUSED
        torch.tpu.eager_mode = "debug"
        assert torch.tpu.eager_mode == "debug"
        torch.tpu.set_eager_mode(EagerMode.DEFER_AND_FUSE)
        assert torch.tpu.get_eager_mode() is EagerMode.FUSED
    assert torch.tpu.eager_mode is EagerMode.DEFER_NEVER
    assert EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING is EagerMode.DEBUG


@pytest.mark.parametrize("bad", ["lazy", "", 1, None])
def test_an_unknown_mode_is_refused_and_changes_nothing(bad):
    with pytest.raises(ValueError, match="'debug', 'strict', 'fused'"):
        torch.tpu.set_eager_mode(bad)
    assert torch.tpu.eager_mode is EagerMode.STRICT


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "strict"),
        ({"TORCH_TPU_MODE": " Fused "}, "fused"),
        ({"TORCH_TPU_DEFER_AND_FUSE": "1"}, "fused"),
        ({"TORCH_TPU_DEFER_AND_FUSE": "0"}, "strict"),
        ({"TORCH_TPU_LAUNCH_BLOCKING": "1", "TORCH_TPU_DEFER_AND_FUSE": "1"}, "debug"),
        ({"TORCH_TPU_MODE": "strict", "TORCH_TPU_LAUNCH_BLOCKING": "1"}, "strict"),
    ],
)
def test_the_environment_gives_the_initial_mode(variables, expected):
    assert (
        run_python("import torch, torchtpu; print(torch.tpu.eager_mode)", **variables) == expected
    )


def test_a_mode_has_one_name(monkeypatch):
    with pytest.raises(ValueError, match="Use 'debug', 'strict', 'fused'"):
        torch.tpu.set_eager_mode("defer_never")
    monkeypatch.setenv("TORCH_TPU_MODE", "defer_never")
    with pytest.raises(ValueError, match="one of debug, strict, fused, or unset"):
        environment.initial_mode()


def test_modes_differ_in_launches_and_waits(mode):
    x = torch.randn(7).to("tpu")
    warm_up(lambda: chain(x).cpu())
    y = chain(x)
    before_reading = torch.tpu.stats()
    assert_same(y, chain(x.cpu()))
    expected = {"debug": (6, 6), "strict": (6, 0), "fused": (0, 0)}[mode]
    assert (before_reading.ops, before_reading.launches, before_reading.syncs) == (6, *expected)
    assert torch.tpu.stats().launches == (1 if mode == "fused" else 6)


def test_modes_share_one_cache_and_switch_with_work_pending():
    x = torch.randn(11).to("tpu")
    y = chain(x)
    torch.tpu.reset_stats()
    for name in ("fused", "debug", "strict"):
        with torch.tpu.set_eager_mode(name):
            y = chain(y)
    assert torch.tpu.stats().compiles == 0
    assert_same(y, chain(x.cpu(), 24))


def test_a_fused_loop_that_never_reads_makes_progress_in_bounded_memory(fused):
    def loop():
        for _ in range(400):
            total.add_(torch.ones(2**20).to("tpu"))

    total = torch.zeros(2**20, device="tpu")
    warm_up(loop, times=2)  # Uploads have a limit of their own while a program compiles.
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    start = torch.tpu.memory_reserved()
    loop()
    assert torch.tpu.stats().launches > 0
    assert torch.tpu.max_memory_reserved() - start < 50 * total.nbytes
    assert total[0].item() == 1200


def test_debug_raises_at_the_users_line():
    x, index = torch.ones(3, device="tpu"), torch.tensor([3]).to("tpu")
    with torch.tpu.set_eager_mode("debug"), pytest.raises(IndexError, match="index_select") as info:
        x.index_select(0, index)
    assert "x.index_select" in traceback.extract_tb(info.tb)[-1].line


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: (x - 2).log(), "aten::log.*NaN"), (lambda x: x.div(0), "aten::div.*Inf")],
)
def test_check_finite_names_the_first_bad_op(function, message):
    x = torch.ones(3, device="tpu")
    with torch.tpu.set_eager_mode("debug", check_finite=True):
        masked = x.masked_fill(torch.tensor([True, False, False]).to("tpu"), -torch.inf)
        assert_same((masked + 1).softmax(0), torch.tensor([0, 0.5, 0.5]))
        with pytest.raises(FloatingPointError, match=message):
            function(x).exp()
    assert not function(x).isfinite().any()
    with pytest.raises(ValueError, match="debug"):
        torch.tpu.set_eager_mode("fused", check_finite=True)
