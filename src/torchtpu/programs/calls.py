"""Keeps the first call behind each step, so that an event can say what a program is for."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from torchtpu.graph.step import Step
from torchtpu.native.protocol import Plan, PlanRequest, Record
from torchtpu.ops.kit.table import GRAPHS
from torchtpu.runtime import locations
from torchtpu.runtime.locations import Location
from torchtpu.runtime.lru import Lru


class Call(NamedTuple):
    # The op, or the graph.
    kind: Hashable
    # The sizes, dtypes and settings among its arguments, by the words for them.
    facts: dict[str, object]
    # The lengths of its arrays, with their padding.
    lengths: frozenset[int] = frozenset()
    is_padded: bool = False
    exact_because: str | None = None
    lines: tuple[Location | None, Location | None] = (None, None)
    is_backward: bool = False


_calls: Lru[int, Call] = Lru(1 << 14)


def of(step: Step) -> Call:
    return _calls.get(step.digest) or Call(step.name, {})


def noting(make_plan: Callable[[PlanRequest], Plan]) -> Callable[[PlanRequest], Plan]:
    def make_and_note(request: PlanRequest) -> Plan:
        plan = make_plan(request)
        if isinstance(plan, Record) and isinstance(step := plan.step, Step):
            _ = _calls.get(step.digest) or _calls.put(step.digest, _describe(request, plan, step))
        return plan

    return make_and_note


def _describe(request: PlanRequest, plan: Record, step: Step) -> Call:
    # A graph's second argument names it.
    kind = request.arguments[1] if request.op in GRAPHS else request.op
    lengths = frozenset(n for each in (*step.input_types, *step.output_types) for n in each.shape)
    place = locations.users_and_librarys(), locations.is_in_backward()
    return Call(kind, dict(_facts(request)), lengths, plan.is_padded, plan.exact_because, *place)


def _facts(request: PlanRequest) -> Iterator[tuple[str, object]]:
    positions, operands = itertools.count(), {*request.operand_leaves}
    for argument, value in zip(request.op._schema.arguments, request.arguments, strict=True):
        named = [(f"'{argument.name}'", value)]
        if isinstance(value, list):
            yield f"the length of '{argument.name}'", len(value)
            named = [(f"'{argument.name}[{index}]'", item) for index, item in enumerate(value)]
        for name, leaf in named:
            is_operand = next(positions) in operands
            if isinstance(leaf, torch.Tensor):
                yield f"the dtype of {name}", leaf.dtype
                yield f"the rank of {name}", leaf.dim()
                yield from ((f"dimension {dim} of {name}", n) for dim, n in enumerate(leaf.shape))
            elif is_operand:
                yield f"the type of {name}", type(leaf).__name__
            elif not isinstance(leaf, torch.Generator):
                yield name, repr(leaf)
