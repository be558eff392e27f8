"""All that a padded op's program depends on, besides its arguments' dtypes and its numbers."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.protocol import BufferType, Shape
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.extents import Dim, Factor, Size
from torchtpu.ops.kit.indices import skipped
from torchtpu.ops.kit.numerics import Scalar, cast
from torchtpu.ops.kit.table import Unsupported
from torchtpu.shapes import layouts
from torchtpu.shapes.formulas import TrackedSize, pinned, value_of
from torchtpu.shapes.layouts import Move
from torchtpu.shapes.windows import Window


class ArgumentLayout(NamedTuple):
    """How an argument gets from its buffer to the array that the op sees, and back."""

    # None where the storage is blank, and its layout therefore free.
    window: Window | None
    # The view's dimensions that move through memory, outermost first.
    order: Sequence[int]
    # For each dimension, from its layout in the buffer to that in `dims`. None if it is free.
    moves: Sequence[Move | None]
    dims: Sequence[Dim]
    # Whether a write replaces the whole buffer by one that is laid out as `dims`.
    replaces_buffer: bool
    # The value that padding reads as, and the dimensions whose padding does.
    fill: tuple[Scalar, Sequence[int]] | None = None
    # The dimension that its elements index, and whether negative ones count from the end.
    indexes: tuple[Dim, bool] | None = None

    @property
    def shape(self) -> Shape:
        return tuple(map(extents.length_of, self.dims))

    def read(self, buffer: Array | None, starts: Sequence[Any], dtype: np.dtype) -> Array:
        if buffer is None or self.window is None:
            return jnp.zeros(self.shape, dtype)
        lengths = [extents.length_of(move.source) if move else 1 for move in self.moves]
        x = layouts.out_of_order(self.window.read(buffer, starts), self.order, lengths)
        for axis, move in enumerate(self.moves):
            x = move(x, axis) if move else x
        return jnp.broadcast_to(x, self.shape)

    def masked(self, x: Array) -> Array:
        if self.fill:
            value, over = self.fill
            x = extents.masked(x, [d if i in over else () for i, d in enumerate(self.dims)], value)
        if self.indexes:
            into, wraps = self.indexes
            size = cast(extents.size_of(into), x.dtype)
            x = jnp.where(x < 0, x + size, x) if wraps else x
            x = lax.select((x >= 0) & (x < size), x, jnp.full_like(x, extents.length_of(into)))
            x = extents.masked(x, self.dims, skipped(x.dtype))
        return x

    def write(self, buffer: Array | None, starts: Sequence[Any], value: Array) -> Array:
        if self.replaces_buffer or self.window is None:
            return stored(value, self.dims, self.order)
        for axis, move in enumerate(self.moves):
            value = move.reversed()(value, axis) if move else value
        return self.window.write(buffer, starts, layouts.in_order(value, self.order))

    def written_type(self, dtype: torch.dtype) -> BufferType:
        if self.replaces_buffer or self.window is None:
            return buffer_type(dtype, factors_of(self.dims, self.order))
        return buffer_type(dtype, self.window.axes)


class Recipe(NamedTuple):
    # For each device tensor among the arguments.
    arguments: Sequence[ArgumentLayout]
    # For each result, the layouts of its last dimensions, or None for those that are exact.
    results: Sequence[Sequence[Dim | None]]
    work_dims: Sequence[Dim] | None

    def sizes(self) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(self) if isinstance(leaf, Size | TrackedSize)]

    def untracked(self) -> "Recipe":
        """Its formula then holds for all calls that have this recipe, and so this program."""

        def plain(leaf: Any) -> Any:
            if not isinstance(leaf, Factor):
                return pinned(leaf)
            if leaf.size is not None and leaf.size > leaf.length:
                raise Unsupported("a size is above its bound")
            return Factor(
                int(leaf.length), None if leaf.size is None else Size(value_of(leaf.size))
            )

        return jax.tree.map(plain, self, is_leaf=lambda node: isinstance(node, Factor))

    def with_sizes(self, operands: Sequence[Array]) -> "Recipe":
        """Tracing sees only this, so no program can depend on the value of a size."""
        remaining = iter(operands)
        return jax.tree.map(lambda x: next(remaining) if isinstance(x, Size) else x, self)

    def result_dims(self, position: int, shape: Shape, is_padded: bool) -> list[Dim]:
        """Of the result that has this shape, with or without its padding."""
        known = self.results[min(position, len(self.results) - 1)]
        measure = extents.length_of if is_padded else extents.size_of
        dims = []
        for dim, size in zip([*[None] * len(shape), *known][len(known) :], shape, strict=True):
            dims.append(extents.exact(size) if dim is None or size == 1 else dim)
            if measure(dims[-1]) != size:
                raise Unsupported("a result does not have the size of its label")
        return dims


def factors_of(dims: Sequence[Dim], order: Sequence[int]) -> list[Factor]:
    return list(itertools.chain.from_iterable(dims[d] for d in order))


def stored(x: Array, dims: Sequence[Dim], order: Sequence[int]) -> Array:
    """As a buffer, which has an axis for each factor."""
    return layouts.in_order(x, order).reshape([f.length for f in factors_of(dims, order)])


def buffer_type(dtype: torch.dtype, factors: Sequence[Factor]) -> BufferType:
    bounds = tuple(0 if factor.size is None else int(factor.length) for factor in factors)
    return BufferType(dtype, tuple(+f.count for f in factors), bounds if any(bounds) else ())
