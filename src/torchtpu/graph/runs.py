"""Reads and writes some elements of an excerpt where they lie in its root, as runs of bytes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.graph.excerpts import Excerpt, dense_strides
from torchtpu.graph.views import reinterpret
from torchtpu.native.protocol import Shape
from torchtpu.ops.kit.indices import index_dtype

_DROP = lax.GatherScatterMode.FILL_OR_DROP


class Choice(NamedTuple):
    """A box of these sizes for each row of an index, which gives its start along `indexed`."""

    sizes: Shape
    indexed: Shape = ()
    # Otherwise a box that is not within the excerpt is left out.
    clamps: bool = True


class Runs:
    """The root keeps all the axes that it can, since merging two would move its tiles on a TPU."""

    def __init__(self, excerpt: Excerpt, choice: Choice) -> None:
        self._excerpt, self._choice, root = excerpt, choice, excerpt.root
        self._loops, self.nbytes = len(choice.sizes), excerpt.dtype.itemsize
        for size, stride in zip(choice.sizes[::-1], excerpt.strides[::-1], strict=True):
            if size > 1 and stride != self.nbytes:
                break
            self._loops, self.nbytes = self._loops - 1, self.nbytes * size
        # A run's address is a sum of these strides, each taken up to so many times.
        terms = [(excerpt.offset, 1), *((start.stride, start.last) for start in excerpt.starts)]
        terms += [(excerpt.strides[d], excerpt.shape[d] - choice.sizes[d]) for d in choice.indexed]
        terms += [(excerpt.strides[d], choice.sizes[d] - 1) for d in range(self._loops)]
        common = math.gcd(self.nbytes, *(stride for stride, most in terms if most))
        # Whether each run is made of whole elements of the root.
        self.is_aligned = common % root.dtype.itemsize == 0
        shape = root.shape or (1,)
        strides = dense_strides(shape, root.dtype.itemsize)
        last = next((d for d, stride in enumerate(strides) if common % stride == 0), 0)

        def stays_within(block: int) -> bool:
            return sum(stride % block * most for stride, most in terms) + self.nbytes <= block

        first = next((d for d in range(last, 0, -1) if stays_within(strides[d - 1])), 0)
        self._grid = (*shape[:first], math.prod(shape[first : last + 1]))
        self._unit = strides[last]
        self._run = (self.nbytes // self._unit, *shape[last + 1 :])
        # As gathers and scatters name them: a run's own, those that it lacks, and the indexed.
        self._dims = (*range(1, len(self._run) + 1),), (*range(first),), (*range(first + 1),)

    def addresses(self, index: Array | None, read: Callable[[Any], Array]) -> Array:
        """For each box and each run in it. One that is left out is at the root's end."""
        excerpt, choice, end = self._excerpt, self._choice, math.prod(self._grid)
        dtype = index_dtype(end)
        address = jnp.full(() if index is None else index.shape[:-1], 0, dtype)
        is_inside: Any = True
        terms = [(read(start.var), start.last, start.stride) for start in excerpt.starts]
        for position, d in enumerate(choice.indexed):
            assert index is not None
            start, last = index[..., position], excerpt.shape[d] - choice.sizes[d]
            terms.append((start, last, excerpt.strides[d]))
            is_inside = choice.clamps or is_inside & (start == _clamped(start, last))
        for start, last, stride in terms:
            address += _clamped(start, last).astype(dtype) * (stride // self._unit if last else 0)
        is_inside = jnp.broadcast_to(is_inside, address.shape)
        for size, stride in zip(choice.sizes[: self._loops], excerpt.strides, strict=False):
            steps = lax.iota(dtype, size) * (stride // self._unit if size > 1 else 0)
            address, is_inside = address[..., None] + steps, is_inside[..., None]
        return jnp.where(is_inside, address + excerpt.offset // self._unit, end)

    def read(self, root: Array, addresses: Array, fill: Any = None) -> Array:
        """A row of the excerpt's dtype for each address."""
        flat, numbers = addresses.ravel(), lax.GatherDimensionNumbers(*self._dims)
        sizes = (*[1] * (len(self._grid) - 1), *self._run)
        runs = lax.gather(self._framed(root), self._corners(flat), numbers, sizes, mode="clip")
        dtype = self._excerpt.dtype
        rows = reinterpret(runs, dtype, (flat.size, self.nbytes // dtype.itemsize))
        if fill is None:
            return rows
        return jnp.where(flat[:, None] < math.prod(self._grid), rows, np.array(fill, dtype))

    def write(self, root: Array, addresses: Array, values: Array, scatter: Any = None) -> Array:
        """`scatter` is an equation that combines them with the old ones."""
        flat = addresses.ravel()
        if scatter and self._excerpt.is_retyped:  # Rows with one address must all count.
            flat, slots = jnp.unique(
                flat, return_inverse=True, size=flat.size, fill_value=math.prod(self._grid)
            )
            old, numbers = self.read(root, flat), lax.ScatterDimensionNumbers((1,), (0,), (0,))
            values = _combined(scatter, old, slots[:, None], values.reshape(old.shape), numbers)
            scatter = None
        numbers = lax.ScatterDimensionNumbers(*self._dims)
        runs = reinterpret(values, root.dtype, (flat.size, *self._run))
        framed = lax.optimization_barrier(self._framed(root))  # Or a one-row write costs a copy.
        return _combined(scatter, framed, self._corners(flat), runs, numbers).reshape(root.shape)

    def _framed(self, root: Array) -> Array:
        return root.reshape(*self._grid, *self._run[1:])

    def _corners(self, flat: Array) -> Array:
        digits: list[Array] = []
        for size in self._grid[:0:-1]:
            base = np.array(size, flat.dtype)
            flat, digits = lax.div(flat, base), [lax.rem(flat, base), *digits]
        return jnp.stack([flat, *digits], axis=1)


def _clamped(start: Array, last: int) -> Array:
    zero, most = (np.array(n, start.dtype) for n in (0, min(last, np.iinfo(start.dtype).max)))
    return lax.clamp(zero, start, most)


def _combined(scatter: Any, x: Array, index: Array, values: Array, numbers: Sequence[Any]) -> Array:
    changed: dict[str, Any] = {"indices_are_sorted": False, "unique_indices": False, "mode": _DROP}
    changed["dimension_numbers"] = numbers
    if scatter is None:
        return lax.scatter(x, index, values, **changed)
    result: Array = scatter.primitive.bind(x, index, values, **scatter.params | changed)
    return result
