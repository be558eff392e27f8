"""Random numbers, from a counter-based generator."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torchtpu.ops import context
from torchtpu.ops.numerics import Scalar, cast, is_complex, math_dtype, widen
from torchtpu.ops.table import aten, lowering


def unit_interval(x: Array) -> Array:
    """Uniform in [0, 1), with the shape of `x`, and at least float32."""
    return jax.random.uniform(
        context.random_key(), x.shape, np.float64 if x.dtype == np.float64 else np.float32
    )


@lowering(aten.uniform, operands=["from", "to"])
def uniform(x: Array, low: Scalar, high: Scalar) -> Array:
    if is_complex(x.dtype):
        return jax.lax.complex(uniform(x.real, low, high), uniform(x.imag, low, high))
    drawn = unit_interval(x)
    drawn = cast(cast(low, drawn.dtype) + drawn * cast(high - low, drawn.dtype), x.dtype)
    return jnp.where(drawn == cast(high, x.dtype), cast(low, x.dtype), drawn)  # Rounded up.


@lowering(aten.normal_.default, operands=["mean", "std"])
@lowering(aten.normal_functional.default, operands=["mean", "std"])
def normal(x: Array, mean: Scalar, std: Scalar) -> Array:
    dtype = math_dtype(x.dtype)
    return cast(mean, dtype) + cast(std, dtype) * jax.random.normal(
        context.random_key(), x.shape, dtype
    )


@lowering(aten.bernoulli_.float, aten.bernoulli.p, operands=["p"])
def bernoulli(x: Array, p: Scalar) -> Array:
    return unit_interval(x) < p


@lowering(aten.native_dropout, operands=["p"])
def dropout(x: Array, p: Scalar, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = unit_interval(x) >= p
    return widen(x) * kept * cast(
        jnp.where(p == 1, 0, 1 / (1 - jnp.asarray(p))), widen(x).dtype
    ), kept


@lowering(aten.native_dropout_backward, operands=["scale"])
def dropout_backward(grad: Array, kept: Array, scale: Scalar) -> Array:
    return widen(grad) * kept * cast(scale, widen(grad).dtype)
