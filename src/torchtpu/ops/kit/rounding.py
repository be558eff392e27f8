"""Keeps a result's rounding when XLA compiles its op together with those that read it.

XLA computes a cheap result anew for each reader, and may merge it with what that reader does: a
product and a sum become one instruction, and log(exp(x)) becomes x. Readers would then disagree.
"""

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torchtpu.ops.kit.numerics import is_float
from torchtpu.runtime import jax_internals

_MERGED_WITH_READERS = {"div", "exp", "integer_pow", "mul", "pow", "rsqrt", "sqrt", "square"}
# (x + a) + b becomes x + (a + b), where both are constants.
_MERGED_IF_CONSTANT = {"add", "sub"}
# Only a fused multiply-add merges these. We know of none on a TPU, and the self-test looks for one.
_PRODUCTS = {"mul"}
_SEEN_THROUGH = {"broadcast_in_dim", "neg", "reshape", "squeeze", "transpose"}


def rounded(x: Array) -> Array:
    """The same numbers, behind a select that hides where they came from."""
    if not is_float(x.dtype):
        return x
    primitive, operands = jax_internals.origin(x)
    while primitive in _SEEN_THROUGH:
        primitive, operands = jax_internals.origin(operands[0])
    has_constant = primitive in _MERGED_IF_CONSTANT and any(map(_is_constant, operands))
    if primitive not in _MERGED_WITH_READERS and not has_constant:
        return x
    is_product = primitive in _PRODUCTS and not any(map(_is_constant, operands))
    guarded: Array = _rounded.bind(x, only_against_fma=is_product)
    return guarded


def _hidden(x: Array, **_: bool) -> Array:
    return lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)


def _on_tpu(x: Array, only_against_fma: bool) -> Array:
    return x if only_against_fma else _hidden(x)


_rounded = Primitive("rounded")
_rounded.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(_rounded, lambda grad, _, **__: [grad])
batching.defvectorized(_rounded)
mlir.register_lowering(_rounded, mlir.lower_fun(_hidden, multiple_results=False))
mlir.register_lowering(_rounded, mlir.lower_fun(_on_tpu, multiple_results=False), platform="tpu")


def left_open(x: Array) -> Array:
    """The same numbers, which `rounded` will pass over."""
    return lax.copy_p.bind(x)


def _is_constant(x: Array) -> bool:
    primitive, operands = jax_internals.origin(x)
    if primitive in ("broadcast_in_dim", "convert_element_type"):
        return _is_constant(operands[0])
    return jax_internals.is_constant(x)
