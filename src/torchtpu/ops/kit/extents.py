"""Dimensions that may be padded, and which of their places hold real elements.

Padding holds arbitrary values, so whatever reads along a padded dimension masks it first.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.kit.numerics import Scalar, along, cast


class Size(int):
    """A true size. It is an operand of the program, so its value stays out of digests."""

    def __new__(cls, size: Any) -> Any:
        """A number that writes a formula has a kind of its own for this."""
        return size.as_size() if hasattr(size, "as_size") else super().__new__(cls, size)

    def __repr__(self) -> str:
        return "?"


class Factor(NamedTuple):
    """`length` places, of which the first `size` are real: all, if that is None."""

    length: int
    # A `Size` while an op is planned, and a 0-d array while it is traced.
    size: Any = None

    @property
    def count(self) -> Any:
        return self.length if self.size is None else self.size


# Outermost first. Merging [batch, tokens] moves no data, so padding may lie between real rows.
Dim = tuple[Factor, ...]


def exact(size: int) -> Dim:
    return () if size == 1 else (Factor(int(size)),)


def padded(size: int, bound: int) -> Dim:
    """Exact when the bound is 0."""
    return (Factor(bound, Size(size)),) if bound and size > 1 else exact(size)


def is_padded(dim: Dim) -> bool:
    return any(factor.size is not None for factor in dim)


def length_of(dim: Dim) -> int:
    return math.prod(factor.length for factor in dim)


def size_of(dim: Dim) -> Any:
    return math.prod(factor.count for factor in dim)


def _digits(number: Array, bases: Sequence[Any]) -> list[Array]:
    digits = []
    for base in bases[:0:-1]:
        digits.append(lax.rem(number, cast(base, np.int32)))
        number = lax.div(number, cast(base, np.int32))
    return [number, *reversed(digits)]


def _renumbered(number: Array, old: Sequence[Any], new: Sequence[Any]) -> Array:
    total, *digits = _digits(number, old)
    for digit, base in zip(digits, new[1:], strict=True):
        total = total * base + digit
    return total


def positions(dim: Dim) -> Array:
    """For each place that is real, the index of its element."""
    places = lax.iota(np.int32, length_of(dim))
    return _renumbered(places, [f.length for f in dim], [f.count for f in dim])


def places(dim: Dim, indices: Array) -> Array:
    """Where the elements with these indices lie."""
    return _renumbered(indices, [f.count for f in dim], [f.length for f in dim])


def is_real(dims: Sequence[Dim]) -> Array:
    """It broadcasts to the dimensions' lengths."""
    masks = []
    for axis, dim in enumerate(dims):
        digits = _digits(lax.iota(np.int32, length_of(dim)), [f.length for f in dim])
        for digit, factor in zip(digits, dim, strict=False):
            if factor.size is not None:
                masks.append(along(digit < factor.size, axis, len(dims)))
    return functools.reduce(jnp.logical_and, masks) if masks else jnp.ones((), bool)


def masked(x: Array, dims: Sequence[Dim], value: Scalar) -> Array:
    return jnp.where(is_real(dims), x, cast(value, x.dtype)) if any(map(is_padded, dims)) else x


def resized(x: Array, shape: Sequence[int]) -> Array:
    """Cut or extended at the end of each axis."""
    if x.shape == tuple(shape):
        return x
    edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)
