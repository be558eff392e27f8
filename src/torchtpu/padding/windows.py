"""Reads and writes a box of a padded buffer. `graph/views.py` does that for exact ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops import extents
from torchtpu.ops.extents import Dim, Factor
from torchtpu.ops.numerics import along


class Cut(NamedTuple):
    """What a view takes of one axis of the frame."""

    length: int
    taken: Dim
    step: int = 1
    has_start: bool = False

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
    cuts: tuple[Cut, ...]

    def read(self, buffer: Array, starts: Sequence[Any]) -> Array:
        corner, shifts = self._corner(starts)
        x = self._region(self._framed(buffer), corner)
        for axis, shift in shifts.items():
            x = jnp.roll(x, -shift, axis)
        steps = [cut.step for cut in self.cuts]
        return lax.slice(x, [0] * x.ndim, x.shape, steps) if max(steps, default=1) > 1 else x

    def write(self, buffer: Array | None, starts: Sequence[Any], value: Array) -> Array:
        """The new buffer. No cut may have a step."""
        lengths = [factor.length for factor in self.axes]
        if not starts:
            return value.reshape(lengths)
        framed = self._framed(jnp.zeros(lengths, value.dtype) if buffer is None else buffer)
        corner, shifts = self._corner(starts)
        value = value.reshape([cut.span for cut in self.cuts])
        is_written: Any = True
        for axis, shift in shifts.items():
            value = jnp.roll(value, shift, axis)
            index = along(lax.iota(np.int32, value.shape[axis]) - shift, axis, value.ndim)
            is_written &= (index >= 0) & (index < extents.size_of(self.cuts[axis].taken))
        if shifts:
            value = jnp.where(is_written, value, self._region(framed, corner))
        framed = lax.dynamic_update_slice(framed, value, corner, allow_negative_indices=False)
        return extents.resized(framed, [cut.length for cut in self.cuts]).reshape(lengths)

    def _framed(self, buffer: Array) -> Array:
        buffer = extents.resized(buffer, [factor.length for factor in self.axes])
        framed = buffer.reshape([cut.length for cut in self.cuts])
        return extents.resized(framed, [max(cut.length, cut.span) for cut in self.cuts])

    def _region(self, framed: Array, corner: Sequence[Any]) -> Array:
        spans = tuple(cut.span for cut in self.cuts)
        if spans == framed.shape:
            return framed
        return lax.dynamic_slice(framed, corner, spans, allow_negative_indices=False)

    def _corner(self, starts: Sequence[Any]) -> tuple[list[Any], dict[int, Array]]:
        """A corner from which the region fits, and by axis how far into it the view starts."""
        remaining, corner, shifts = iter(starts), [], {}
        for axis, cut in enumerate(self.cuts):
            start = next(remaining) if cut.has_start else np.int32(0)
            if cut.may_overhang:
                shifts[axis] = jnp.maximum(start - max(cut.length - cut.span, 0), 0)
                start -= shifts[axis]
            corner.append(start)
        return corner, shifts
