"""Joins the steps of a capture into one step, so that a replay is one node on the tape."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from jax import Array

from torchtpu.graph.guarding import Health, partial_writes
from torchtpu.graph.program import Program
from torchtpu.graph.step import Step, Traced, Wiring, trace_over
from torchtpu.graph.views import with_padding
from torchtpu.native.protocol import BufferType, Captured, Record
from torchtpu.runtime.digest import digest

Call = tuple[Step, Sequence[int]]
Calls = Sequence[Call]


def plan(captured: Captured) -> Record:
    """The plan's tensors are the storages that the capture has numbered."""
    program, steps = Program(captured.calls), [step for step, _ in captured.calls]
    read = [storage for storage, _ in captured.inputs]
    positions = {storage: position for position, storage in enumerate(read)}
    input_types = [with_padding(buffer) for _, buffer in captured.inputs]
    slots = [slot for _, _, slot in captured.outputs]
    overwritten = [positions.get(storage, -1) for storage, _, _ in captured.outputs]
    ends = itertools.accumulate((len(step.scalar_types) for step in steps), initial=0)
    step = Step(
        name=f"captured_{len(steps)}_ops",
        digest=digest(program.digest, input_types, slots, overwritten),
        traced=functools.cache(functools.partial(_trace, program, input_types, slots)),
        run_parts=functools.partial(_run, program, slots),
        input_types=input_types,
        output_types=[with_padding(buffer) for _, buffer, _ in captured.outputs],
        overwritten_inputs=overwritten,
        scalar_types=[dtype for step in steps for dtype in step.scalar_types],
        scalars_used=[is_used for step in steps for is_used in step.scalars_used],
        checks=[check for step in steps for check in step.checks],
        draws=0,  # The replay makes the draws of the steps within.
        runs_alone=True,
        host_on_tpu=next((step.host_on_tpu for step in steps if step.host_on_tpu), None),
        collectives=[call for step in steps for call in step.collectives],
        parts=steps,
        origins_of_parts=captured.origins,
        wiring=Wiring(captured.calls, [*itertools.starmap(range, itertools.pairwise(ends))], slots),
        is_exact_capture=not captured.is_padded,
    )
    return Record(
        created=(),
        returns=(),
        step=step if slots or step.checks else None,
        inputs=read,
        outputs=[storage for storage, _, _ in captured.outputs],
        output_types=[buffer for _, buffer, _ in captured.outputs],
        numbers=(),
        check_numbers=None,
    )


def _run(
    program: Program,
    slots: Sequence[int],
    health: Health,
    inputs: Sequence[Array],
    scalars: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    if health.is_fine is not None:
        program = Program(with_fewer_guards(program.calls))
    return program.evaluate(health, inputs, iter(scalars), slots)


def with_fewer_guards(calls: Calls) -> Calls:
    """Of whole writes to one storage with no check between them, only the last needs a guard."""
    guards = [
        {at: slots[step.overwritten_inputs[at]] for at in step.guards} for step, slots in calls
    ]
    # By the slot that each has written: its call's guards, and its output.
    open_writes: dict[int, tuple[dict[int, int], int]] = {}
    first_slot = 0
    for (step, _), own in zip(calls, guards, strict=True):
        if step.checks and not step.repeats_checks:
            open_writes.clear()
        elif own and not step.writes_in_kernel:
            for output in own.keys() - partial_writes(step).keys():
                if own[output] in open_writes:
                    earlier, its_output = open_writes.pop(own[output])
                    own[output] = earlier.pop(its_output)
                open_writes[first_slot + output] = own, output
        first_slot += len(step.output_types)
    return [_guarded_by(*call, own) for call, own in zip(calls, guards, strict=True)]


def _guarded_by(step: Step, slots: Sequence[int], old_slots: dict[int, int]) -> Call:
    slots, overwritten = [*slots], [*step.overwritten_inputs]
    for output, slot in old_slots.items():
        if slots[overwritten[output]] != slot:
            overwritten[output] = len(slots)
            slots.append(slot)
    return dataclasses.replace(step, guards=(*old_slots,), overwritten_inputs=overwritten), slots


def _trace(program: Program, input_types: Sequence[BufferType], slots: Sequence[int]) -> Traced:
    def run(inputs: Sequence[Array], scalars: Sequence[Array]) -> list[Array]:
        outputs, passed = program.evaluate(Health(), inputs, iter(scalars), slots)
        return outputs + passed

    return trace_over(run, program.ops, input_types, [dtype for dtype, _ in program.used_scalars])
