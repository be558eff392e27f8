"""The stand-in multiplies as a TPU does, in passes over bfloat16 pieces, and divides as badly."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from torchtpu.runtime import jax_internals
from torchtpu.runtime.platform import emulated_chip

# A pass multiplies piece i of one side by piece j of the other, for each i + j below this.
_PIECES = {lax.Precision.DEFAULT: 1, lax.Precision.HIGH: 2, lax.Precision.HIGHEST: 3}
_EMULATED = (np.float16, np.float32, np.complex64)

# One pass. It is the product or the division itself, under a name that the rules below leave alone.
_pass = Primitive("one_pass")
_pass.def_effectful_abstract_eval(lambda *avals, of, **rest: of.abstract_eval(*avals, **rest))


def _lower_unchanged(context: Any, *operands: Any, of: Primitive, **parameters: Any) -> Any:
    (platform,) = context.module_context.platforms
    return jax_internals.own_lowering(of, platform)(context, *operands, **parameters)


mlir.register_lowering(_pass, _lower_unchanged)


def _pieces(x: Array, count: int) -> list[Array]:
    """Each is what the ones before it left over, rounded to bfloat16."""
    pieces, rest = [], x.astype(np.float32)
    for _ in range(count):
        pieces.append(lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest = rest - pieces[-1]
    return pieces


def _in_passes(multiply: Callable[..., Array], count: int, x: Array, y: Array) -> Array:
    if jnp.iscomplexobj(x):
        real = functools.partial(_in_passes, multiply, count)
        imaginary = real(x.real, y.imag) + real(x.imag, y.real)
        return lax.complex(real(x.real, y.real) - real(x.imag, y.imag), imaginary)
    xs, ys = _pieces(x, count), _pieces(y, count)
    passes = [multiply(xs[i], ys[n - i]) for n in reversed(range(count)) for i in range(n + 1)]
    # What an infinity leaves over is a NaN.
    return jnp.where(jnp.isfinite(passes[-1]), functools.reduce(operator.add, passes), passes[-1])


def _lower_product(product: Primitive, context: Any, *operands: Any, **parameters: Any) -> Any:
    precision = parameters["precision"] or (lax.Precision.DEFAULT,)
    if context.avals_in[0].dtype not in _EMULATED or not isinstance(precision, tuple):
        return _lower_unchanged(context, *operands, of=product, **parameters)
    parameters["precision"] = (lax.Precision.HIGHEST,) * 2
    parameters["preferred_element_type"] = np.dtype(np.float32)
    multiply = functools.partial(_pass.bind, of=product, **parameters)

    def emulated(x: Array, y: Array) -> Array:
        return _in_passes(multiply, _PIECES[precision[0]], x, y).astype(context.avals_out[0].dtype)

    return mlir.lower_fun(emulated, multiple_results=False)(context, *operands)


def _roughly_divided(x: Array, y: Array) -> Array:
    """By a reciprocal whose error lies anywhere within the chip's bound. We know only that."""
    chip = emulated_chip()
    assert chip
    fraction = lax.bitcast_convert_type(y, np.uint32) << 9
    scattered = lax.bitcast_convert_type(fraction * np.uint32(2654435761), np.int32)
    error = scattered.astype(np.float32) * np.float32((chip.reciprocal_error - 0.5) * 2.0**-55)
    reciprocal = _pass.bind(jnp.ones_like(y), y, of=lax.div_p)
    rough = x * (reciprocal + reciprocal * error)
    is_usual = jnp.isfinite(rough) & (rough != 0)
    return jnp.where(is_usual, rough, _pass.bind(x, y, of=lax.div_p))


def _lower_quotient(context: Any, *operands: Any) -> Any:
    if context.avals_out[0].dtype != np.float32:
        return _lower_unchanged(context, *operands, of=lax.div_p)
    return mlir.lower_fun(_roughly_divided, multiple_results=False)(context, *operands)


RULES = (
    (lax.conv_general_dilated_p, functools.partial(_lower_product, lax.conv_general_dilated_p)),
    (lax.dot_general_p, functools.partial(_lower_product, lax.dot_general_p)),
    (lax.div_p, _lower_quotient),
)
