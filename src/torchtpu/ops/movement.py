"""Ops that copy elements without computing on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native import core
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.indices import index_dtype
from torchtpu.ops.kit.numerics import Scalar, axes_of, cast
from torchtpu.ops.kit.padding import (
    Form,
    Layouts,
    axes,
    pad_elementwise,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, stepwise

# Added to an amount of padding, so that it is not taken for a dimension's size.
_NO_SIZE = 2**24


@lowering(aten.copy.default)
def copy(target: Array, source: Scalar, non_blocking: bool) -> Array:
    return jnp.broadcast_to(cast(source, target.dtype), target.shape)


def _spans_devices(target: torch.Tensor, source: Any, *_: Any) -> bool:
    return torch.is_tensor(source) and source.is_cpu != target.is_cpu and not target.is_meta


@stepwise(aten.copy.default, when=_spans_devices)
def _copy_between_devices(target: torch.Tensor, source: torch.Tensor, *_: bool) -> torch.Tensor:
    """The functional `copy_` of a compiled graph."""
    return torch.empty_like(target).copy_(source)


@lowering(aten._copy_from.default, mutates=["dst"], use_meta=False)
def copy_from(source: Array, target: Array, non_blocking: bool) -> tuple[None, Array]:
    return None, copy(target, source, non_blocking)


padding_rule(aten.copy.default, aten._copy_from.default)(pad_elementwise)


@lowering(aten.cat)
def cat(arrays: Sequence[Array], dim: int) -> Array:
    filled = [cast(array, context.result_dtype()) for array in arrays if array.size]
    lengthwise = [context.dims_of(piece)[dim] for piece in context.argument(0) if piece.numel()]
    shape = context.result_shape()
    if not any(map(extents.is_padded, lengthwise)):
        return jnp.concatenate(filled, dim)
    # Each piece overwrites the padding of the one before, and its own may reach past the end.
    room = [*shape]
    room[dim] += max(map(extents.length_of, filter(extents.is_padded, lengthwise[1:])), default=0)
    result, start = extents.resized(filled[0], room), extents.size_of(lengthwise[0])
    for piece, own in zip(filled[1:], lengthwise[1:], strict=True):
        result = lax.dynamic_update_slice_in_dim(result, piece, start, dim % piece.ndim)
        start += extents.size_of(own)
    return extents.resized(result, shape)


def _joined(form: Form, sizes: Sequence[int], layouts: Layouts) -> Dim:
    pieces = [layouts["piece", number] for number in range(len(sizes))]
    longest = max(map(extents.length_of, filter(extents.is_padded, pieces)), default=0)
    return extents.padded(sum(sizes), form.bound_after_growth(longest, sum(sizes), 0))


@padding_rule(aten.cat)
def _pad_cat(form: Form, tensors: Sequence[torch.Tensor], dim: int) -> None:
    pieces = [tensor for tensor in tensors if tensor.numel()]
    if not pieces:
        return
    labels = axes(pieces[0])
    for number, piece in enumerate(pieces):
        labels[dim] = ("piece", number)
        form.label(piece, labels.copy())
        form.compact.add(labels[dim])
    labels[dim] = "joined"
    form.derived["joined"] = functools.partial(_joined, form, [x.shape[dim] for x in pieces])
    form.results = [labels]


def _vary_apart(tensors: Sequence[torch.Tensor], dim: int = 0) -> bool:
    """Whether several pieces are padded along `dim`, and not all alike."""

    def bound(x: torch.Tensor) -> int:
        if type(x) is not torch.Tensor or x.device.type != "tpu" or not -x.dim() <= dim < x.dim():
            return 0
        buffer = core().buffer_type(x)
        return dict(zip(buffer.shape, buffer.bounds, strict=False)).get(x.size(dim), 0)

    if len(tensors) < 3 or len({x.dtype for x in tensors}) > 1:
        return False
    bounds = [*map(bound, tensors)]
    return sum(map(bool, bounds)) > 1 and len({*bounds}) > 1


@stepwise(aten.cat.default, when=_vary_apart)
def _cat_in_pairs(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """One program would be compiled for each combination of the pieces' buckets."""
    if len(tensors) == 1:
        return tensors[0]
    half = len(tensors) // 2
    return torch.cat([_cat_in_pairs(tensors[:half], dim), _cat_in_pairs(tensors[half:], dim)], dim)


@lowering(aten.stack)
def stack(arrays: Sequence[Array], dim: int) -> Array:
    return jnp.stack([cast(array, context.result_dtype()) for array in arrays], dim)


@padding_rule(aten.stack)
def _pad_stack(form: Form, tensors: Sequence[torch.Tensor], dim: int) -> None:
    labels = axes(tensors[0])
    for tensor in tensors:
        form.label(tensor, labels.copy())
    labels.insert(dim % (len(labels) + 1), None)
    form.results = [labels]


@lowering(aten.flip)
def flip(x: Array, dims: Sequence[int]) -> Array:
    for axis in axes_of(x, dims) if dims else ():
        x = lax.rev(x, [axis])
        if extents.is_padded(dim := context.dims_of(context.argument(0))[axis]):
            x = jnp.roll(x, extents.size_of(dim), axis)
    return x


@padding_rule(aten.flip)
def _pad_flip(form: Form, x: torch.Tensor, dims: Sequence[int]) -> None:
    form.label(x, axes(x))
    form.compact.update(dim % max(x.dim(), 1) for dim in dims)
    form.results = [axes(x)]


