"""Histograms. The last bin includes its right edge, and values outside all bins are dropped."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.elementwise import divide_exactly
from torchtpu.ops.kit.numerics import Scalar, along, cast, is_exact, math_dtype, widen
from torchtpu.ops.kit.padding import (
    Form,
    axes,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require
from torchtpu.ops.sorting import insertion_points

Range = Sequence[float] | None

_RANGE = "the range must be finite, and min must not exceed max"


def _extent(x: Array) -> tuple[Array, Array]:
    return (x.min(), x.max()) if x.size else (cast(0, x.dtype), cast(1, x.dtype))


def _checked_range(low: Array, high: Array, margin: float) -> tuple[Array, Array]:
    is_fine = jnp.isfinite(low) & jnp.isfinite(high) & (low <= high)
    context.check(is_fine, _RANGE, RuntimeError)
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _tally(bin_of: Array, is_counted: Array, bins: int, weight: Array | None = None) -> Array:
    amount = cast(1, np.int32) if weight is None else widen(weight).ravel()
    bin_of = jnp.where(is_counted, bin_of, bins)
    return jnp.zeros(bins, amount.dtype).at[bin_of].add(amount, mode="drop")


def _share_of(bins: int, offsets: Array, width: Array) -> Array:
    if not is_exact(width.dtype):
        return divide_exactly(offsets * bins, width)
    offsets, width = offsets.view(np.uint64), width.view(np.uint64)
    # So that the product fits.
    dropped = np.uint64(bins.bit_length()) - jnp.minimum(lax.clz(width), bins.bit_length())
    return (offsets >> dropped) * bins // (width >> dropped)


@lowering(aten.histc, use_meta=False)
def histc(x: Array, bins: int, low: Scalar, high: Scalar) -> Array:
    context.check_arguments(lambda low, high: -np.inf < low <= high < np.inf, _RANGE, 2, 3)
    are_integers = all(isinstance(context.argument(position), int) for position in (2, 3))
    wide = np.int64 if are_integers else np.float64
    values = cast(x.ravel(), wide if is_exact(x.dtype) else math_dtype(x.dtype))
    low, high = cast(low, values.dtype), cast(high, values.dtype)
    is_real = jnp.broadcast_to(
        extents.is_real(context.dims_of(context.argument(0))), x.shape
    ).ravel()
    least, most = _extent(jnp.where(is_real, values, values[:1]))
    low, high = jnp.where(low == high, least, low), jnp.where(low == high, most, high)
    low, high = _checked_range(low, high, 1)
    bin_of = jnp.minimum(cast(_share_of(bins, values - low, high - low), np.int32), bins - 1)
    return cast(_tally(bin_of, is_real & (values >= low) & (values <= high), bins), x.dtype)


@padding_rule(aten.histc)
def _pad_histc(form: Form, x: torch.Tensor, *_: object) -> None:
    form.label(x, axes(x))


@precondition(aten.histc)
def _check_histc(x: torch.Tensor, bins: int, *_: object) -> None:
    require(bins > 0, f"torch.histc: bins must be > 0, but got {bins}")
    require(not x.is_complex() and x.dtype != torch.bool, f"histc not implemented for {x.dtype}")


def _even_edges(x: Array, bins: int, bounds: Range) -> Array:
    require(bins > 0, f"torch.histogram(): bins must be > 0, but got {bins}")
    low, high = (cast(bound, x.dtype) for bound in bounds or _extent(x))
    low, high = _checked_range(widen(low), widen(high), 0.5)
    step, index = divide_exactly(high - low, bins), lax.iota(low.dtype, bins + 1)
    edges = jnp.where(index < (bins + 1) // 2, low + step * index, high - step * (bins - index))
    return cast(edges, x.dtype)


def _columns(x: Array, count: int) -> list[Array]:
    require(not is_exact(x.dtype), f"torch.histogramdd: not implemented for {x.dtype}")
    require(x.ndim >= 2, "torch.histogramdd: input tensor should have at least 2 dimensions")
    require(
        x.shape[-1] == count,
        "histogramdd: The size of bins must be equal to the innermost dimension of the input.",
    )
    return [x[..., axis].ravel() for axis in range(count)]


@lowering(aten._histogramdd_bin_edges, use_meta=False)
def bin_edges(x: Array, bins: Sequence[int], **options: Range) -> list[Array]:
    bounds = options["range"]
    require(
        bounds is None or len(bounds) == 2 * len(bins),
        f"torch.histogramdd: range should have {2 * len(bins)} elements",
    )
    return [
        _even_edges(column, bins[axis], bounds and bounds[2 * axis : 2 * axis + 2])
        for axis, column in enumerate(_columns(x, len(bins)))
    ]


@lowering(aten._histogramdd_from_bin_tensors, use_meta=False)
def from_edges(x: Array, edges: Sequence[Array], weight: Array | None, density: bool) -> Array:
    columns = _columns(x, len(edges))
    require(
        all(edge.ndim == 1 and edge.size > 1 and edge.dtype == x.dtype for edge in edges),
        "torch.histogramdd: bins tensors should have one dimension, at least 2 elements, and "
        "the input's dtype",
    )
    require(
        weight is None or (weight.size == columns[0].size and weight.dtype == x.dtype),
        "torch.histogramdd: weight should have the input's dtype, and one element for each point",
    )
    shape = [edge.size - 1 for edge in edges]
    bin_of, is_counted = cast(0, np.int32), cast(True, np.bool_)
    for column, edge, bins in zip(columns, edges, shape, strict=True):
        bin_of = bin_of * bins + jnp.minimum(insertion_points(edge, column, True), bins) - 1
        is_counted &= (column >= edge[0]) & (column <= edge[-1])
    counts = _tally(bin_of, is_counted, math.prod(shape), weight).reshape(shape)
    counts = cast(counts, math_dtype(x.dtype))
    if density:
        counts /= counts.sum()
        for axis, edge in enumerate(edges):
            counts /= along(jnp.diff(edge), axis, len(edges))
    return cast(counts, x.dtype)


@lowering(aten._histogramdd_from_bin_cts, use_meta=False)
def from_counts(
    x: Array, bins: Sequence[int], range: Range, weight: Array | None, density: bool
) -> Array:
    return from_edges(x, bin_edges(x, bins, range=range), weight, density)


@lowering(aten.histogram, use_meta=False)
def histogram(
    x: Array, bins: Array | int, weight: Array | None, density: bool, range: Range = None
) -> tuple[Array, Array]:
    points = x.reshape(x.size, 1)
    edges = bin_edges(points, [bins], range=range)[0] if isinstance(bins, int) else bins
    return from_edges(points, [edges], weight, density), edges
