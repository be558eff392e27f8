"""View algebra: reads and writes a strided view of an N-d buffer.

A view is a *box* when some reshape of the buffer, its frame, has it as a strided slice. Boxes
become slices whose starts are operands. Any other view is gathered and scattered.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.protocol import BufferType, Shape, ViewRequest
from torchtpu.ops.kit.extents import resized
from torchtpu.ops.kit.numerics import is_complex
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype

# Starts are int32 operands. One that may be larger takes two.
_WORD_RANGE = 2**31
# These cannot be trusted with another type's bytes: XLA makes a bool 0 or 1, and may change a NaN.
_AS_BITS = {torch.bool: torch.uint8, torch.float8_e5m2: torch.uint8, torch.bfloat16: torch.uint16}


def abstract(buffer: BufferType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(buffer.shape, jax_dtype(buffer.dtype))


def with_padding(buffer: BufferType) -> BufferType:
    """The array's own type."""
    return BufferType(buffer.dtype, tuple(map(max, buffer.shape, buffer.bounds or buffer.shape)))


class Geometry(NamedTuple):
    dtype: torch.dtype
    sizes: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @classmethod
    def dense(cls, dtype: torch.dtype, sizes: Shape, order: Sequence[int]) -> "Geometry":
        """The dimensions in `order` take their places in that order, and the others stay put."""
        moving, strides, step = list(order), [0] * len(sizes), 1
        for d in reversed(range(len(sizes))):
            d = moving.pop() if d in order else d
            strides[d], step = step, step * max(sizes[d], 1)
        return cls(dtype, sizes, tuple(strides))

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device="meta")

    @property
    def order(self) -> list[int]:
        """The dimensions that move through memory, outermost first."""
        moving = [d for d, size in enumerate(self.sizes) if size > 1 and self.strides[d] > 0]
        return sorted(moving, key=lambda d: -self.strides[d])

    @property
    def span(self) -> int:
        if 0 in self.sizes:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def is_expanded(self) -> bool:
        return len(self.order) < sum(size > 1 for size in self.sizes)

    @property
    def is_dense(self) -> bool:
        return not self.is_expanded and [step for _, step in _runs(self)] in ([], [1])

    @property
    def buffer_type(self) -> BufferType:
        """The buffer of which this is all, if it is dense."""
        return BufferType(self.dtype, tuple(self.sizes[d] for d in self.order))


class Axis(NamedTuple):
    """One dimension of a frame, and the part of it that a box takes."""

    length: int
    extent: int = 1
    step: int = 1

    @property
    def span(self) -> int:
        return (self.extent - 1) * self.step + 1


@dataclasses.dataclass(frozen=True)
class Access:
    """How a view lies in its buffer, apart from where it starts."""

    buffer: BufferType
    view: Geometry
    box: tuple[Axis, ...] | None
    is_blank: bool = False
    is_conj: bool = False
    is_neg: bool = False
    # Those of the array that is stored. `buffer` and `box` leave its padding out.
    bounds: Shape = ()

    @functools.cached_property
    def digest(self) -> int:
        return digest(self)

    @property
    def stored(self) -> BufferType:
        return with_padding(self.buffer._replace(bounds=self.bounds))

    @property
    def is_empty(self) -> bool:
        return 0 in self.view.sizes

    @property
    def is_retyped(self) -> bool:
        return self.view.dtype != self.buffer.dtype

    @property
    def start_count(self) -> int:
        if self.box is None:
            return 0 if self.is_empty else 2
        return sum(axis.span < axis.length for axis in self.box) * (1 + _is_huge(self.box))

    @property
    def is_whole(self) -> bool:
        """Whether a write replaces every byte of the buffer."""
        view = self.view.buffer_type
        return self.box is not None and view.nbytes == self.buffer.nbytes

    @property
    def written_type(self) -> BufferType:
        is_replaced = self.is_retyped and self.is_whole
        return self.view.buffer_type if is_replaced else self.partly_written_type

    @property
    def partly_written_type(self) -> BufferType:
        if not self.is_retyped:
            return self.buffer
        return self.buffer._replace(dtype=_AS_BITS.get(self.buffer.dtype, self.buffer.dtype))


class Located(NamedTuple):
    access: Access
    starts: Shape
    # What the core asked, if it did.
    request: Any = None


