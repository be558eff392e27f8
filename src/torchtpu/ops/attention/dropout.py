"""Dropout of attention's weights. A weight's fate follows from its index, so no mask is kept."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torchtpu.ops.attention.call import Block, static
from torchtpu.ops.kit import context, draws, extents
from torchtpu.ops.kit.numerics import Scalar, cast


def _drops(probability: Scalar) -> bool:
    """Only 0 arrives as a Python number, unless the op is part of a graph."""
    return isinstance(probability, Array) or probability != 0


def new_state(probability: Scalar) -> tuple[Array, Array]:
    zero = jnp.zeros((), np.int64)
    return context.random_state() if _drops(probability) else (zero, zero)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Dropout:
    key: Array
    probability: Scalar
    # Of each factor of each dimension of the scores.
    sizes: tuple[tuple[Any, ...], ...]
    lengths: tuple[tuple[int, ...], ...] = static()

    def __call__(self, x: Array, block: Block) -> Array:
        pairs = zip(self.lengths, self.sizes, strict=True)
        dims = [(*map(extents.Factor, *pair),) for pair in pairs]
        indices = [block.take(extents.positions(dim), [axis]) for axis, dim in enumerate(dims)]
        chance = cast(self.probability, np.float32)
        is_lost = draws.happens(self.key, draws.numbered(dims, indices), chance)
        return jnp.where(is_lost, 0, x / (1 - cast(self.probability, x.dtype)))


def of(
    dims: Sequence[extents.Dim], probability: Scalar, seed: Array, offset: Array
) -> _Dropout | None:
    if not _drops(probability):
        return None
    sizes = tuple(tuple(factor.size for factor in dim) for dim in dims)
    lengths = tuple(tuple(factor.length for factor in dim) for dim in dims)
    return _Dropout(context.key_at(seed, offset), probability, sizes, lengths)
