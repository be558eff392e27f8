"""Ops that make a tensor out of numbers. PyTorch composes `zeros`, `full` and the like of these."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import DType, Scalar, cast, is_exact, math_dtype
from torchtpu.ops.kit.padding import (
    Form,
    pad_elementwise,
    padding_rule,
)
from torchtpu.ops.kit.table import Unsupported, aten, lowering, precondition, require, stepwise


@lowering(aten.fill, in_range=["value"])
def fill(x: Array, value: Scalar) -> Array:
    return jnp.broadcast_to(cast(value, x.dtype), x.shape)


@lowering(aten.zero)
def zero(x: Array) -> Array:
    return jnp.zeros_like(x)


padding_rule(aten.fill, aten.zero)(pad_elementwise)


@precondition(aten.fill.Tensor)
def _check_fill(x: torch.Tensor, value: torch.Tensor) -> None:
    require(
        value.dim() == 0,
        "fill_ only supports 0-dimension value tensor but got tensor with "
        f"{value.dim()} dimensions.",
    )


@precondition(aten.fill.Scalar, aten.index_fill.int_Scalar, aten.scatter.value)
def _check_is_real(x: torch.Tensor, *rest: object) -> None:
    value = rest[-1]
    require(
        x.is_complex() or x.dtype == torch.bool or not (isinstance(value, complex) and value.imag),
        f"value cannot be converted to type {x.dtype} without overflow",
    )


def _has_moving_bounds(start: float, end: float, step: float, **options: Any) -> bool:
    """On the meta device it is part of a decomposition, whose numbers are fixed anyway."""
    dtype, device = options.get("dtype"), options.get("device")
    is_whole = all(isinstance(number, int) for number in (start, end, step))
    is_plain = is_whole or dtype is None or dtype.is_floating_point
    has_fractions = any(isinstance(n, float) and not n.is_integer() for n in (end, step))
    return (start != 0 or has_fractions) and is_plain and getattr(device, "type", None) == "tpu"


@stepwise(aten.arange.start_step, when=_has_moving_bounds)
def _shifted_arange(
    start: float, end: float, step: float, dtype: torch.dtype | None = None, **_: object
) -> torch.Tensor:
    """Bounds decide the shape, so they are in the cache key. A start or a fraction need not be."""
    require(step != 0, "step must be nonzero")
    require(math.isfinite(start) and math.isfinite(end), f"unsupported range: {start} -> {end}")
    require((end - start) * step >= 0, "upper bound and lower bound inconsistent with step sign")
    if all(isinstance(number, int) for number in (start, end, step)):
        return (torch.arange(0, end - start, step, device="tpu") + start).to(dtype or torch.int64)
    dtype = dtype or torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    counted = torch.arange(math.ceil((end - start) / step), dtype=wide, device="tpu")
    return (counted * step + start).to(dtype)


@lowering(aten.arange.start_step, aten.range.step, static=["start", "end", "step"])
def arange(start: float, end: float, step: float, dtype: DType = None) -> Array:
    result = math_dtype(context.result_dtype())
    (length,) = context.result_shape()
    reach = abs(start) + abs(step) * length
    if is_exact(result) or (start == int(start) and step == int(step) and reach < 2**63):
        counted = lax.iota(np.int32 if reach < 2**31 else np.int64, length)
        return cast(int(start) + int(step) * counted, result)
    return start + step * lax.iota(result, length)


@padding_rule(aten.arange.start_step)
def _pad_arange(form: Form, start: Any, end: Any, step: Any, **_: Any) -> None:
    if not all(isinstance(number, int | float) for number in (start, end, step)):
        raise Unsupported("its bounds are not real numbers")
    is_whole = all(isinstance(number, int) for number in (start, end, step))
    form.sizes["n"] = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    form.results = ["n"]
    form.replaced["end"] = lambda _: start


def _spaced(start: Scalar, end: Scalar, steps: int) -> Array:
    """Each half counts from its own end, so that both ends are exact."""
    result = context.result_dtype()
    dtype = np.float64 if is_exact(result) else math_dtype(result)
    start, end = cast(start, dtype), cast(end, dtype)
    if steps == 1:
        return start[None]
    # XLA would multiply by a constant's reciprocal, which misses whole numbers.
    step = (end - start) / lax.optimization_barrier(cast(steps - 1, dtype))
    counted = lax.iota(np.int32, steps)
    from_start, from_end = cast(counted, dtype), cast(steps - 1 - counted, dtype)
    return jnp.where(counted < steps // 2, start + step * from_start, end - step * from_end)


@lowering(aten.linspace, in_range=["start", "end"])
def linspace(start: Scalar, end: Scalar, steps: int, dtype: DType) -> Array:
    if is_exact(result := context.result_dtype()):
        start, end = cast(start, result), cast(end, result)
    return _spaced(start, end, steps)


@lowering(aten.logspace, operands=["base"])
def logspace(start: Scalar, end: Scalar, steps: int, base: Scalar, dtype: DType) -> Array:
    exponents = linspace(start, end, steps, dtype)
    return jnp.power(cast(base, exponents.dtype), exponents)


@lowering(aten.kaiser_window, operands=["beta"])
def kaiser_window(
    length: int, periodic: bool = True, beta: Scalar = 12.0, *, dtype: DType
) -> Array:
    """PyTorch's own composite reaches for a kernel that only its built-in devices have."""
    require(length >= 0, f"kaiser_window requires non-negative window_length, got {length}")
    if length == 1:
        return jnp.ones(1, context.result_dtype())
    position = _spaced(-1, 1, length + periodic)[:length]
    beta = jnp.abs(cast(beta, position.dtype))
    inner = beta * jnp.sqrt(1 - position * position)
    return lax.bessel_i0e(inner) / lax.bessel_i0e(beta) * jnp.exp(inner - beta)


@lowering(aten.tril_indices)
def tril_indices(rows: int, columns: int, offset: int, dtype: DType) -> Array:
    is_lower = jnp.tri(rows, columns, offset, bool)
    return jnp.stack(jnp.nonzero(is_lower, size=context.result_shape()[1]))


@lowering(aten.triu_indices)
def triu_indices(rows: int, columns: int, offset: int, dtype: DType) -> Array:
    is_upper = ~jnp.tri(rows, columns, offset - 1, bool)
    return jnp.stack(jnp.nonzero(is_upper, size=context.result_shape()[1]))
