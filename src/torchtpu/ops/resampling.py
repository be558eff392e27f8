"""Interpolation and adaptive average pooling: fixed linear maps, one along each spatial axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import DType, cast, is_float, math_dtype, widen
from torchtpu.ops.kit.padding import (
    Form,
    batch_length,
    pad_per_image,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require
from torchtpu.ops.pooling import for_each_rank

Ints = Sequence[int]


class _Taps(NamedTuple):
    """A sparse matrix. A dense product would spread one NaN or Inf over the whole axis."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, sources: np.ndarray, weights: Any, is_used: Any = True) -> "_Taps":
        """From a row of sources and weights for each target."""
        targets = np.arange(len(sources))[:, None]
        *columns, is_used = np.broadcast_arrays(targets, sources.astype(int), weights, is_used)
        return cls(*(column[is_used] for column in columns))

    def transposed(self) -> "_Taps":
        order = np.argsort(self.sources, kind="stable")
        return _Taps(self.sources[order], self.targets[order], self.weights[order])

    def apply(self, x: Array, axis: int, size: int) -> Array:
        if x.dtype == np.uint8 and (self.weights != 1).any():
            return self._apply_to_bytes(x, axis, size)
        counts = np.bincount(self.targets, minlength=size)
        is_used = np.arange(counts.max()) < counts[:, None]
        sources, weights = np.zeros(is_used.shape, np.int32), np.ones(is_used.shape)
        sources[is_used], weights[is_used] = self.sources, self.weights
        terms, trailing = _take(x, sources, axis), (..., *[None] * (x.ndim - axis - 1))
        if (weights != 1).any():
            terms = terms * weights.astype(x.dtype)[trailing]
        if not is_used.all():
            terms = jnp.where(is_used[trailing], terms, 0)
        return terms.sum(axis + 1, dtype=x.dtype)

    def _apply_to_bytes(self, x: Array, axis: int, size: int) -> Array:
        """In fixed point with weights of 16 bits, as image libraries and PyTorch do."""
        bits = max(n for n in range(23) if self.weights.max() * 2**n + 0.5 < 2**15)
        weights = np.trunc(self.weights * 2**bits + np.copysign(0.5, self.weights))
        sums = self._replace(weights=weights).apply(cast(x, np.int32), axis, size)
        return cast(((sums + (1 << bits - 1)) >> bits).clip(0, 255), np.uint8)


def _take(x: Array, sources: np.ndarray, axis: int) -> Array:
    """Whole-number ratios need no gather."""
    repeats = sources.size // x.shape[axis]
    if np.array_equal(sources.ravel(), np.arange(x.shape[axis]).repeat(repeats)):
        shape = (*x.shape[:axis], *sources.shape, *x.shape[axis + 1 :])
        return jnp.repeat(x, repeats, axis).reshape(shape)
    return jnp.take(x, sources, axis, mode="clip")


class _Axis(NamedTuple):
    """Coordinates are rounded in `dtype` as PyTorch's are, since that decides which taps count."""

    inputs: int
    outputs: int
    align_corners: bool
    scale: float | None
    dtype: DType

    @property
    def step(self) -> Any:
        if self.align_corners:
            return self.dtype.type(
                (self.inputs - 1) / (self.outputs - 1) if self.outputs > 1 else 0
            )
        return self.dtype.type(1 / self.scale if self.scale else self.inputs / self.outputs)

    def scaled(self, shift: float) -> np.ndarray:
        return self.step * (np.arange(self.outputs, dtype=self.dtype)[:, None] + shift)

    def coordinates(self) -> np.ndarray:
        return self.scaled(0) if self.align_corners else self.scaled(0.5) - 0.5


def _nearest(shift: float, axis: _Axis) -> _Taps:
    sources = axis._replace(dtype=np.dtype(np.float32)).scaled(shift)
    return _Taps.of(np.minimum(sources, axis.inputs - 1), 1)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(distance), 0)


def cubic(distance: Any, a: float = -0.75) -> Any:
    """Keys' kernel, for NumPy or JAX."""
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return near * (x <= 1) + far * ((x > 1) & (x < 2))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3)


def _interpolated(kernel: Callable[..., np.ndarray], radius: int, axis: _Axis) -> _Taps:
    at = axis.coordinates().clip(0 if radius == 1 else -1)
    sources = np.floor(at) + np.arange(1 - radius, 1 + radius)
    return _Taps.of(sources.clip(0, axis.inputs - 1), kernel(sources - at))


