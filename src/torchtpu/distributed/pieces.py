"""Runs a program in pieces, cut at its collectives. A chip needs its peers' code to be its own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from torchtpu.distributed import exchanges, nodes, programs
from torchtpu.distributed.channel import channel_for
from torchtpu.distributed.payloads import Payload
from torchtpu.programs import reasons, replicas
from torchtpu.runtime import client, compiler, jax_internals
from torchtpu.runtime.digest import digest

_tell = functools.partial(reasons.tell_plainly, "a piece", "the ranks' programs differ")


class _Piece(NamedTuple):
    executable: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # The inputs that no later piece reads.
    finished: Sequence[Any]


class Pieces:
    def __init__(
        self,
        name: int,
        function: Callable[..., list[Array]],
        arguments: Sequence[jax.ShapeDtypeStruct],
        donated: Sequence[int],
        timeout: float,
    ) -> None:
        def copying(*given: Array) -> list[Array]:  # So that each result comes from the last piece.
            return [*map(jax.lax.copy_p.bind, function(*given))]

        with client.pinned_settings():
            closed = jax.make_jaxpr(copying)(*arguments)
        jaxpr = closed.jaxpr
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        self._inputs, self._outputs, self._pieces = jaxpr.invars, jaxpr.outvars, list[_Piece]()
        kept = {*jaxpr.invars} - {jaxpr.invars[position] for position in donated}
        needed = dict.fromkeys(jaxpr.outvars)
        # A collective is equal only to itself.
        runs = itertools.groupby(jaxpr.eqns, lambda e: e.primitive is nodes.PRIMITIVE and id(e))
        for collective, equations in reversed([(key, [*run]) for key, run in runs]):
            made = dict.fromkeys(var for equation in equations for var in equation.outvars)
            read = (var for e in equations for var in e.invars if not isinstance(var, Literal))
            inputs = [
                var for var in dict.fromkeys(read) if var not in made and var not in constants
            ]
            outputs = [var for var in made if var in needed]
            finished = [var for var in inputs if var not in needed]
            needed |= dict.fromkeys(inputs)
            if collective:
                ranks, outputs = equations[0].params["ranks"], [None, *made]
                parts = (
                    channel_for(ranks, timeout).devices,
                    equations[0].params["payload"],
                    len(ranks),
                )
                executable = programs.compiled(_unguarded, *parts).executable
            elif outputs:
                own = [var for var in finished if var not in kept]
                lower = functools.partial(_lower, equations, constants, inputs, outputs, own)
                key = digest(name, len(self._pieces))
                executable = replicas.executable(key, lower, [client.device()], _tell)
            if outputs:
                self._pieces.insert(0, _Piece(executable, inputs, outputs, finished))

    def __call__(self, arguments: list[Array]) -> list[Array]:
        values = dict(zip(self._inputs, arguments, strict=True))
        for executable, inputs, outputs, finished in self._pieces:
            results = jax_internals.launch_in_order(executable, [values[var] for var in inputs])
            values.update(zip(outputs, results, strict=True))
            for var in finished:
                del values[var]
        return [values[var] for var in self._outputs]


def _unguarded(payload: Payload, count: int) -> programs.Function:
    """The ranks have agreed on the whole program's collectives."""

    def run(x: Array) -> tuple[Array, Array]:
        return jnp.ones((), bool), payload.apply(x, exchanges.one_group(count))

    return programs.Function(run, [payload.argument])


def _lower(
    equations: Sequence[Any],
    constants: dict[Any, Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    own: Sequence[Any],
    device: Any,
) -> compiler.Lowered:
    def type_of(var: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)

    # JAX warns of a donation that no result can use.
    spare, donated = [*map(type_of, outputs)], []
    for position, var in enumerate(inputs):
        if var in own and type_of(var) in spare:
            spare.remove(type_of(var))
            donated.append(position)
    jaxpr = jax_internals.jaxpr_of([*constants], inputs, outputs, equations)

    def piece(*arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, [*constants.values()], *arrays)

    return compiler.lower(piece, [*map(type_of, inputs)], donated, device)
