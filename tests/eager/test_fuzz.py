"""A slice of `make fuzz`."""

import dataclasses

import pytest
import torch

from sweeps.fuzz import late_errors, programs, running
from torchtpu.compile import strides
from torchtpu.ops.kit import table


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_agrees_with_the_cpu(seed):
    program = programs.generate(seed)
    assert len(program.lines) > 3
    running.check(program)


@pytest.mark.parametrize("seed", range(2))
def test_a_loop_with_a_bad_index_ends_as_on_the_cpu(seed):
    late_errors.check(late_errors.generate(seed))


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    op = torch.ops.aten.acosh.default
    wrong = dataclasses.replace(table.LOWERINGS[op], function=lambda x: x)
    monkeypatch.setitem(table.LOWERINGS, op, wrong)
    lines = "t0 = x0.t()", "t1 = x0.acosh()", "t0.add_(1)", "t3 = t0 * 2"
    inputs = (programs.Input("n, 4", torch.float32, "gaps", True, False),)
    with pytest.raises(AssertionError, match="strict") as found:
        running.check(programs.RandomProgram(0, inputs, (23,), False, lines, ("t1", "t3")))
    assert "(x0):\n    t1 = x0.acosh()\n    return [t1]\n" in found.value.__notes__[0]


def test_a_fault_of_the_compiled_way_alone_is_found(monkeypatch):
    monkeypatch.setattr(strides, "in_order", lambda tensor, _: tensor + 1)
    inputs = (programs.Input("n, 4", torch.float32, "contiguous", False, False),)
    with pytest.raises(AssertionError, match="compiled"):
        running.check(programs.RandomProgram(0, inputs, (5,), False, ("t0 = -x0",), ("t0",)))
