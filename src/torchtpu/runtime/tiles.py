"""What an array takes in a TPU's memory, where it is made of whole tiles."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from jax.experimental.layout import Layout

# A tile has 8 rows of 128 lanes. Narrow types are packed so that they fill 32-bit words.
SUBLANES, LANES, _WORD_BYTES = 8, 128, 4


@functools.lru_cache(maxsize=4096)
def modelled_bytes(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    """The default layout tiles the two dimensions that then need the least padding."""
    count, per_word = math.prod(shape), max(1, _WORD_BYTES // dtype.itemsize)
    if count == 0:
        return 0
    if len(shape) < 2:
        return _in_tiles(count, LANES * per_word, SUBLANES * LANES) * dtype.itemsize
    return dtype.itemsize * min(
        count
        // rows
        // lanes
        * _in_tiles(rows, per_word, SUBLANES)
        * _in_tiles(lanes, LANES, LANES)
        for rows, lanes in itertools.permutations(shape, 2)
    )


def _in_tiles(size: int, shortest: int, longest: int) -> int:
    """A short dimension gets the shortest tile that holds it, among the powers of two."""
    tile = min(longest, max(shortest, 2 ** math.ceil(math.log2(size))))
    return size + -size % tile


@functools.lru_cache(maxsize=4096)
def laid_out_bytes(device: Any, dtype: np.dtype, shape: tuple[int, ...]) -> int:
    """By the layout that libtpu gives the array."""
    layout = Layout.from_pjrt_layout(device.client.get_default_layout(dtype, shape, device))
    tile = layout.tiling[0] if layout.tiling else ()
    sizes = [1] * len(tile) + [shape[axis] for axis in layout.major_to_minor]
    for position, multiple in enumerate(tile, len(sizes) - len(tile)):
        sizes[position] += -sizes[position] % multiple
    return math.prod(sizes) * dtype.itemsize
