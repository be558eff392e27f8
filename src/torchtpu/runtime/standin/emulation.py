"""Makes the stand-in multiply as a TPU's matrix unit does: in passes over bfloat16 pieces."""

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

# A pass multiplies piece i of one side by piece j of the other, for each i + j below this.
_PIECES = {lax.Precision.DEFAULT: 1, lax.Precision.HIGH: 2, lax.Precision.HIGHEST: 3}
_EMULATED = (np.float16, np.float32, np.complex64)

# One pass. It is the product itself, under a name that the rules below leave alone.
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


RULES = tuple(
    (product, functools.partial(_lower_product, product))
    for product in (lax.conv_general_dilated_p, lax.dot_general_p)
)
