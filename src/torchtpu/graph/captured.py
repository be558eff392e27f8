"""Joins the steps of a capture into one step, so that a replay is one node on the tape."""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from torchtpu.graph.program import Program
from torchtpu.graph.step import Step, Traced
from torchtpu.graph.views import abstract, with_padding
from torchtpu.native.protocol import BufferType, Captured, Record
from torchtpu.runtime import client
from torchtpu.runtime.digest import digest


def plan(captured: Captured) -> Record:
    """The plan's tensors are the storages that the capture has numbered."""
    program, steps = Program(captured.calls), [step for step, _ in captured.calls]
    read = [storage for storage, _ in captured.inputs]
    positions = {storage: position for position, storage in enumerate(read)}
    input_types = [with_padding(buffer) for _, buffer in captured.inputs]
    slots = [slot for _, _, slot in captured.outputs]
    overwritten = [positions.get(storage, -1) for storage, _, _ in captured.outputs]
    step = Step(
        name=f"captured_{len(steps)}_ops",
        digest=digest(program.digest, input_types, slots, overwritten),
        traced=functools.cache(functools.partial(_trace, program, input_types, slots)),
        input_types=input_types,
        output_types=[with_padding(buffer) for _, buffer, _ in captured.outputs],
        overwritten_inputs=overwritten,
        scalar_types=[dtype for step in steps for dtype in step.scalar_types],
        scalars_used=[is_used for step in steps for is_used in step.scalars_used],
        checks=[check for step in steps for check in step.checks],
        draws=0,  # The replay makes the draws of the steps within.
        guards_writes=False,
        runs_alone=True,
        host_on_tpu=next((step.host_on_tpu for step in steps if step.host_on_tpu), None),
        collectives=[call for step in steps for call in step.collectives],
        parts=steps,
        origins_of_parts=captured.origins,
        has_steady_starts=not captured.is_padded,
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


def _trace(program: Program, input_types: Sequence[BufferType], slots: Sequence[int]) -> Traced:
    def run(inputs: Sequence[Array], scalars: Sequence[Array]) -> list[Array]:
        outputs, passed = program.evaluate(inputs, iter(scalars), slots)
        return outputs + passed

    for step in program.steps:
        step.traced()
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype, _ in program.used_scalars]
    with client.pinned_settings():
        closed = jax.make_jaxpr(run)([abstract(buffer) for buffer in input_types], scalars)
    return Traced(closed.jaxpr, closed.consts)
