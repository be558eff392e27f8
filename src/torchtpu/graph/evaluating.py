"""Evaluates a jaxpr in parts, so that some of its equations can be replaced."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from torchtpu.runtime import jax_internals

Equation = Any


class Values(dict[Any, Any]):
    """By the jaxpr's variables."""

    def has(self, var: Any) -> bool:
        return isinstance(var, Literal) or var in self

    def read(self, var: Any) -> Any:
        dtype = var.aval.dtype
        return jnp.asarray(var.val, dtype) if isinstance(var, Literal) else self[var]

    def evaluate(self, equations: Sequence[Equation]) -> None:
        read = (var for e in equations for var in e.invars if not isinstance(var, Literal))
        inputs = [var for var in dict.fromkeys(read) if var in self]
        outputs = [var for equation in equations for var in equation.outvars]
        part = jax_internals.jaxpr_of([], inputs, outputs, equations)
        results = jax.core.eval_jaxpr(part, [], *map(self.__getitem__, inputs))
        self.update(zip(outputs, results, strict=True))


def only_reshapes(equation: Equation) -> bool:
    name = equation.primitive.name
    if name == "reshape":
        return equation.params["dimensions"] is None
    moves_nothing = name in ("broadcast_in_dim", "squeeze")
    return moves_nothing and equation.invars[0].aval.size == equation.outvars[0].aval.size