def locate(buffer: BufferType, view: Geometry, offset: int, **flags: Any) -> Located:
    if 0 in view.sizes:
        return Located(Access(BufferType(view.dtype, (0,)), view, None, is_blank=True), ())
    needed = (offset + view.span) * view.dtype.itemsize
    if needed > buffer.nbytes:
        raise RuntimeError(
            f"A tpu tensor of size {list(view.sizes)} needs {needed} bytes of storage, but its "
            f"storage has {buffer.nbytes}. If the storage was resized, resize it back first."
        )
    shape = retyped_shape(buffer, view.dtype)
    runs = _runs(view)
    for frame in _frames(shape, runs):
        box = _fit(frame, runs)
        if box is None:
            continue
        placed = list(zip(box, _digits(offset, frame), strict=True))
        if all(start + axis.span <= axis.length for axis, start in placed):
            moving = tuple(start for axis, start in placed if axis.span < axis.length)
            if _is_huge(box):
                moving = tuple(half for start in moving for half in divmod(start, _WORD_RANGE))
            return Located(Access(buffer, view, box, **flags), moving)
    return Located(Access(buffer, view, None, **flags), divmod(offset, _WORD_RANGE))


def describe(request: ViewRequest) -> Located:
    view = Geometry(request.dtype, request.sizes, request.strides)
    buffer, bounds = request.buffer._replace(bounds=()), request.buffer.bounds
    length, remainder = divmod(buffer.nbytes, view.dtype.itemsize)
    if (
        request.is_blank and buffer.dtype != view.dtype and not remainder
    ):  # Retyping nothing is free.
        is_whole, bounds = view.is_dense and view.span == length, ()
        buffer = view.buffer_type if is_whole else BufferType(view.dtype, (length,))
    flags = {"is_blank": request.is_blank, "is_conj": request.is_conj, "is_neg": request.is_neg}
    return locate(buffer, view, request.offset, bounds=bounds, **flags)._replace(request=request)


def _is_huge(box: Sequence[Axis]) -> bool:
    return any(axis.length >= _WORD_RANGE for axis in box)


def _joined(halves: Sequence[Any]) -> list[Array]:
    words = [jnp.asarray(half, np.int64) for half in halves]
    return [high * _WORD_RANGE + low for high, low in zip(words[::2], words[1::2], strict=True)]


def _runs(view: Geometry) -> list[tuple[int, int]]:
    """(size, stride) from the innermost out, with dimensions merged where they are adjacent."""
    runs: list[tuple[int, int]] = []
    for d in reversed(view.order):
        if runs and runs[-1][0] * runs[-1][1] == view.strides[d]:
            runs[-1] = (runs[-1][0] * view.sizes[d], runs[-1][1])
        else:
            runs.append((view.sizes[d], view.strides[d]))
    return runs


