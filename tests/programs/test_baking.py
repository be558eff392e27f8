"""In a program of several ops, a slice's start is a constant until it is seen to change."""

import itertools

import pytest
import torch

from tests.helpers import assert_same, compiles_of, forget_programs_in_memory
from torchtpu.device import startup
from torchtpu.native import core
from torchtpu.programs import tiers

UNSEEN_WIDTHS = itertools.count(31)


@pytest.fixture
def baked():
    """The constants of each program that the launcher was given, without repeats."""
    found = []

    def choose(segment):
        selection = tiers.choose_executable(segment)
        words = sorted(word for _, word in selection.baked)
        is_several = len(segment.calls) > 1 or segment.calls[0][0].runs_alone
        if is_several and (selection.executable or selection.pending) and [words] != found[-1:]:
            found.append(words)
        assert is_several or not words
        return selection

    with startup.replaced_hooks(choose_executable=choose):
        yield found


@pytest.fixture(params=[False, True], ids=["background", "deterministic"])
def check(request, fused):
    """Runs a fused program on rows of a table, and compares it with the CPU."""
    table = torch.randn(9, next(UNSEEN_WIDTHS))
    on_device = table.to("tpu")

    def run(*rows, scale=2.5):
        def pick(x):
            return sum(x[row] * scale for row in rows).neg()

        assert_same(pick(on_device), pick(table))
        torch.tpu.wait_for_compiles()

    torch.use_deterministic_algorithms(request.param)
    yield run
    torch.use_deterministic_algorithms(False)


def test_a_start_that_moves_before_the_compile_is_never_baked(check, baked):
    for index in range(9):
        check(index, 5, scale=index + 0.5)
    assert (baked, torch.tpu.stats().recompiles) == ([[5]], 0)


def test_a_start_that_moves_later_is_an_operand_for_good(check, baked):
    for rows in [(1, 5)] * 3 + [(2, 5)] * 3:
        check(*rows)
    core().forget_executables()
    assert compiles_of(lambda: [check(row, 5) for row in (1, 7, 1, 2)]) == 0
    assert (baked, torch.tpu.stats().recompiles) == ([[1, 5], [5]], 1)


def test_starts_that_move_one_after_another_cost_two_more_compiles(check, baked):
    for moved in range(6):
        for _ in range(3):
            check(*[8] * moved, *range(moved, 5))
    assert (baked, torch.tpu.stats().recompiles) == ([[0, 1, 2, 3, 4], [1, 2, 3, 4], []], 2)


def test_the_disk_cache_does_not_change_what_a_graph_bakes(baked):
    table = torch.randn(9, next(UNSEEN_WIDTHS))
    on_device, function = table.to("tpu"), torch.compile(lambda x, y: x.cos() * y, dynamic=False)
    for _ in ("cold", "warm"):
        forget_programs_in_memory()
        torch.tpu.reset_stats()
        for row in (2, 2, 3, 2):
            assert_same(function(on_device[row], on_device[7]), table[row].cos() * table[7])
    assert (baked, torch.tpu.stats().compiles) == ([[2, 7], [7]] * 2, 0)


@pytest.mark.parametrize("prepare", [torch.tpu.capture, torch.compile])
def test_a_bucket_has_one_program_and_its_starts_are_baked(prepare, baked):
    table = torch.randn(9, width := next(UNSEEN_WIDTHS))
    row, function = table.to("tpu")[6], prepare(lambda x, y: (x * y).mean(0))

    def run(length):
        x = torch.randn(length, width)
        padded = torch.tpu.mark_dynamic(x.to("tpu"), 0)
        assert_same(function(padded, row), (x * table[6]).mean(0))

    for length in (20, 20, 20, 21, 21):
        run(length)
    assert compiles_of(lambda: [run(length) for length in (27, 19, 19, 19)]) == 0
    assert not {20, 21} & {word for words in baked for word in words}
    assert torch.tpu.stats().recompiles == 0
