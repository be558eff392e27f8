"""Dropout of attention's weights. A weight's fate follows from its index, so no mask is kept."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from torchtpu.ops.attention.call import Block
from torchtpu.ops.kit import context, draws, extents
from torchtpu.ops.kit.numerics import Scalar, cast


def _drops(probability: Scalar) -> bool:
    """Only 0 arrives as a Python number, unless the op is part of a graph."""
    return isinstance(probability, Array) or probability != 0


def new_state(probability: Scalar) -> tuple[Array, Array]:
    zero = jnp.zeros((), np.int64)
    return context.random_state() if _drops(probability) else (zero, zero)


def of(
    dims: Sequence[extents.Dim], probability: Scalar, seed: Array, offset: Array
) -> Callable[[Array, Block], Array] | None:
    if not _drops(probability):
        return None
    key = context.key_at(seed, offset)

    def dropped(x: Array, block: Block) -> Array:
        indices = [block.take(extents.positions(dim), [axis]) for axis, dim in enumerate(dims)]
        is_lost = draws.happens(key, draws.numbered(dims, indices), cast(probability, np.float32))
        return jnp.where(is_lost, 0, x / (1 - cast(probability, x.dtype)))

    return dropped
