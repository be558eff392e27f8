"""Max pooling over uneven windows, adaptive or fractional, and unpooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.indices import checked
from torchtpu.ops.kit.numerics import cast, per_axis, widen
from torchtpu.ops.kit.table import aten, precondition, require
from torchtpu.ops.pooling import for_each_rank, plane_of, scatter_to_positions
from torchtpu.ops.resampling import adaptive_windows, pad_adaptive

Ints = Sequence[int]


def _max_over(x: Array, windows: Sequence[Any]) -> tuple[Array, Array]:
    """`windows` has the positions along each pooled axis, by plane (or for all), output and tap."""
    rank = len(windows)
    positions = jnp.zeros((1, 1, 1), np.int32)
    for size, along in zip(x.shape[-rank:], windows, strict=True):
        positions = positions[:, :, None, :, None] * size + along[:, None, :, None, :]
        positions = positions.reshape(len(positions), -1, math.prod(positions.shape[3:]))
    planes = x.reshape(-1, 1, math.prod(x.shape[-rank:]))
    values = jnp.take_along_axis(planes, positions, 2, mode="clip")
    peaks = values.max(2, keepdims=True)
    first_peak = jnp.where(values == peaks, positions, planes.shape[2]).min(2)
    last_nan = jnp.where(values != values, positions, -1).max(2)
    chosen = jnp.where(last_nan >= 0, last_nan, first_peak)
    if extents.is_padded(plane := plane_of(x, rank)):
        chosen = extents.positions(plane)[chosen]
    return peaks.reshape(context.result_shape()), chosen.reshape(context.result_shape())


def _adaptive_max(rank: int, x: Array, sizes: Ints) -> tuple[Array, Array]:
    windows = map(
        adaptive_windows, context.dims_of_array(x)[-rank:], context.result_shape()[-rank:]
    )
    return _max_over(x, [jnp.minimum(at, ends - 1).astype(np.int32)[None] for at, ends in windows])


def _fractional_max(
    rank: int, x: Array, kernel: Ints, sizes: Ints, samples: Array
) -> tuple[Array, Array]:
    samples = widen(samples[: len(x) if x.ndim == rank + 2 else 1]).reshape(-1, rank)
    samples = samples[:, ::-1] if rank == 2 else samples  # PyTorch has the width first in 2-D only.
    windows = []
    rows = zip(x.shape[-rank:], per_axis(kernel, rank), per_axis(sizes, rank), strict=True)
    for axis, (inputs, taps, outputs) in enumerate(rows):
        step, sample = (inputs - taps) / max(outputs - 1, 1), samples[:, axis, None]
        starts = cast((jnp.arange(outputs, dtype=sample.dtype) + sample) * step, np.int32)
        starts = (starts - cast(sample * step, np.int32)).at[:, -1].set(inputs - taps)
        windows.append(starts[:, :, None] + jnp.arange(taps, dtype=np.int32))
    return _max_over(x, windows)


def _max_backward(rank: int, grad: Array, x: Array, *rest: Any) -> Array:
    if grad.size == 0:
        return jnp.zeros_like(x)
    return cast(scatter_to_positions(rank, grad, x, rest[-1]), x.dtype)


def _unpool(rank: int, x: Array, positions: Array, *_: Ints) -> Array:
    shape = context.result_shape()
    planes = jnp.zeros((math.prod(shape[:-rank]), math.prod(shape[-rank:])), x.dtype)
    positions = checked(positions, planes.shape[1], what="max index").reshape(len(planes), -1)
    key = jnp.arange(len(planes), dtype=np.int32)[:, None], positions
    return planes.at[key].set(x.reshape(positions.shape), mode="drop").reshape(shape)


def _check_fractional(
    rank: int, x: torch.Tensor, kernel: Ints, sizes: Ints, samples: torch.Tensor
) -> None:
    name = f"fractional_max_pool{rank}d"
    require(x.dim() - rank in (1, 2), f"{name}: unexpected input size {list(x.shape)}")
    require(min(kernel) > 0, f"{name}: kernel size must be greater than zero")
    require(
        samples.dtype == x.dtype
        and samples.shape[1:] == (x.size(-rank - 1), rank)
        and len(samples) >= math.prod(x.shape[: -rank - 1]),
        f"{name}: _random_samples must have the input's dtype, and size (batch, channels, {rank})",
    )


for_each_rank("adaptive_max_pool{}d", _adaptive_max, pad_adaptive)
for_each_rank("adaptive_max_pool{}d_backward", _max_backward, pad_adaptive)
for_each_rank("fractional_max_pool{}d", _fractional_max)
for_each_rank("fractional_max_pool{}d_backward", _max_backward, use_meta=False)
for_each_rank("max_unpool{}d", _unpool)
for _rank in (2, 3):
    precondition(getattr(aten, f"fractional_max_pool{_rank}d"))(
        functools.partial(_check_fractional, _rank)
    )