@lowering(aten.repeat)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


def _tiled(dim: int, layouts: Layouts) -> Dim:
    factors = layouts["copies", dim] + layouts[dim]
    return factors if extents.is_padded(factors) else extents.exact(extents.length_of(factors))


@padding_rule(aten.repeat)
def _pad_repeat(form: Form, x: torch.Tensor, repeats: Sequence[int]) -> None:
    """Each copy keeps its padding, so a result's dimension has the factors of both."""
    dims = range(len(repeats))
    form.label(x, dims)
    form.sizes.update({("copies", d): repeats[d] for d in dims})
    form.derived.update({("tiled", d): functools.partial(_tiled, d) for d in dims})
    form.results = [[("tiled", d) for d in dims]]
    form.replaced["repeats"] = lambda layouts: [
        extents.length_of(layouts["copies", d]) for d in dims
    ]


@lowering(aten.roll, operands=["shifts"])
def roll(x: Array, shifts: Sequence[Scalar], dims: Sequence[int]) -> Array:
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        size = extents.size_of(context.work_dims(x.shape)[axis])
        wide = index_dtype(2 * x.shape[axis])
        shift, size = cast(cast(shift, np.int64) % size, wide), cast(size, wide)
        # The second copy starts where the first one's real elements end.
        twice = jnp.concatenate([x, x], axis)
        if extents.is_padded(context.work_dims(x.shape)[axis]):
            twice = lax.dynamic_update_slice_in_dim(twice, x, size, axis % x.ndim)
        x = lax.dynamic_slice_in_dim(twice, size - shift, x.shape[axis], axis % x.ndim)
    return x


@padding_rule(aten.roll)
def _pad_roll(form: Form, x: torch.Tensor, shifts: Any, dims: Sequence[int]) -> None:
    if dims:
        _pad_flip(form, x, dims)
        form.work_dims = axes(x)


@lowering(aten.constant_pad_nd, in_range=["value"])
def constant_pad(x: Array, pad: Sequence[int], value: Scalar) -> Array:
    edges = [(low, high, 0) for low, high in zip(pad[-2::-2], pad[::-2], strict=True)]
    x = extents.masked(x, context.dims_of(context.argument(0)), value)
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(edges)) + edges)


def _extended(form: Form, dim: int, total: int, layouts: Layouts) -> Dim:
    if extents.is_padded(layouts["added", dim]):  # Then the total may well be fixed.
        return layouts["total", dim]
    bound = extents.length_of(layouts[dim]) * extents.is_padded(layouts[dim])
    added = total - extents.size_of(layouts[dim])
    return extents.padded(total, form.bound_after_growth(bound, total, added))


@padding_rule(aten.constant_pad_nd)
def _pad_constant_pad(form: Form, x: torch.Tensor, pad: Sequence[int], _: Any) -> None:
    edges = [*zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False)]
    form.label(x, axes(x))
    form.results = [labels := axes(x)]
    for dim, low, high in edges:
        total = x.shape[dim] + low + high
        labels[dim] = ("extended", dim)
        # No tensor has these two labels. They only show whether their sizes vary.
        form.sizes.update({("added", dim): _NO_SIZE + abs(high), ("total", dim): total})
        form.derived[labels[dim]] = functools.partial(_extended, form, dim, total)
        form.compact.add(dim)

    def up_to_bounds(layouts: Layouts) -> list[int]:
        amounts = []
        for dim, low, _ in edges:
            old = extents.length_of(layouts[dim]) if x.shape[dim] else 0
            amounts += [low, extents.length_of(layouts[labels[dim]]) - old - low]
        return amounts

    form.replaced["pad"] = up_to_bounds


def _diagonals(x: Array) -> Array:
    rows, columns = x.shape[-2:]
    return lax.iota(jnp.int32, columns) - lax.iota(jnp.int32, rows)[:, None]


@lowering(aten.tril, operands=["diagonal"])
def tril(x: Array, diagonal: Scalar) -> Array:
    return jnp.where(_diagonals(x) <= diagonal, x, jnp.zeros_like(x))


@lowering(aten.triu, operands=["diagonal"])
def triu(x: Array, diagonal: Scalar) -> Array:
    return jnp.where(_diagonals(x) >= diagonal, x, jnp.zeros_like(x))


@padding_rule(aten.tril, aten.triu)
def _pad_triangle(form: Form, x: torch.Tensor, _: Any) -> None:
    _pad_flip(form, x, [-2, -1])


@lowering(aten._chunk_cat)
def chunk_cat(arrays: Sequence[Array], dim: int, count: int) -> Array:
    """How FSDP lays out gradients: row i has each tensor's i-th chunk, padded with zeros."""

    def in_chunks(x: Array) -> Array:
        axis = dim % x.ndim
        edges = [(0, -size % count if i == axis else 0) for i, size in enumerate(x.shape)]
        return jnp.pad(x, edges).reshape(*x.shape[:axis], count, -1)

    return jnp.concatenate([in_chunks(x) for x in arrays], -1)


@lowering(aten.split_with_sizes_copy)
def split_copies(x: Array, sizes: Sequence[int], dim: int) -> list[Array]:
    return list(lax.split(x, sizes, dim % x.ndim))