def _antialiased(kernel: Callable[..., np.ndarray], radius: int, axis: _Axis) -> _Taps:
    stretch, centers = max(axis.step, 1), axis.scaled(0.5)
    starts, ends = (
        (centers + side * radius * stretch + 0.5).astype(int).clip(0, axis.inputs)
        for side in (-1, 1)
    )
    sources = starts + np.arange((ends - starts).max())
    weights = kernel((sources - centers + 0.5) / stretch) * (sources < ends)
    totals = weights.sum(1, keepdims=True)
    return _Taps.of(sources, weights / np.where(totals == 0, 1, totals), sources < ends)


def adaptive_windows(inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """A row of positions for each window, and a column of the positions where they end."""
    index = np.arange(outputs)[:, None]
    starts, ends = index * inputs // outputs, -(-(index + 1) * inputs // outputs)
    return starts + np.arange((ends - starts).max()), ends


def _averaged(axis: _Axis) -> _Taps:
    sources, ends = adaptive_windows(axis.inputs, axis.outputs)
    return _Taps.of(sources, 1 / (ends - sources[:, :1]), sources < ends)


def _resample(
    taps_for: Callable[[_Axis], _Taps], is_backward: bool, x: Array, sizes: Ints, *options: Any
) -> Array:
    """`options` are `align_corners`, if the op has it, and a scale for each axis."""
    align_corners = len(options) > len(sizes) and options[0]
    scales = options[-len(sizes) :] or [None] * len(sizes)
    if x.size == 0:
        return jnp.zeros(context.result_shape(), x.dtype)
    if x.shape[-len(sizes) :] == tuple(sizes):
        return x  # Whatever the scales, as on CUDA.
    dtype = np.dtype(np.float64) if x.dtype == np.uint8 else math_dtype(x.dtype)
    for axis, size, scale in zip(range(x.ndim)[::-1], sizes[::-1], scales[::-1], strict=False):
        if size != x.shape[axis] or scale not in (None, 1):
            lengths = (size, x.shape[axis]) if is_backward else (x.shape[axis], size)
            taps = taps_for(_Axis(*lengths, align_corners, scale, dtype))
            x = (taps.transposed() if is_backward else taps).apply(widen(x), axis, size)
    return x


def _upsample(taps_for: Any, x: Array, sizes: Ints, *options: Any) -> Array:
    require(is_float(x.dtype) or x.dtype == np.uint8, f"upsample is not implemented for {x.dtype}")
    return _resample(taps_for, False, x, sizes, *options)


def _upsample_backward(taps_for: Any, grad: Array, _: Ints, shape: Ints, *options: Any) -> Array:
    return _resample(taps_for, True, grad, shape[2:], *options)


def _pad_upsample_backward(form: Form, grad: torch.Tensor, _: Ints, shape: Ints, *__: Any) -> None:
    pad_per_image(form, grad)
    form.replaced["input_size"] = lambda dims: [batch_length(len(grad), dims), *shape[1:]]


def _adaptive_average(rank: int, x: Array, sizes: Ints) -> Array:
    require(is_float(x.dtype), f"adaptive_avg_pool{rank}d is not implemented for {x.dtype}")
    return _resample(_averaged, False, x, context.result_shape()[-rank:])


def _adaptive_average_backward(rank: int, grad: Array, x: Array) -> Array:
    return _resample(_averaged, True, grad, x.shape[-rank:])


def _check_sizes(x: torch.Tensor, sizes: Ints, *_: object) -> None:
    require(
        min((*x.shape[2:], *sizes)) > 0,
        f"Input and output sizes should be greater than 0, but got {[*x.shape[2:]]} and {sizes}",
    )


_LINEAR = functools.partial(_interpolated, _triangle, 1)

for _name, _taps_for in {
    **{f"upsample_nearest{n}d": functools.partial(_nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    "upsample_linear1d": _LINEAR,
    "upsample_bilinear2d": _LINEAR,
    "upsample_trilinear3d": _LINEAR,
    "upsample_bicubic2d": functools.partial(_interpolated, cubic, 2),
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, _triangle, 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, functools.partial(cubic, a=-0.5), 2),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, _lanczos, 3),
}.items():
    _forward, _backward = (getattr(aten, _name + end).default for end in ("", "_backward"))
    precondition(_forward)(_check_sizes)
    lowering(_forward)(functools.partial(_upsample, _taps_for))
    lowering(_backward)(functools.partial(_upsample_backward, _taps_for))
    padding_rule(_forward)(pad_per_image)
    padding_rule(_backward)(_pad_upsample_backward)

for_each_rank("_adaptive_avg_pool{}d", _adaptive_average)
for_each_rank("_adaptive_avg_pool{}d_backward", _adaptive_average_backward)
