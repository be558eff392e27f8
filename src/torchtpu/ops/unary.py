"""Elementary functions of one argument."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torchtpu.ops.elementwise import pointwise
from torchtpu.ops.numerics import is_exact
from torchtpu.ops.table import aten, lowering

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
    aten.lgamma: lax.lgamma,
    aten.log: lax.log,
    aten.log10: lambda x: lax.log(x) / math.log(10),
    aten.log1p: lax.log1p,
    aten.log2: lambda x: lax.log(x) / math.log(2),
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
    scale = 10.0 ** abs(decimals)
    return jnp.rint(x * scale) / scale if decimals >= 0 else jnp.rint(x / scale) * scale
