"""Takes a capture or a deep graph apart into calls on numbered values, which can be regrouped."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from torchtpu.graph.program import Program
from torchtpu.graph.step import Step, Traced
from torchtpu.graph.views import abstract
from torchtpu.native.protocol import BufferType, Origin
from torchtpu.runtime import client
from torchtpu.runtime.digest import digest


class Call(NamedTuple):
    step: Step
    # The whole's inputs are below 0, as its slots are.
    inputs: Sequence[int]
    outputs: Sequence[int]
    # Positions among the whole's scalars, and among its checks.
    scalars: Sequence[int]
    checks: Sequence[int]
    origin: Origin | None = None


def unpack(program: Program, slots: Sequence[int]) -> tuple[list[Call], list[int]]:
    """The calls of a program of one step, and the values for these slots. No two are the same."""
    ((step, inputs),) = program.calls
    unpacker = _Unpacker(program.takes_flag)
    values = unpacker.add(step, inputs, range(len(step.scalar_types)), None)
    results: dict[int, None] = {}
    for slot in slots:
        value = values[slot]
        if value < 0 or value in results:  # Each tensor's buffer may be donated later.
            (value,) = unpacker.add(_copy(step.output_types[slot]), [value], (), None)
        results[value] = None
    return unpacker.calls, [*results]


class _Unpacker:
    def __init__(self, needs_guards: bool) -> None:
        self.calls: list[Call] = []
        self._needs_guards = needs_guards
        self._values, self._checks = itertools.count(), itertools.count()

    def add(
        self, step: Step, inputs: Sequence[int], scalars: Sequence[int], origin: Origin | None
    ) -> list[int]:
        if not (wiring := step.wiring):
            if step.guards and not self._needs_guards:
                step = dataclasses.replace(step, guards=())
            outputs = [*itertools.islice(self._values, len(step.output_types))]
            checks = [*itertools.islice(self._checks, len(step.checks))]
            self.calls.append(Call(step, inputs, outputs, scalars, checks, origin))
            return outputs
        # A capture's steps have their own guards, and a graph's get those of the whole.
        guarded = () if step.parts else step.guards
        olds = {wiring.outputs[at]: inputs[step.overwritten_inputs[at]] for at in guarded}
        origins = step.origins_of_parts or [origin] * len(wiring.calls)
        values: list[int] = []
        for (part, slots), own, at in zip(wiring.calls, wiring.scalars, origins, strict=True):
            given = [values[slot] if slot >= 0 else inputs[-1 - slot] for slot in slots]
            if olds or step.repeats_checks:
                written = (olds.get(len(values) + n) for n in range(len(part.output_types)))
                part = _guarding(part, given, [*written], step.repeats_checks)
            values += self.add(part, given, [scalars[position] for position in own], at)
        return [values[slot] if slot >= 0 else inputs[-1 - slot] for slot in wiring.outputs]


def _guarding(step: Step, inputs: list[int], olds: Sequence[int | None], repeats: bool) -> Step:
    """Adds the old values that it does not read to `inputs`."""
    guards = []
    for output, old in enumerate(olds):
        if old is not None:
            position = step.overwritten_inputs[output]
            guards.append((output, position if position >= 0 else len(inputs)))
            inputs += [old] if position < 0 else []
    return step.guarding(guards, repeats)


@functools.lru_cache(256)
def _copy(buffer: BufferType) -> Step:
    with client.pinned_settings():
        closed = jax.make_jaxpr(jax.lax.copy_p.bind)(abstract(buffer))
    traced = functools.partial(Traced, closed.jaxpr, closed.consts)
    return Step("copy", digest("copy", buffer), traced, [buffer], [buffer], [-1], (), (), (), 0)


def is_on_lists(call: Call) -> bool:
    return call.step.name.startswith(("_foreach_", "_fused_")) and not call.step.checks


def by_tensors(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """An optimizer runs each op on all tensors in turn. This gives all its ops for a few tensors,
    which XLA can fuse, and then for the next few."""
    leaders: dict[int, int] = {}

    def leader_of(value: int) -> int:
        while (above := leaders.setdefault(value, value)) != value:
            leaders[value] = leaders[above]
            value = above
        return value

    made = {value for call in calls for value in call.outputs}
    for call in calls:
        pairs = zip(call.inputs, call.step.input_types, strict=False)
        # One number that all of them read, such as a scale, does not tie them together.
        tied = [value for value, type_ in pairs if value in made or math.prod(type_.shape) > 1]
        for value in (*tied, *call.outputs):
            leaders[leader_of(value)] = leader_of(call.outputs[0])
    groups: dict[int, list[Call]] = {}
    for call in calls:
        groups.setdefault(leader_of(call.outputs[0]), []).append(call)
    yield from groups.values()
