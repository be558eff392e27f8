"""Reads and writes a box of a padded buffer. `graph/views.py` does that for exact ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit import extents
from torchtpu.ops.kit.extents import Dim, Factor
from torchtpu.ops.kit.numerics import along
from torchtpu.shapes.layouts import Move


class AxisSlice(NamedTuple):
    """What a view takes of one axis of the frame."""

    length: int
    taken: Dim
    step: int = 1
    has_start: bool = False
    # To a layout that the view's own dimensions divide, where they do not divide `taken`.
    split: Move | None = None

    @property
    def seen(self) -> Dim:
        return self.split.target if self.split else self.taken

    @property
    def span(self) -> int:
        return (extents.length_of(self.taken) - 1) * self.step + 1

    @property
    def may_overhang(self) -> bool:
        """The real elements always fit the axis, but the padding after them may not."""
        return self.has_start and extents.is_padded(self.taken)


class Window(NamedTuple):
    # The buffer's axes. One that is stored exact, and should not be, is padded as it is read.
    axes: tuple[Factor, ...]
    slices: tuple[AxisSlice, ...]

    def read(self, buffer: Array, starts: Sequence[Any]) -> Array:
        corner, shifts = self._corner(starts)
        x = self._region(self._framed(buffer), corner)
        for axis, shift in shifts.items():
            x = jnp.roll(x, -shift, axis)
        steps = [piece.step for piece in self.slices]
        x = lax.slice(x, [0] * x.ndim, x.shape, steps) if max(steps, default=1) > 1 else x
        for axis, piece in enumerate(self.slices):
            x = piece.split(x, axis) if piece.split else x
        return x

    @property
    def is_split(self) -> bool:
        return any(piece.split for piece in self.slices)

    def write(self, buffer: Array | None, starts: Sequence[Any], value: Array) -> Array:
        """The new buffer. No slice may have a split."""
        lengths = [factor.length for factor in self.axes]
        stepped = [axis for axis, piece in enumerate(self.slices) if piece.step > 1]
        if not (starts or stepped):
            return value.reshape(lengths)
        framed = self._framed(jnp.zeros(lengths, value.dtype) if buffer is None else buffer)
        corner, shifts = self._corner(starts)
        value = value.reshape([extents.length_of(piece.taken) for piece in self.slices])
        if stepped:
            gaps = [(0, 0, piece.step - 1) for piece in self.slices]
            value = lax.pad(value, np.zeros((), value.dtype), gaps)
        is_written: Any = True
        for axis in sorted({*shifts, *stepped}):
            piece, shift = self.slices[axis], shifts.get(axis, 0)
            value = jnp.roll(value, shift, axis)
            index = along(lax.iota(np.int32, value.shape[axis]) - shift, axis, value.ndim)
            is_written &= (index >= 0) & (index < extents.size_of(piece.taken) * piece.step)
            is_written &= piece.step == 1 or index % piece.step == 0
        if shifts or stepped:
            value = jnp.where(is_written, value, self._region(framed, corner))
        framed = lax.dynamic_update_slice(framed, value, corner, allow_negative_indices=False)
        return extents.resized(framed, [piece.length for piece in self.slices]).reshape(lengths)

    def _framed(self, buffer: Array) -> Array:
        buffer = extents.resized(buffer, [factor.length for factor in self.axes])
        framed = buffer.reshape([piece.length for piece in self.slices])
        return extents.resized(framed, [max(piece.length, piece.span) for piece in self.slices])

    def _region(self, framed: Array, corner: Sequence[Any]) -> Array:
        spans = tuple(piece.span for piece in self.slices)
        if spans == framed.shape:
            return framed
        return lax.dynamic_slice(framed, corner, spans, allow_negative_indices=False)

    def _corner(self, starts: Sequence[Any]) -> tuple[list[Any], dict[int, Array]]:
        """A corner from which the region fits, and by axis how far into it the view starts."""
        remaining, corner, shifts = iter(starts), [], {}
        for axis, piece in enumerate(self.slices):
            start = next(remaining) if piece.has_start else np.int32(0)
            if piece.may_overhang:
                shifts[axis] = jnp.maximum(start - max(piece.length - piece.span, 0), 0)
                start -= shifts[axis]
            corner.append(start)
        return corner, shifts
