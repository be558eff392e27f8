"""Interpolation and adaptive average pooling: fixed linear maps, one along each spatial axis."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.numerics import DType, cast, is_float, math_dtype, widen
from torchtpu.ops.kit.padding import (
    Form,
    Label,
    Layouts,
    batch_length,
    pad_per_image,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require
from torchtpu.ops.pooling import for_each_rank

Ints = Sequence[int]
# For each target, a row of sources, their weights, and whether each counts.
_Rows = tuple[Any, Any, Any]


class _Taps(NamedTuple):
    """A sparse matrix. A dense product would spread one NaN or Inf over the whole axis."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, sources: np.ndarray, weights: Any, is_used: Any) -> "_Taps":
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
    """Coordinates are rounded in `dtype` as PyTorch's are, since that decides which taps count.

    They are NumPy's arrays, or JAX's where a dimension is padded.
    """

    source: Dim
    target: Dim
    align_corners: bool
    scale: float | None
    dtype: DType

    @property
    def inputs(self) -> Any:
        return extents.size_of(self.source)

    @property
    def outputs(self) -> Any:
        return extents.size_of(self.target)

    @property
    def step(self) -> Any:
        one = np.float64(1)  # A TPU's float32 quotients are not rounded as the host's are.
        if self.align_corners:
            step = one * (self.inputs - 1) / (self.outputs - 1) if self.target else 0 * one
        else:
            step = one / self.scale if self.scale else one * self.inputs / self.outputs
        return step.astype(self.dtype)

    def scaled(self, shift: float) -> Any:
        targets = np.arange(extents.length_of(self.target), dtype=self.dtype)
        return self.step * (targets[:, None] + shift)

    def coordinates(self) -> Any:
        return self.scaled(0) if self.align_corners else self.scaled(0.5) - 0.5


def _nearest(shift: float, axis: _Axis) -> _Rows:
    return axis._replace(dtype=np.dtype(np.float32)).scaled(shift), 1, True


def _triangle(distance: Any) -> Any:
    return (1 - abs(distance)).clip(0)


def cubic(distance: Any, a: float = -0.75) -> Any:
    """Keys' kernel, for NumPy or JAX."""
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return near * (x <= 1) + far * ((x > 1) & (x < 2))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3)


def _interpolated(kernel: Callable[..., Any], radius: int, axis: _Axis) -> _Rows:
    at = axis.coordinates().clip(0 if radius == 1 else -1)
    sources = at // 1 + np.arange(1 - radius, 1 + radius)
    return sources, kernel(sources - at), True


def _antialiased(kernel: Callable[..., np.ndarray], radius: int, axis: _Axis) -> _Rows:
    stretch, centers = max(axis.step, 1), axis.scaled(0.5)
    starts, ends = (
        (centers + side * radius * stretch + 0.5).astype(int).clip(0, axis.inputs)
        for side in (-1, 1)
    )
    sources = starts + np.arange((ends - starts).max())
    weights = kernel((sources - centers + 0.5) / stretch) * (sources < ends)
    totals = weights.sum(1, keepdims=True)
    return sources, weights / np.where(totals == 0, 1, totals), sources < ends


def adaptive_windows(dim: Dim, outputs: int) -> tuple[Any, Any]:
    """A row of positions for each window, and a column of the positions where they end."""
    index, inputs = np.arange(outputs)[:, None], extents.size_of(dim)
    starts, ends = index * inputs // outputs, -(-(index + 1) * inputs // outputs)
    is_padded = extents.is_padded(dim)
    longest = extents.length_of(dim) // outputs + 2 if is_padded else (ends - starts).max()
    return starts + np.arange(longest), ends


def _averaged(axis: _Axis) -> _Rows:
    sources, ends = adaptive_windows(axis.source, axis.outputs)
    return sources, 1 / (ends - sources[:, :1]), sources < ends


def _resample(
    rows_for: Callable[[_Axis], _Rows], is_backward: bool, x: Array, sizes: Ints, *options: Any
) -> Array:
    """`options` are `align_corners`, if the op has it, and a scale for each axis."""
    rank = len(sizes)
    align_corners = len(options) > rank and options[0]
    scales = options[-rank:] or [None] * rank
    if x.size == 0:
        return jnp.zeros(context.result_shape(), x.dtype)
    dims = context.work_dims(
        [*sizes, *x.shape[-rank:]] if is_backward else [*x.shape[-rank:], *sizes]
    )
    dtype = np.dtype(np.float64) if x.dtype == np.uint8 else math_dtype(x.dtype)
    axes = [_Axis(dims[i], dims[rank + i], align_corners, scales[i], dtype) for i in range(rank)]
    # Then it is a copy whatever the scales, as on CUDA.
    is_same = functools.reduce(operator.and_, (axis.inputs == axis.outputs for axis in axes))
    for at, axis in reversed([*enumerate(axes, x.ndim - rank)]):
        is_copy = axis.inputs == axis.outputs if axis.scale in (None, 1) else is_same
        if is_copy is True:
            continue
        sources, *rest = rows_for(axis)
        size = sizes[at - x.ndim]
        if not (isinstance(is_copy, Array) or extents.is_padded(axis.source + axis.target)):
            taps = _Taps.of(sources.clip(0, axis.inputs - 1), *rest)
            x = (taps.transposed() if is_backward else taps).apply(widen(x), at, size)
            continue
        apply = functools.partial(_gathered, at, axis, is_copy, sources, *rest)
        if is_backward:
            before = jax.ShapeDtypeStruct((*x.shape[:at], size, *x.shape[at + 1 :]), dtype)
            x = jax.linear_transpose(apply, before)(widen(x))[0]
        else:
            x = apply(widen(x))
    return x


