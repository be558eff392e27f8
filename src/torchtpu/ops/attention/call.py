"""One call of attention: its arrays, which keys each query sees, and what changes its scores."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit.numerics import Scalar, along, cast, math_dtype

# The axes of the scores. Keys and values have their length where the queries do.
BATCH, HEADS, QUERIES, KEYS = range(4)


def static(**options: Any) -> Any:
    """A field that is no array."""
    return dataclasses.field(metadata={"static": True}, **options)


class Block(NamedTuple):
    """A box of the scores. It has all the heads."""

    starts: tuple[Any, ...]
    shape: tuple[int, ...]

    def positions(self, axis: int) -> Array:
        return self.starts[axis] + lax.iota(np.int32, self.shape[axis])

    def spread(self, axis: int) -> Array:
        """The positions, such that they broadcast to the scores."""
        return along(self.positions(axis), axis, 4)

    def take(self, x: Array, axes: Sequence[int | None] = range(4)) -> Array:
        """The part of an array whose first axes lie along these of the scores, or are broadcast."""
        starts, shape = self._box(x, axes)
        if shape == x.shape:
            return x
        return lax.dynamic_slice(x, starts, shape, allow_negative_indices=False)

    def put(self, x: Array, part: Array, axes: Sequence[int | None] = range(4)) -> Array:
        if part.shape == x.shape:
            return part
        starts = self._box(x, axes)[0]
        return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)

    def add(self, x: Array, part: Array, axes: Sequence[int | None] = range(4)) -> Array:
        """Sums `part` along the axes where `x` is broadcast."""
        old = self.take(x, axes)
        summed = [axis for axis, size in enumerate(old.shape) if size < part.shape[axis]]
        return self.put(x, old + part.sum(summed, keepdims=True), axes)

    def _box(self, x: Array, axes: Sequence[int | None]) -> tuple[list[Any], tuple[int, ...]]:
        starts, shape = [np.int32(0)] * x.ndim, [*x.shape]
        for own, axis in enumerate(axes):
            if axis is not None and shape[own] > self.shape[axis]:
                starts[own], shape[own] = self.starts[axis], self.shape[axis]
        return starts, (*shape,)


BY_QUERY, BY_KEY = (BATCH, None, QUERIES), (BATCH, None, KEYS)


class Mask(Protocol):
    def allows(self, block: Block) -> Array:
        """It broadcasts to the block."""

    def reaches(self, rows: Block, columns: int) -> Array:
        """For each run of `columns` keys, whether any of these queries may see one of them."""


class Change(Protocol):
    """A function of the scores, which may have parameters."""

    def apply(self, scores: Array, block: Block) -> Array: ...

    def zero_gradients(self) -> list[Any]: ...

    def pull_back(
        self, grad: Array, scores: Array, allowed: Array, block: Block, totals: list[Any]
    ) -> tuple[Array, list[Any]]:
        """The gradient of the scores, and `totals` with this block's share added."""


def any_in_runs(by_key: Array, keys: int, columns: int) -> Array:
    padded = jnp.pad(jnp.broadcast_to(by_key, [keys]), (0, -keys % columns))
    return padded.reshape(-1, columns).any(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spans:
    """Each query sees the keys from `first`, or 0, up to `end`. They broadcast to the scores."""

    first: Array | None
    end: Array

    def allows(self, block: Block) -> Array:
        keys = block.spread(KEYS)
        is_before_end = keys < block.take(self.end)
        if self.first is None:
            return is_before_end
        return is_before_end & (keys >= block.take(self.first))

    def reaches(self, rows: Block, columns: int) -> Array:
        lefts = columns * lax.iota(np.int32, -(-rows.shape[KEYS] // columns))
        first = lefts if self.first is None else jnp.maximum(rows.take(self.first), lefts)
        return (first < jnp.minimum(rows.take(self.end), lefts + columns)).any((0, 1, 2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bias:
    """Added to the scores. PyTorch turns a boolean mask into one of 0 and -inf."""

    bias: Array
    needs_gradient: bool = static(default=False)

    def reaches(self, rows: Block, columns: int) -> Array:
        is_seen = ~jnp.isneginf(rows.take(self.bias))
        return any_in_runs(is_seen.any((0, 1, 2)), rows.shape[KEYS], columns)

    def apply(self, scores: Array, block: Block) -> Array:
        return scores + cast(block.take(self.bias), scores.dtype)

    def zero_gradients(self) -> list[Any]:
        return [jnp.zeros(self.bias.shape, math_dtype(self.bias.dtype))] * self.needs_gradient

    def pull_back(
        self, grad: Array, scores: Array, allowed: Array, block: Block, totals: list[Any]
    ) -> tuple[Array, list[Any]]:
        return grad, [block.add(total, cast(grad, total.dtype)) for total in totals]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SoftCap:
    cap: float = static()

    def apply(self, scores: Array, block: Block) -> Array:
        return lax.tanh(scores / self.cap) * self.cap

    def zero_gradients(self) -> list[Any]:
        return []

    def pull_back(
        self, grad: Array, scores: Array, allowed: Array, block: Block, totals: list[Any]
    ) -> tuple[Array, list[Any]]:
        return grad * (1 - lax.square(lax.tanh(scores / self.cap))), totals


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """The arrays are [batch, heads, length, width]. Keys may have fewer heads, and one batch."""

    query: Array
    key: Array
    value: Array
    scale: Array
    precision: lax.Precision = static()
    # Small blocks skip more of a sparse mask. Large ones make better use of the machine.
    block_size: int = static()
    masks: tuple[Mask, ...] = ()
    change: Change | None = None
    # From weights, or their gradient, and the block, to what dropout leaves of them.
    dropout: Any = None
    # Where only some keys are in use: the row that holds each. Any beyond the last reads as zeros.
    # Keys and values are then [rows, heads, 1, width], so that the cache is never transposed.
    slots: Array | None = None
    # In ring attention, other ranks hold the rest.
    has_all_keys: bool = static(default=True)
    # Whether a masked pair is left out, whatever it holds. Otherwise its weight is 0, which lets a
    # NaN or an Inf through, as PyTorch's `scaled_dot_product_attention` does.
    isolates: bool = static(default=True)
    # If set, a block is all the scores of this many entries of the batch.
    entries_at_once: int = static(default=0)

    @property
    def whole(self) -> Block:
        keys = self.key.shape[2] if self.slots is None else len(self.slots)
        return Block((np.int32(0),) * 4, (*self.query.shape[:3], keys))

    def keys_in(self, block: Block) -> tuple[Array, Array]:
        """With their values."""

        def part_of(x: Array) -> Array:
            if self.slots is None:
                x = block.take(x, BY_KEY)
            else:
                rows = block.take(self.slots, [KEYS])
                x = jnp.take(x, rows, 0, mode="fill", fill_value=0).swapaxes(0, 2)
            return jnp.broadcast_to(x, (block.shape[BATCH], *x.shape[1:]))

        return part_of(self.key), part_of(self.value)

    def allows(self, block: Block) -> Array:
        each = (mask.allows(block) for mask in self.masks)
        return functools.reduce(jnp.logical_and, each, jnp.ones((1,) * 4, bool))


class Results(NamedTuple):
    """A query that sees no key has an output of zeros, and -inf for the other two."""

    output: Array
    log_total: Array
    peak: Array | None = None


def scale_for(query: Array, scale: Scalar) -> Array:
    default = 1 / math.sqrt(query.shape[-1])
    return cast(default if scale is None else scale, math_dtype(query.dtype))
