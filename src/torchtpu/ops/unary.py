"""Elementary functions of one argument."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.elementwise import divide_exactly, pointwise
from torchtpu.ops.kit.numerics import Scalar, cast, is_complex, is_exact, widen
from torchtpu.ops.kit.table import aten, lowering

for _op, _function in {
    aten.acos: jnp.arccos,
    aten.acosh: jnp.arccosh,
    aten.asin: lax.asin,
    aten.asinh: lax.asinh,
    aten.atan: lax.atan,
    aten.atanh: lax.atanh,
    aten.ceil: jnp.ceil,
    aten.cos: lax.cos,
    aten.cosh: lax.cosh,
    aten.erf: lax.erf,
    aten.erfc: lax.erfc,
    aten.erfinv: lax.erf_inv,
    aten.exp: lax.exp,
    aten.exp2: lambda x: jnp.power(2, x),  # XLA's exp2 is inexact even at whole numbers.
    aten.expm1: lax.expm1,
    aten.floor: jnp.floor,
    aten.frac: lambda x: x - jnp.trunc(x),
    aten.log: lax.log,
    aten.log1p: lax.log1p,
    aten.reciprocal: jnp.reciprocal,
    aten.rsqrt: lax.rsqrt,
    aten.sigmoid: lax.logistic,
    aten.sin: lax.sin,
    aten.sinh: lax.sinh,
    aten.sqrt: lax.sqrt,
    aten.tan: lax.tan,
    aten.tanh: lax.tanh,
    aten.trunc: jnp.trunc,
    aten._conj_physical: jnp.conj,
}.items():
    pointwise(_op)(_function)

lowering(aten.abs)(jnp.abs)


@pointwise(aten.round)
def round_to(x: Array, decimals: int = 0) -> Array:
    if is_exact(x.dtype):
        return x
    if decimals == 0:
        return jnp.rint(x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return divide_exactly(jnp.rint(x * scale), scale)
    return jnp.rint(divide_exactly(x, scale)) * scale


@pointwise(aten.log2)
def log2(x: Array) -> Array:
    """Exact at powers of two, since its floor and ceiling often count bits."""
    if is_complex(x.dtype):
        return lax.log(x) / math.log(2)
    mantissa, exponent = jnp.frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    near_one = jnp.where(is_low, 2 * mantissa, mantissa)
    return cast(exponent - is_low, x.dtype) + lax.log(near_one) / math.log(2)


@pointwise(aten.log10)
def log10(x: Array) -> Array:
    """Exact at powers of ten."""
    result = lax.log(x) / math.log(10)
    if is_complex(x.dtype):
        return result
    return jnp.where(jnp.power(10, jnp.rint(result)) == x, jnp.rint(result), result)


@lowering(aten.frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(widen(x))


@lowering(aten.angle)
def angle(x: Array) -> Array:
    if is_complex(x.dtype):
        return lax.atan2(lax.imag(x), lax.real(x))
    x = cast(x, context.result_dtype())
    return jnp.where(jnp.isnan(x), x, cast(x < 0, x.dtype) * math.pi)


@lowering(aten.nan_to_num, operands=["nan", "posinf", "neginf"])
def nan_to_num(x: Array, nan: Scalar, posinf: Scalar, neginf: Scalar) -> Array:
    if is_exact(x.dtype):
        return x
    if is_complex(x.dtype):
        return lax.complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    limits, result = jnp.finfo(x.dtype), x
    for is_replaced, given, default in (
        (jnp.isnan(x), nan, 0),
        (x == np.inf, posinf, limits.max),
        (x == -np.inf, neginf, limits.min),
    ):
        result = jnp.where(is_replaced, cast(default if given is None else given, x.dtype), result)
    return result
