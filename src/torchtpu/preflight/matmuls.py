"""The matrix products in a step, and how well they fill the matrix unit."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.extend.core
import numpy as np
from jax import lax

from torchtpu.runtime.tiles import LANES, SUBLANES


class Product(NamedTuple):
    """`rows` vectors of length `depth` each meet a matrix of `depth` by `width`."""

    rows: int
    depth: int
    width: int
    is_six_passes: bool

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.depth * self.width

    @property
    def odd_sizes(self) -> list[int]:
        """The sizes that leave at least a quarter of their lanes empty."""
        sizes = sorted({self.depth, self.width})
        return [size for size in sizes if 4 * size <= 3 * _rounded_up(size, LANES)]

    def wasted_flops(self, mxu_size: int) -> int:
        tiles = _rounded_up(self.depth, mxu_size) * _rounded_up(self.width, mxu_size)
        return 2 * self.rows * tiles - self.flops


def products_in(jaxpr: Any) -> Iterator[Product]:
    for equation in jaxpr.eqns:
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products_in(inner)
        if measure := _MEASURES.get(equation.primitive):
            x, y, result = (v.aval for v in (*equation.invars, *equation.outvars))
            precisions = equation.params["precision"] or ()
            is_six_passes = x.dtype == np.float32 and lax.Precision.HIGHEST in precisions
            if x.size and y.size:
                depth, width = measure(x.shape, y.shape, equation.params)
                yield Product(result.size // width, depth, width, is_six_passes)


def _dot(x: tuple[int, ...], y: tuple[int, ...], options: dict[str, Any]) -> tuple[int, int]:
    (contracted, _), (batch, _) = options["dimension_numbers"]
    depth, batches = (math.prod(x[axis] for axis in axes) for axes in (contracted, batch))
    free = [math.prod(shape) // (depth * batches) for shape in (x, y)]
    # The compiler chooses which operand stays in the matrix unit.
    _, width = min(
        (free, free[::-1]), key=lambda f: _rounded_up(f[0], SUBLANES) * _rounded_up(f[1], LANES)
    )
    return depth, width


def _convolution(_: object, weight: tuple[int, ...], options: dict[str, Any]) -> tuple[int, int]:
    features = weight[options["dimension_numbers"].rhs_spec[0]]
    groups = options["feature_group_count"] * options["batch_group_count"]
    return math.prod(weight) // features, features // groups


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


_MEASURES: dict[Any, Any] = {lax.dot_general_p: _dot, lax.conv_general_dilated_p: _convolution}
