"""Tiers, background compiles and cuts at repeats."""

import itertools
import threading

import pytest
import torch

from benchmarks.models import transformer
from benchmarks.workloads import pointwise_chain
from tests.helpers import assert_same, compiles_of, on_both, warm_up
from torchtpu.native import core
from torchtpu.runtime import compiler

pytestmark = pytest.mark.usefixtures("fused")
UNSEEN_LENGTHS = itertools.count(9001)


@pytest.fixture
def step():
    """Runs three ops on a shape that nothing was compiled for, and returns the launches."""
    x = torch.ones(next(UNSEEN_LENGTHS)).to("tpu")

    def run():
        before = torch.tpu.stats().launches
        assert (x * 2 + 1).neg().cpu()[0] == -3
        return torch.tpu.stats().launches - before

    return run


def test_a_program_runs_op_by_op_until_its_background_compile_is_ready(step, monkeypatch):
    assert (step(), torch.tpu.stats().compiles) == (3, 3)
    release, original = threading.Event(), compiler.compile_function
    monkeypatch.setattr(compiler, "compile_function", lambda *a: release.wait(60) and original(*a))
    assert [step(), step()] == [3, 3]
    release.set()
    torch.tpu.wait_for_compiles()
    assert (step(), torch.tpu.stats().compiles) == (1, 4)


def test_deterministic_algorithms_switch_at_a_fixed_count(step):
    torch.use_deterministic_algorithms(True)
    try:
        assert [step(), step(), step()] == [3, 1, 1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_program_with_more_outputs_serves_when_fewer_are_kept():
    x = torch.ones(next(UNSEEN_LENGTHS)).to("tpu")
    warm_up(lambda: ((kept := x * 2) + 1).cpu() + kept.cpu())
    assert (x * 2 + 1).cpu()[0] == 3
    assert (torch.tpu.stats().compiles, torch.tpu.stats().launches) == (0, 1)


def test_a_result_that_nothing_holds_is_never_computed():
    x = torch.ones(4).to("tpu")
    (x + 1).exp()
    torch.tpu.synchronize()
    assert torch.tpu.stats().launches == 0


@torch.no_grad()
def test_identical_layers_share_their_programs():
    x, compiles = torch.randn(1, 5, 12), []
    for layers in (8, 40):
        cpu_model, model = on_both(transformer(12, layers))
        torch.tpu.reset_stats()
        for _ in range(4):
            result = model(x.to("tpu")).cpu()
            torch.tpu.wait_for_compiles()
        compiles.append(torch.tpu.stats().compiles)
        assert_same(result, cpu_model(x), rtol=1e-3, atol=1e-3)
    assert compiles[1] <= 2 < compiles[0]


def test_an_optimizer_step_launches_without_a_read_and_its_foreach_ops_are_single_nodes():
    counts = []
    for length in (2, 9):
        weights = [torch.ones(3).to("tpu") for _ in range(length)]
        for weight in weights:
            weight.grad = torch.ones(3).to("tpu")
        warm_up(optimizer_step := torch.optim.Adam(weights).step)
        optimizer_step()
        counts.append((torch.tpu.stats().ops, torch.tpu.stats().launches))
    assert counts[0] == counts[1]
    assert counts[0][1] == 1


def test_a_repeating_pointwise_chain_is_one_program():
    x = torch.randn(8, 8)
    on_device = x.to("tpu")
    warm_up(lambda: pointwise_chain(on_device).cpu())
    assert_same(pointwise_chain(on_device), pointwise_chain(x), atol=1e-4, rtol=1e-4)
    assert torch.tpu.stats().launches == 1


def test_a_long_pointwise_loop_is_cut_into_equal_programs():
    def loop(count):
        x = torch.ones(3, 5, device="tpu")
        for _ in range(count):
            x = (x * 0.5).cos().abs()
        return x.cpu()

    warm_up(lambda: loop(300))
    assert compiles_of(warm_up, lambda: loop(900)) <= 1
    loop(900)
    assert torch.tpu.stats().launches < 2700 / 100


def test_a_loop_that_never_reads_is_fused_too():
    x = torch.ones(next(UNSEEN_LENGTHS)).to("tpu")
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(100):
            before = torch.tpu.stats().launches
            x = (x * 2).cos().neg()
            core().flush()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.tpu.stats().launches - before == 1