def _frames(shape: Shape, runs: Sequence[tuple[int, int]]) -> Iterator[Shape]:
    """The buffer's own shape, and then one that follows the view's strides."""
    yield shape
    strides = (stride for _, stride in reversed(runs))
    places = [*itertools.accumulate(strides, _gcd, initial=math.prod(shape)), 1]
    yield tuple(outer // inner for outer, inner in itertools.pairwise(places) if outer > inner)


# These two use only operators, which a formula can follow.
def _gcd(a: int, b: int) -> int:
    return _gcd(b, rest) if (rest := a % b) else b


def _digits(number: int, bases: Shape) -> list[int]:
    digits: list[int] = []
    for base in reversed(bases):
        number, digit = divmod(number, base)
        digits.insert(0, digit)
    return digits


def _fit(frame: Shape, runs: Sequence[tuple[int, int]]) -> tuple[Axis, ...] | None:
    """Give each run its own axes of the frame, innermost first."""
    pending = list(runs)
    box: list[Axis] = []
    place = 1
    for length in reversed(frame):
        axis = Axis(length)
        if pending and pending[0][1] < place * length:
            size, stride = pending.pop(0)
            if stride % place:
                return None
            axis = Axis(length, size, stride // place)
            if axis.span > length:  # The run carries on into the next axis.
                extent, remainder = divmod(length, axis.step)
                if remainder or size % extent:
                    return None
                axis = axis._replace(extent=extent)
                pending.insert(0, (size // extent, place * length))
        box.insert(0, axis)
        place *= length
    return None if pending else tuple(box)


def retyped_shape(buffer: BufferType, dtype: torch.dtype) -> Shape:
    if buffer.dtype.itemsize == dtype.itemsize:
        return buffer.shape
    return (-(-buffer.nbytes // dtype.itemsize),)


def reinterpret(array: Array, dtype: np.dtype, shape: Shape) -> Array:
    """The same bytes as another type, cut or padded with zeros to fit."""
    if array.dtype == dtype:
        return array.reshape(shape)
    if is_complex(array.dtype):
        parts = jnp.stack([lax.real(array), lax.imag(array)], axis=-1)
        return reinterpret(parts, dtype, shape)
    if is_complex(dtype):
        parts = _fitted(array, np.finfo(dtype).dtype, (*shape, 2))
        return lax.complex(parts[..., 0], parts[..., 1])
    return _fitted(array, dtype, shape)


def _fitted(array: Array, dtype: np.dtype, shape: Shape) -> Array:
    if array.dtype == np.bool_:
        array = array.astype(np.uint8)
    if dtype == np.bool_:
        return _fitted(array, np.dtype(np.uint8), shape) != 0
    size = math.prod(shape)
    if array.dtype.itemsize == dtype.itemsize and array.size == size:
        return lax.bitcast_convert_type(array, dtype).reshape(shape)
    array = array.reshape(-1)
    if (missing := size * dtype.itemsize // array.dtype.itemsize - array.size) > 0:
        array = jnp.pad(array, (0, missing))
    return array.view(dtype)[:size].reshape(shape)


def read(access: Access, buffer: Array | None, starts: Sequence[Any]) -> Array:
    """The view's elements, in its own shape. With no buffer they are zeros."""
    view = access.view
    if buffer is None or access.is_empty:
        return jnp.zeros(view.sizes, jax_dtype(view.dtype))
    framed = _framed(access, buffer, jax_dtype(view.dtype))
    if access.box is None:
        taken = framed.at[_addresses(view, starts)].get(mode="promise_in_bounds")
    else:
        taken = _window(access.box, framed, starts)
        if any(axis.step > 1 for axis in access.box):
            taken = lax.slice(taken, [0] * taken.ndim, taken.shape, [a.step for a in access.box])
    taken = _apply_bits(access, taken.reshape(view.buffer_type.shape))
    taken = lax.transpose(taken, [int(axis) for axis in np.argsort(view.order)])
    if not view.is_expanded:
        return taken.reshape(view.sizes)
    return lax.broadcast_in_dim(taken, view.sizes, sorted(view.order))


def write(access: Access, buffer: Array | None, starts: Sequence[Any], value: Array) -> Array:
    """The buffer after the view's elements are replaced. It has the access's `written_type`."""
    value = _apply_bits(access, in_memory_order(access.view, value))
    if access.is_whole:
        return value.reshape(access.written_type.shape)
    if value.dtype == np.bool_ and access.buffer.dtype != torch.bool:
        value = value.astype(np.uint8)
    buffer = jnp.zeros_like(abstract(access.buffer)) if buffer is None else buffer
    framed = _framed(access, buffer, value.dtype)
    if access.box is None:
        framed = framed.at[_addresses(access.view, starts)].set(value, mode="promise_in_bounds")
    else:
        value = value.reshape([axis.extent for axis in access.box])
        if any(axis.step > 1 for axis in access.box):
            gaps = [(0, 0, axis.step - 1) for axis in access.box]
            is_written = lax.pad(jnp.ones(value.shape, bool), False, gaps)
            spread = lax.pad(value, jnp.zeros((), value.dtype), gaps)
            value = lax.select(is_written, spread, _window(access.box, framed, starts))
        corner = _corner(access.box, starts)
        framed = lax.dynamic_update_slice(framed, value, corner, allow_negative_indices=False)
    stored = abstract(access.written_type)
    return reinterpret(framed, stored.dtype, stored.shape)


def in_memory_order(view: Geometry, value: Array) -> Array:
    """The array of the view's `buffer_type`. Of expanded dimensions it keeps the first index."""
    kept = sorted(view.order)
    if view.is_expanded:
        value = value[tuple(slice(None) if d in kept else 0 for d in range(value.ndim))]
    value = value.reshape([view.sizes[d] for d in kept])
    return lax.transpose(value, [kept.index(d) for d in view.order])


def _framed(access: Access, buffer: Array, dtype: np.dtype) -> Array:
    if access.box is None:
        frame: Shape = (math.prod(retyped_shape(access.buffer, access.view.dtype)),)
    else:
        frame = tuple(axis.length for axis in access.box)
    return reinterpret(resized(buffer, access.buffer.shape), dtype, frame)


def _corner(box: Sequence[Axis], starts: Sequence[Any]) -> list[Any]:
    dtype = np.int64 if _is_huge(box) else np.int32
    moving = iter(_joined(starts) if _is_huge(box) else starts)
    return [jnp.asarray(next(moving) if axis.span < axis.length else 0, dtype) for axis in box]


def _window(box: Sequence[Axis], framed: Array, starts: Sequence[Any]) -> Array:
    if not starts:
        return framed
    spans = [axis.span for axis in box]
    return lax.dynamic_slice(framed, _corner(box, starts), spans, allow_negative_indices=False)


def _addresses(view: Geometry, starts: Sequence[Any]) -> Array:
    shape = view.buffer_type.shape
    steps = (
        lax.broadcasted_iota(np.int64, shape, axis) * view.strides[d]
        for axis, d in enumerate(view.order)
    )
    return sum(steps, start=_joined(starts)[0])


def _apply_bits(access: Access, value: Array) -> Array:
    value = jnp.conj(value) if access.is_conj else value
    return -value if access.is_neg else value
