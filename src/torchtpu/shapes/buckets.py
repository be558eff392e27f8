"""The lengths that a varying dimension is padded to."""

import bisect

import torch

# A tile of bfloat16 has 16 rows. A batch is seldom one of the two dimensions that are tiled.
_SHORTEST, _TILE_ROWS = 16, 8
# Waste on a short length costs less than another set of programs. Above 128 it is under a third.
_BUCKETS = [
    2,
    4,
    8,
    16,
    32,
    64,
    *(factor << shift for shift in range(5, 60) for factor in (4, 5, 6)),
]


def bucket(size: int, is_batch: bool = False) -> int:
    """16, 32, 64, 128, 160, 192, 256, 320, 384, 512 and so on."""
    first = 0 if is_batch else _BUCKETS.index(_SHORTEST)
    return _BUCKETS[bisect.bisect_left(_BUCKETS, size, first)]


def has_batch(dtype: torch.dtype, rank: int) -> bool:
    """As its first dimension. The rows of a matrix of floats are tiled."""
    return rank > 1 + dtype.is_floating_point


def in_whole_tiles(length: int) -> int:
    return length + -length % _TILE_ROWS


def after_growth(bound: int, size: int, added: int) -> int:
    """A cache that grows keeps its bound for as long as it fits.

    Where a fixed number is added, a bucket's largest size must still fit, and be no special case.
    """
    if added > 0 and bound == bucket(bound, is_batch=True):
        bound += in_whole_tiles(added)
    return bucket(size) if 0 < bound < size else bound
