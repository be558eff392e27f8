"""A `scan` in a graph with dynamic sizes: one loop on padded buffers, for the true length."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torchtpu.compile import joined_steps
from torchtpu.compile.joining import CannotJoin, Joiner, Storage, Value, stored
from torchtpu.graph.step import Step, trace_over
from torchtpu.graph.views import Geometry
from torchtpu.native.protocol import BufferType
from torchtpu.runtime.digest import digest


def scan(
    joiner: Joiner,
    body: Callable[[list[Any]], list[Value]],
    carried: Sequence[Value],
    stacks: Sequence[Value],
    fixed: Sequence[Any],
) -> list[Value]:
    """All but `fixed` are contiguous and fill their buffers, and so are the results of `body`."""
    length, first = stacks[0].view.sizes[0], stacks[0].storage.buffer
    if length < 2 or any(stack.storage.buffer.shape[0] != length for stack in stacks):
        raise CannotJoin("a scan has one step")
    given = [
        *carried,
        *stacks,
        *(x for x in fixed if isinstance(x, Value) and x.storage.slot is not None),
    ]
    within = {
        id(x): Value(Storage(x.storage.buffer, -1 - at), x.view, x.offset)
        for at, x in enumerate(given)
    }
    rows = [_row(within[id(stack)]) for stack in stacks]
    inputs = [*(within[id(x)] for x in carried), *rows]
    types = [stored(x.storage.buffer) for x in (*inputs, *given[len(inputs) :])]
    with joiner.apart() as parts:
        results = body([*inputs, *(within.get(id(x), x) for x in fixed)])
    outputs: Any = dict.fromkeys((result.storage.slot for result in results), -1)
    scalars = joiner.scalars_of(parts)
    step = joined_steps.join(parts, types, outputs, scalars)
    count = len(carried)
    ends = [result.storage.buffer for result in results[:count]]
    if step.draws or step.checks or ends != [x.storage.buffer for x in carried]:
        raise CannotJoin("a scan's body draws, checks an index, or changes its carry's padding")
    bound = first.bounds[0] if first.bounds else 0
    new = [Value(Storage(x.storage.buffer), x.view) for x in results[:count]]
    new += [_stack_of(result, length, bound) for result in results[count:]]
    loop = _loop(step, count, len(stacks), given, [stored(x.storage.buffer) for x in new])
    joiner.add(loop, given, [joiner.scalar(length), *scalars], new)
    return new


def _row(stack: Value) -> Value:
    buffer, view = stack.storage.buffer, stack.view
    bounds = buffer.bounds[1:] if any(buffer.bounds[1:]) else ()
    storage = Storage(BufferType(buffer.dtype, buffer.shape[1:], bounds), stack.storage.slot)
    return Value(storage, Geometry(view.dtype, view.sizes[1:], view.strides[1:]))


def _stack_of(row: Value, length: int, bound: int) -> Value:
    buffer, sizes = row.storage.buffer, (length, *row.view.sizes)
    bounds = bound, *(buffer.bounds or [0] * len(buffer.shape))
    whole = BufferType(buffer.dtype, (length, *buffer.shape), bounds if any(bounds) else ())
    return Value(Storage(whole), Geometry.dense(buffer.dtype, sizes, range(len(sizes))))


def _loop(
    body: Step, carried: int, stacks: int, given: Sequence[Value], results: Sequence[BufferType]
) -> Step:
    def run(arrays: Sequence[Array], scalars: Sequence[Array]) -> list[Array]:
        def iterate(at: Array, state: list[Array]) -> list[Array]:
            rows = (lax.dynamic_index_in_dim(x, at, 0, False) for x in arrays[carried:][:stacks])
            new, _ = body(*state[:carried], *rows, *arrays[carried + stacks :], *scalars[1:])
            pairs = zip(state[carried:], new[carried:], strict=True)
            return [*new[:carried], *(lax.dynamic_update_index_in_dim(*x, at, 0) for x in pairs)]

        types = zip(results[carried:], body.traced().jaxpr.outvars[carried:], strict=True)
        blanks = [jnp.zeros(buffer.shape, var.aval.dtype) for buffer, var in types]
        return lax.fori_loop(jnp.int32(0), scalars[0], iterate, [*arrays[:carried], *blanks])

    inputs = [stored(x.storage.buffer) for x in given]
    scalars = [joined_steps.WORD, *body.scalar_types]
    return dataclasses.replace(
        body,
        name="scan",
        digest=digest("scan", body.digest, carried, stacks, inputs, results),
        traced=functools.cache(functools.partial(trace_over, run, [body], inputs, scalars)),
        input_types=inputs,
        output_types=results,
        scalar_types=scalars,
        scalars_used=[True] * len(scalars),
    )
