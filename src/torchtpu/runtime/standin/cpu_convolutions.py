"""Depthwise convolutions on XLA's CPU client, which would run one small one for each channel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Each tap is written out, so a larger window would be slow to compile.
_MOST_TAPS = 64


def form_for(x: Any, y: Any, dimension_numbers: Any, **options: Any) -> Any:
    """A function to lower in place of `conv_general_dilated`, or None."""
    if not (jnp.issubdtype(x.dtype, jnp.floating) and x.size and y.size):
        return None
    _, features, *window = (y.shape[axis] for axis in dimension_numbers.rhs_spec)
    if options["feature_group_count"] > 1 == features and math.prod(window) <= _MOST_TAPS:
        return functools.partial(_in_standard_order, _tap_by_tap)
    # The weight's gradient, whose window is the gradient of the whole result.
    if 1 < options["batch_group_count"] == x.shape[dimension_numbers.lhs_spec[0]]:
        return functools.partial(_in_standard_order, _place_by_place)
    return None


def _in_standard_order(form: Any, x: Array, y: Array, **options: Any) -> Array:
    """Gives `form` arrays of [batch, features, ...], widened, with all the padding in place."""
    of_x, of_y, of_result = options["dimension_numbers"]
    dtype, wide = options["preferred_element_type"] or x.dtype, jnp.promote_types(x.dtype, "f4")
    x, y = x.astype(wide).transpose(of_x), y.astype(wide).transpose(of_y)
    edges = zip(options["padding"], options["lhs_dilation"], strict=True)
    x = lax.pad(x, np.zeros((), wide), [(0, 0, 0)] * 2 + [(*pads, gap - 1) for pads, gap in edges])
    steps, gaps = options["window_strides"], options["rhs_dilation"]
    sizes = zip(x.shape[2:], y.shape[2:], steps, gaps, strict=True)
    places = [(size - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap in sizes]
    result: Array = form(x, y, places, steps, gaps)
    return result.transpose(np.argsort(of_result).tolist()).astype(dtype)


def _tap_by_tap(x: Array, y: Array, places: Sequence[int], steps: Any, gaps: Any) -> Array:
    x, products = x.repeat(len(y) // x.shape[1], 1), []
    for tap in np.ndindex(y.shape[2:]):
        start = np.multiply(tap, gaps)
        covered = map(slice, start, start + _span(places, steps), steps)
        product = x[(..., *covered)] * y[(..., *(slice(at, at + 1) for at in tap))][:, 0]
        # Without the select, XLA may round a product differently for each of the result's readers.
        products.append(jnp.where(product != product, np.nan, product))
    return functools.reduce(jnp.add, products)


def _place_by_place(x: Array, y: Array, places: Sequence[int], steps: Any, gaps: Any) -> Array:
    x = x.repeat(len(y) // len(x), 0)

    def total(start: Array) -> Array:
        covered = lax.dynamic_slice(x, start, [*x.shape[:2], *_span(y.shape[2:], gaps)])
        covered = covered[(..., *(slice(None, None, gap) for gap in gaps))]
        return (covered * y).sum(range(1, y.ndim))

    starts = np.array([[0, 0, *np.multiply(at, steps)] for at in np.ndindex(*places)], np.int32)
    totals: Array = lax.map(total, starts)
    return totals.T.reshape(1, len(y), *places)


def _span(counts: Sequence[int], steps: Sequence[int]) -> list[int]:
    return [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]
