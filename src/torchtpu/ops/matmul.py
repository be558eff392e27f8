"""Matrix products."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.arithmetic import scaled
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import DType, Scalar, cast, math_dtype
from torchtpu.ops.kit.padding import (
    Form,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require
from torchtpu.ops.kit.tpu_variants import by_platform

_SCALES = {"special_values": {"alpha": [0, 1], "beta": [0, 1]}}


def contract(x: Array, y: Array, dimensions: lax.DotDimensionNumbers) -> Array:
    """Narrow floats accumulate in float32, and the result stays so."""
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=dimensions,
        precision=context.precision(x.dtype),
        preferred_element_type=math_dtype(x.dtype),
    )
    if x.dtype in (np.int64, np.uint64):
        return by_platform(product, functools.partial(summed_products, dimensions), x, y)
    return product(x, y)


def summed_products(dimensions: lax.DotDimensionNumbers, x: Array, y: Array) -> Array:
    """`dot_general` without the matrix unit, which has no 64-bit integers."""
    (x_summed, y_summed), (x_batch, y_batch) = dimensions

    def arranged(z: Array, batch: Sequence[int], summed: Sequence[int]) -> Array:
        free = [axis for axis in range(z.ndim) if axis not in (*batch, *summed)]
        return z.transpose(*batch, *free, *summed)

    x, y = arranged(x, x_batch, x_summed), arranged(y, y_batch, y_summed)
    first_free, count = len(x_batch), len(x_summed)
    x_end, y_free = x.ndim - count, y.ndim - count - first_free
    x = jnp.expand_dims(x, range(x_end, x_end + y_free))
    y = jnp.expand_dims(y, range(first_free, x_end))
    return (x * y).sum(range(-count, 0), dtype=x.dtype)


@lowering(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(x: Array, y: Array, out_dtype: DType = None) -> Array:
    batch = tuple(range(x.ndim - 2))
    x_axis, y_axis = x.ndim - 1, len(batch)
    # XLA would copy a transposed weight to multiply it by one row. Two transposes cancel.
    if context.is_transposed(y):
        y, y_axis = y.mT, y_axis + 1
    return contract(x, y, (((x_axis,), (y_axis,)), (batch, batch)))


@padding_rule(aten.mm, aten.bmm, aten.mv, aten.dot, aten._int_mm)
def _pad_matmul(form: Form, x: torch.Tensor, y: torch.Tensor, *_: Any) -> None:
    form.label(x, "bmk", 0, over="k")
    form.label(y, "bkn" if y.dim() > 1 else "k", 0, over="k")
    form.results = ["bmn" if y.dim() > 1 else "m"]


@lowering(aten.vdot)
def vdot(x: Array, y: Array) -> Array:
    return matmul(jnp.conj(x), y)


def _ignores(factor: Scalar) -> bool:
    """As in BLAS, a factor of 0 drops its term, even the NaNs."""
    return not isinstance(factor, Array) and factor == 0


def _plus(bias: Array, product: Array, beta: Scalar, alpha: Scalar) -> Array:
    sizes = zip(bias.shape[::-1], product.shape[::-1], strict=False)
    require(
        bias.ndim <= product.ndim and all(given in (1, wanted) for given, wanted in sizes),
        f"The input of size {list(bias.shape)} cannot be expanded to {list(product.shape)}",
    )
    product = jnp.zeros_like(product) if _ignores(alpha) else scaled(product, alpha)
    return product if _ignores(beta) else product + scaled(cast(bias, product.dtype), beta)


@lowering(aten.addmm, aten.baddbmm, aten.addmv, **_SCALES)
def add_matmul(
    bias: Array, x: Array, y: Array, out_dtype: DType = None, *, beta: Scalar, alpha: Scalar
) -> Array:
    return _plus(bias, matmul(x, y), beta, alpha)


@padding_rule(aten.addmm, aten.baddbmm, aten.addmv)
def _pad_add_matmul(
    form: Form, bias: torch.Tensor, x: torch.Tensor, y: torch.Tensor, *_: Any, **__: Any
) -> None:
    _pad_matmul(form, x, y)
    form.label(bias, form.results[0])


@lowering(aten.addbmm, **_SCALES)
def add_summed_matmuls(bias: Array, x: Array, y: Array, beta: Scalar, alpha: Scalar) -> Array:
    return _plus(bias, contract(x, y, (((0, 2), (0, 1)), ((), ()))), beta, alpha)


@lowering(aten.addr, special_values={"alpha": [1], "beta": [0, 1]})
def add_outer(bias: Array, x: Array, y: Array, beta: Scalar, alpha: Scalar) -> Array:
    dtype = math_dtype(context.result_dtype())
    return _plus(bias, jnp.outer(cast(x, dtype), cast(y, dtype)), beta, alpha)


@lowering(aten._int_mm)
def int8_matmul(x: Array, y: Array) -> Array:
    return lax.dot(x, y, preferred_element_type=jnp.int32)


@precondition(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
@precondition(aten.addmm.default, aten.baddbmm.default, aten.addmv, aten.addbmm)
def _same_dtypes(*operands: torch.Tensor, **_: object) -> None:
    dtypes = [operand.dtype for operand in operands]
    require(
        len(set(dtypes)) == 1,
        "The operands of a matrix product must have the same dtype, but got "
        f"{' and '.join(map(str, dtypes))}. Convert them with .to().",
    )
    require(dtypes[0] != torch.bool, "Matrix products are not implemented for 'Bool'.")
