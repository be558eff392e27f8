"""Makes one step of the steps of many ops. For a deep graph it is made of pieces that repeat."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from torchtpu.graph import repeats
from torchtpu.graph.program import POSITION_MARK
from torchtpu.graph.step import Step, Wiring, trace_over
from torchtpu.native.protocol import BufferType
from torchtpu.ops.kit.context import OFFSET_PER_DRAW
from torchtpu.ops.kit.numerics import cast
from torchtpu.runtime.digest import digest

# A kind of scalar, and its position among those. An offset's is the number of earlier draws.
Source = tuple[str, int]
SEED, OFFSET, _EARLIER_DRAWS = ("seed", 0), ("offset", 0), ("earlier draws", 0)
WORD, WIDE = np.dtype(np.int32), np.dtype(np.int64)


class Part(NamedTuple):
    step: Step
    slots: Sequence[int]
    # A plain number is a constant.
    scalars: Sequence[int | Source]
    scopes: tuple[str, ...] = ()


def join(
    parts: Sequence[Part],
    input_types: Sequence[BufferType],
    outputs: Mapping[int, int],
    scalars: Mapping[Source, np.dtype],
    is_shared: bool = False,
) -> Step:
    """`outputs` has the input that each of these slots replaces, or -1. A step that layers share
    cannot have their names compiled in."""
    steps, types = [part.step for part in parts], [*scalars.values()]
    made = [buffer for step in steps for buffer in step.output_types]
    counts = itertools.accumulate(len(step.checks) for step in steps)
    checks_before = [n for step, n in zip(steps, counts, strict=True) for _ in step.output_types]
    names = [
        f"{step.name}{POSITION_MARK}{at}" if is_shared else "/".join([*scopes, step.name])
        for at, (step, _, _, scopes) in enumerate(parts)
    ]
    run = functools.partial(_run, parts, names, [*outputs], [*scalars])
    described = [(part.step.digest, part.slots, part.scalars) for part in parts]
    return Step(
        name="region",
        digest=digest(described, names, [*outputs.items()], [*scalars], types),
        traced=functools.cache(functools.partial(trace_over, run, steps, input_types, types)),
        input_types=input_types,
        output_types=[made[slot] for slot in outputs],
        overwritten_inputs=[*outputs.values()],
        scalar_types=types,
        scalars_used=[True] * len(types),
        checks=[check for step in steps for check in step.checks],
        draws=sum(step.draws for step in steps),
        equation_count=sum(step.equation_count for step in steps),
        checks_before_writes={at: checks_before[slot] for at, slot in enumerate(outputs)},
        runs_alone=True,
        host_on_tpu=next((step.host_on_tpu for step in steps if step.host_on_tpu), None),
        collectives=[call for step in steps for call in step.collectives],
        scopes_within=[(*part.scopes, part.step.name) for part in parts] if is_shared else (),
    )


def pieces_of(parts: Sequence[Part]) -> list[range]:
    steps = [part.step for part in parts]

    def past_copies(cut: int) -> int:
        """A write to an input is in place only if it stays with the op that gives its value."""
        while cut < len(steps) and steps[cut].name == "_copy_from":
            cut += 1
        return cut

    return repeats.pieces(steps, {*map(past_copies, repeats.cuts_in(steps))})


def in_pieces(
    whole: Step,
    parts: Sequence[Part],
    pieces: Sequence[range],
    outputs: Mapping[int, int],
    scalars: Mapping[Source, np.dtype],
    earlier_draws: Sequence[int | Source],
) -> Step:
    """`earlier_draws` has, for each piece, the word that counts the draws before it."""
    types = [buffer for part in parts for buffer in part.step.output_types]
    firsts = [*itertools.accumulate((len(part.step.output_types) for part in parts), initial=0)]
    last_use = {slot: at for at, part in enumerate(parts) for slot in part.slots}
    last_use |= dict.fromkeys(outputs, len(parts))
    positions = {source: position for position, source in enumerate(scalars)}
    slots: dict[int, int] = {}
    calls, taken = [], []
    for piece, word in zip(pieces, earlier_draws, strict=True):
        first, end = firsts[piece.start], firsts[piece.stop]
        own, inputs, sources = _cut_out(parts[piece.start : piece.stop], first)
        live = [slot for slot in range(first, end) if last_use.get(slot, 0) >= piece.stop]
        replaced = {slot: -1 - outputs[slot] for slot in live if outputs.get(slot, -1) >= 0}
        step = join(
            own,
            [types[slot] if slot >= 0 else whole.input_types[-1 - slot] for slot in inputs],
            {slot - first: inputs.get(replaced.get(slot), -1) for slot in live},
            {name: WORD if source is None else scalars[source] for name, source in sources.items()},
            is_shared=True,
        )
        calls.append((step, [slots.get(slot, slot) for slot in inputs]))
        taken.append([positions[source or word] for source in sources.values()])  # type: ignore[index]
        slots |= zip(live, itertools.count(len(slots)))
    return dataclasses.replace(whole, wiring=Wiring(calls, taken, [slots[s] for s in outputs]))


def _cut_out(
    parts: Sequence[Part], first_slot: int
) -> tuple[list[Part], dict[Any, int], dict[Source, Source | None]]:
    """The parts with numbers of their own, the position of each slot that they read from outside,
    and what each of their scalars is outside. None stands for the number of earlier draws."""
    inputs: dict[Any, int] = {}
    names: dict[Source, Source] = {}
    draws = [x[1] for p in parts for x in p.scalars if isinstance(x, tuple) and x[0] == OFFSET[0]]

    def slot(old: int) -> int:
        return old - first_slot if old >= first_slot else -1 - inputs.setdefault(old, len(inputs))

    def scalar(old: int | Source, is_used: bool) -> int | Source:
        if isinstance(old, int) or not is_used or old == SEED:
            return old if is_used else 0
        if old[0] == OFFSET[0]:
            return old[0], old[1] - draws[0]
        return names.setdefault(old, ("own", len(names)))

    own = [
        Part(step, [*map(slot, slots)], [*map(scalar, scalars, step.scalars_used)], scopes)
        for step, slots, scalars, scopes in parts
    ]
    random = {SEED: SEED, OFFSET: OFFSET, _EARLIER_DRAWS: None} if draws else {}
    return own, inputs, {**{new: old for old, new in names.items()}, **random}


def _run(
    parts: Sequence[Part],
    names: Sequence[str],
    outputs: Sequence[int],
    sources: Sequence[Source],
    inputs: Sequence[Array],
    scalars: Sequence[Array],
) -> list[Array]:
    values = {-1 - position: array for position, array in enumerate(inputs)}
    slots, passed, given = (
        itertools.count(),
        list[Array](),
        dict(zip(sources, scalars, strict=True)),
    )

    def scalar(source: int | Source, dtype: np.dtype) -> Any:
        if isinstance(source, int):
            return np.array(source, dtype)
        if source[0] == OFFSET[0]:
            earlier = cast(given[_EARLIER_DRAWS], WIDE) if _EARLIER_DRAWS in given else 0
            return given[OFFSET] + OFFSET_PER_DRAW * (earlier + source[1])
        return cast(given[source], dtype)

    for (step, own_slots, own, _), name in zip(parts, names, strict=True):
        typed = itertools.compress(zip(own, step.scalar_types, strict=True), step.scalars_used)
        with jax.named_scope(name):
            results, verdicts = step(
                *map(values.__getitem__, own_slots), *itertools.starmap(scalar, typed)
            )
        values |= {next(slots): result for result in results}
        passed += verdicts
    return [values[slot] for slot in outputs] + passed
