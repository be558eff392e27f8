"""Factories for ops that work element by element."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import Scalar, cast, is_float, math_dtype
from torchtpu.ops.kit.padding import (
    pad_elementwise,
    padding_rule,
)
from torchtpu.ops.kit.table import Op, lowering
from torchtpu.ops.kit.tpu_variants import by_platform

Function = Callable[..., Array]

# Below this, parts of a remainder would be flushed to zero.
_SMALLEST_CORRECTED = 2.0**-90


def pointwise(*ops: Op, **options: Any) -> Callable[[Function], Function]:
    """Register a function whose positional numbers and arrays come in the dtype to compute in."""
    padding_rule(*ops)(pad_elementwise)  # PyTorch does not tag all of these as pointwise.

    def register(function: Function) -> Function:
        @lowering(*ops, **options)
        @functools.wraps(function)
        def lowered(*args: Any, **kwargs: Any) -> Array:
            dtype = math_dtype(context.result_dtype())
            is_numeric = (Array, int, float, complex)
            args = tuple(cast(x, dtype) if isinstance(x, is_numeric) else x for x in args)
            return jnp.broadcast_to(function(*args, **kwargs), context.result_shape())

        return function

    return register


def predicate(op: Op, function: Function) -> None:
    """Register a function that sees its arguments in their common dtype."""
    padding_rule(op)(pad_elementwise)

    @lowering(op)
    def lowered(*args: Any) -> Array:
        dtype = context.promoted_dtype(len(args))
        return function(*(cast(x, dtype) for x in args))


def divide(x: Array, y: Scalar) -> Array:
    """One division, which on all but a TPU is correctly rounded.

    XLA would multiply by the reciprocal of a constant or broadcast divisor, and merge a chain of
    divisions, so that 49 / 49 could come out below 1. A select on each side hides those patterns.
    """
    x, y = jnp.broadcast_arrays(x, cast(y, x.dtype))
    if is_float(x.dtype):
        x, y = (jnp.where(jnp.isnan(x), np.nan, side) for side in (x, y))
    return lax.div(x, y)


def divide_exactly(x: Array, y: Scalar) -> Array:
    """On a TPU too. There the quotient of 41 and 41 may lie below 1, and be truncated to 0."""
    if x.dtype != np.float32:
        return divide(x, y)
    quotient: Array = by_platform(divide, _corrected, *jnp.broadcast_arrays(x, cast(y, x.dtype)))
    return quotient


def _corrected(x: Array, y: Array) -> Array:
    """A product of two halves is exact, and so the remainder nearly is."""

    def halves(z: Array) -> tuple[Array, Array]:
        high = (z.view(np.uint32) & np.uint32(0xFFFFF000)).view(np.float32)
        return high, z - high

    quotient, rest = divide(x, y), x
    for left, right in itertools.product(halves(quotient), halves(y)):
        rest -= left * right
    better = quotient + rest / y
    is_in_range = jnp.isfinite(better) & (jnp.minimum(abs(x), abs(y)) > _SMALLEST_CORRECTED)
    return jnp.where(is_in_range & (abs(quotient) > _SMALLEST_CORRECTED), better, quotient)
