"""One node of a program: an op, its views and its writes, as a pure function of buffers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from torchtpu.graph import direct_indexing
from torchtpu.graph.views import abstract
from torchtpu.native.protocol import BufferType, Origin
from torchtpu.ops.kit.context import Check
from torchtpu.runtime import client


class Traced(NamedTuple):
    jaxpr: Any
    constants: Sequence[Any]


class Wiring(NamedTuple):
    """The steps within a step, with slots as in a program."""

    calls: Sequence[tuple["Step", Sequence[int]]]
    # For each call, the positions of its scalars among the whole's.
    scalars: Sequence[Sequence[int]]
    outputs: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    name: str
    # Equal digests mean equal functions, in any process.
    digest: int
    # A step from the disk cache is traced only when something asks for this.
    traced: Callable[[], Traced]
    input_types: Sequence[BufferType]
    output_types: Sequence[BufferType]
    # For each output, the input that it replaces in its storage, or -1.
    overwritten_inputs: Sequence[int]
    # The scalar operands as the recorder packs them, and which of them the function takes.
    scalar_types: Sequence[np.dtype]
    scalars_used: Sequence[bool]
    checks: Sequence[Check]
    draws: int
    # About how much there is to compile.
    equation_count: int = 1
    is_pointwise: bool = False
    # How many of the first scalars are its slices' starts.
    start_count: int = 0
    # For a graph's outputs: how many of its checks come before each write. Otherwise all do.
    checks_before_writes: Mapping[int, int] = dataclasses.field(default_factory=dict)
    # A user's kernel makes its writes, so they can only be skipped as a whole.
    writes_in_kernel: bool = False
    # A step that is a whole graph already is not fused with its neighbours.
    runs_alone: bool = False
    # Why the op would run on the host, if the platform were a TPU.
    host_on_tpu: str | None = None
    # Whether it is a capture with no padded sizes.
    is_exact_capture: bool = False
    # What each of its collectives does, and among which ranks.
    collectives: Sequence[tuple[str, tuple[int, ...]]] = ()
    # The steps within, if it is a capture.
    parts: Sequence["Step"] = ()
    origins_of_parts: Sequence[Origin | None] = ()
    # Then also what runs them in its place: from a `Health`, buffers and scalars to their results.
    run_parts: Callable[..., tuple[list[Array], list[Array]]] | None = None
    # Set if it may run as a chain of programs.
    wiring: Wiring | None = None
    # Of a piece of a graph, which layers share: the scopes and the name of each op within.
    scopes_within: Sequence[tuple[str, ...]] = ()

    # These two are of one call, and are not in the digest.
    # The outputs that keep their old contents once a check has failed.
    guards: tuple[int, ...] = ()
    # Its checks are those that a forward pass has made, so no write waits for them.
    repeats_checks: bool = False

    def guarding(self, guards: Sequence[tuple[int, int]], repeats_checks: bool = False) -> "Step":
        """Each guard is an output and the input that it replaces, which may be an added one."""
        input_types, overwritten = [*self.input_types], [*self.overwritten_inputs]
        for output, position in guards:
            overwritten[output] = position
            input_types += [self.output_types[output]] if position == len(input_types) else []
        return dataclasses.replace(
            self,
            input_types=input_types,
            overwritten_inputs=overwritten,
            guards=tuple(output for output, _ in guards),
            repeats_checks=repeats_checks,
        )

    def __call__(self, *operands: Array) -> tuple[list[Array], list[Array]]:
        """From buffers and used scalars to new buffers, and whether each check passed."""
        results = jax.core.eval_jaxpr(*self.traced(), *operands)
        return results[: len(self.output_types)], results[len(self.output_types) :]


def trace_over(
    run: Callable[..., Any],
    steps: Sequence[Step],
    input_types: Sequence[BufferType],
    scalar_types: Sequence[np.dtype],
) -> Traced:
    """`run` takes the inputs and the scalars, and calls these steps."""
    for step in steps:
        step.traced()
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in scalar_types]
    with client.pinned_settings():
        closed = jax.make_jaxpr(run)([abstract(buffer) for buffer in input_types], scalars)
        closed = direct_indexing.applied_to(closed)
    return Traced(closed.jaxpr, closed.consts)
