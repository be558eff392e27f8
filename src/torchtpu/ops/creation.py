"""Ops that make a tensor out of numbers. PyTorch composes `zeros`, `full` and the like of these."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops import context
from torchtpu.ops.numerics import DType, Scalar, cast, is_exact, math_dtype
from torchtpu.ops.table import aten, lowering, precondition, require, stepwise


@lowering(aten.fill, in_range=["value"])
def fill(x: Array, value: Scalar) -> Array:
    return jnp.broadcast_to(cast(value, x.dtype), x.shape)


@lowering(aten.zero)
def zero(x: Array) -> Array:
    return jnp.zeros_like(x)


@precondition(aten.fill.Tensor)
def _check_fill(x: torch.Tensor, value: torch.Tensor) -> None:
    require(
        value.dim() == 0,
        f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions.",
    )


def _starts_elsewhere(start: float, end: float, step: float, **_: object) -> bool:
    return isinstance(start, int) and isinstance(end, int) and start != 0


@stepwise(aten.arange.start_step, when=_starts_elsewhere)
def _shifted_arange(start: int, end: int, step: float, **options: object) -> torch.Tensor:
    """Bounds decide the shape, so they are in the cache key. A moving start need not be."""
    dtype = options.get("dtype")
    exact = torch.arange(
        0, end - start, step, device="tpu", dtype=None if isinstance(step, int) else torch.float64
    )
    wanted = dtype or (torch.int64 if isinstance(step, int) else torch.get_default_dtype())
    return (exact + start).to(wanted)  # type: ignore[call-overload]


@lowering(aten.arange.start_step, static=["start", "end", "step"])
def arange(start: float, end: float, step: float, dtype: DType = None) -> Array:
    result = context.result_dtype()
    (length,) = context.result_shape()
    if is_exact(result):
        return int(start) + int(step) * lax.iota(np.int64, length)
    if float(start).is_integer() and float(step).is_integer():
        return cast(int(start) + int(step) * lax.iota(np.int64, length), math_dtype(result))
    return start + step * lax.iota(np.float64, length)