def _gathered(at: int, axis: _Axis, is_copy: Any, *rest: Any) -> Array:
    """With taps that are worked out on the device, from true sizes."""
    sources, weights, is_used, x = rest
    sources = jnp.clip(cast(sources, np.int32), 0, axis.inputs - 1)
    is_used = is_used & extents.is_real([axis.target, ()])
    weights, is_used = (
        jnp.broadcast_to(a, sources.shape)[(..., *[None] * (x.ndim - at - 1))]
        for a in (cast(weights, x.dtype), is_used)
    )
    y = jnp.where(is_used, jnp.take(x, sources, at, mode="clip") * weights, 0).sum(at + 1)
    return jnp.where(is_copy, extents.resized(x, y.shape), y)


def _upsample(rows_for: Any, x: Array, sizes: Ints, *options: Any) -> Array:
    require(is_float(x.dtype) or x.dtype == np.uint8, f"upsample is not implemented for {x.dtype}")
    return _resample(rows_for, False, x, sizes, *options)


def _upsample_backward(rows_for: Any, grad: Array, _: Ints, shape: Ints, *options: Any) -> Array:
    return _resample(rows_for, True, grad, shape[2:], *options)


def _label_axes(form: Form, rank: int) -> tuple[list[Label], list[Label]]:
    """Of the input, and of the output."""
    inputs, outputs = ([(side, axis) for axis in range(rank)] for side in ("in", "out"))
    form.work_dims = [*inputs, *outputs]
    form.compact.update(form.work_dims)
    return [0, None, *inputs], [0, None, *outputs]


def _state_sizes(form: Form, labels: Sequence[Label], sizes: Ints) -> Callable[[Layouts], Ints]:
    form.sizes.update(zip(labels, sizes, strict=True))
    return lambda layouts: [extents.length_of(layouts[label]) for label in labels]


def _pad_upsample(form: Form, x: torch.Tensor, sizes: Ints, *_: Any) -> None:
    if x.dtype == torch.uint8:  # Its weights are in fixed point.
        pad_per_image(form, x)
        return
    inputs, outputs = _label_axes(form, len(sizes))
    form.label(x, inputs)
    form.results = [outputs]
    form.replaced["output_size"] = _state_sizes(form, outputs[2:], sizes)


def _pad_upsample_backward(form: Form, grad: Any, sizes: Ints, shape: Ints, *_: Any) -> None:
    inputs, outputs = _label_axes(form, len(sizes))
    form.label(grad, outputs, 0)
    form.results = [inputs]
    lengths = _state_sizes(form, inputs[2:], shape[2:])
    form.replaced["output_size"] = _state_sizes(form, outputs[2:], sizes)
    form.replaced["input_size"] = lambda dims: [
        batch_length(shape[0], dims),
        shape[1],
        *lengths(dims),
    ]


def _pad_batch_backward(form: Form, grad: torch.Tensor, _: Ints, shape: Ints, *__: Any) -> None:
    pad_per_image(form, grad)
    form.replaced["input_size"] = lambda dims: [batch_length(shape[0], dims), *shape[1:]]


def pad_adaptive(rank: int, form: Form, x: torch.Tensor, *_: Any) -> None:
    """The number of windows stays exact, since it bounds their length."""
    form.label(x, _label_axes(form, rank)[0])
    form.results = [[0, None, *[None] * rank]]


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

for _name, _rows_for in {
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
    lowering(_forward)(functools.partial(_upsample, _rows_for))
    lowering(_backward)(functools.partial(_upsample_backward, _rows_for))
    _has_fixed_taps = not _name.endswith("_aa")
    padding_rule(_forward)(_pad_upsample if _has_fixed_taps else pad_per_image)
    padding_rule(_backward)(_pad_upsample_backward if _has_fixed_taps else _pad_batch_backward)

for_each_rank("_adaptive_avg_pool{}d", _adaptive_average, pad_adaptive)
for_each_rank("_adaptive_avg_pool{}d_backward", _adaptive_average_backward, pad_adaptive)
