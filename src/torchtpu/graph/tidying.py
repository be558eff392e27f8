"""Removes the seams between a program's ops before it is lowered.

Each op reshapes its buffers to its tensors' shapes and back, and makes its own copy of a mask or a
constant. XLA would clear all that away too, but only after JAX has lowered it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from torchtpu.graph.evaluating import Equation, only_reshapes

# None of these rounds or has an effect, so one result can stand for another of the same operands.
_SHARED = {
    *("and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "select_n", "reduce_and"),
    *("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose"),
    *("bitcast_convert_type", "convert_element_type"),
}
# Anything larger is cheaper to make again than to keep.
_MOST_SHARED_ELEMENTS = 2**16


def tidied(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def run(*arguments: Array) -> list[Array]:
        closed = jax.make_jaxpr(function)(*arguments)
        folder, jaxpr = _Folder(), closed.jaxpr
        equations = [kept for equation in jaxpr.eqns if (kept := folder.fold(equation))]
        results = [*map(folder.resolve, jaxpr.outvars)]
        jaxpr = jaxpr.replace(eqns=_live(equations, results), outvars=results)
        return list(jax.core.eval_jaxpr(jaxpr, closed.consts, *arguments))

    return run


class _Folder:
    def __init__(self) -> None:
        self._aliases: dict[Any, Any] = {}
        self._makers: dict[Any, Equation] = {}
        self._known: dict[Any, Any] = {}

    def resolve(self, var: Any) -> Any:
        return var if isinstance(var, Literal) else self._aliases.get(var, var)

    def fold(self, equation: Equation) -> Equation | None:
        """What takes its place, or None if its result exists already."""
        equation = equation.replace(invars=[*map(self.resolve, equation.invars)])
        if equation.primitive.name not in _SHARED:
            return equation
        (result,) = equation.outvars
        equation = self._merged(equation)
        if _changes_nothing(equation):
            self._aliases[result] = equation.invars[0]
            return None
        if result.aval.size <= _MOST_SHARED_ELEMENTS:
            key = equation.primitive, repr(equation.params), *map(_name_of, equation.invars)
            if (first := self._known.setdefault(key, result)) is not result:
                self._aliases[result] = first
                return None
        self._makers[result] = equation
        return equation

    def _merged(self, equation: Equation) -> Equation:
        """Two reshapes are one, and so are two transposes."""
        operand = equation.invars[0] if equation.invars else None
        earlier = None if isinstance(operand, Literal) else self._makers.get(operand)
        if earlier is None:
            return equation
        if only_reshapes(equation) and only_reshapes(earlier):
            params = {"new_sizes": equation.outvars[0].aval.shape, "dimensions": None}
            params["sharding"] = None
            return equation.replace(primitive=lax.reshape_p, invars=earlier.invars, params=params)
        if equation.primitive is earlier.primitive is lax.transpose_p:
            first, second = earlier.params["permutation"], equation.params["permutation"]
            order = tuple(first[axis] for axis in second)
            return equation.replace(invars=earlier.invars, params={"permutation": order})
        return equation


def _changes_nothing(equation: Equation) -> bool:
    order = equation.params.get("permutation")
    is_in_order = only_reshapes(equation) or (order is not None and [*order] == sorted(order))
    if not is_in_order or isinstance(equation.invars[0], Literal):
        return False
    return bool(equation.invars[0].aval == equation.outvars[0].aval)


def _name_of(var: Any) -> Any:
    return (var.aval, np.asarray(var.val).tobytes()) if isinstance(var, Literal) else var


def _live(equations: Sequence[Equation], results: Sequence[Any]) -> list[Equation]:
    """An unread collective stays, since other ranks take part in it."""
    read, kept = {*map(id, results)}, []
    for equation in reversed(equations):
        if equation.primitive.name not in _SHARED or id(equation.outvars[0]) in read:
            read.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]
