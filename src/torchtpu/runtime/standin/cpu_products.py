"""Products of narrow matrices on XLA's CPU client, which would widen a whole matrix first."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A slab, once widened, still fits the processor's cache.
_SLAB, _LARGE_MATRIX, _FEW_ROWS = 2**17, 2**22, 64


def form_for(x: Any, y: Any, dimension_numbers: Any, **_: Any) -> Any:
    """A function to lower in place of `dot_general`, or None."""
    rows, columns = map(math.prod, _free_sizes(x, y, dimension_numbers))
    if x.dtype == y.dtype == jnp.bfloat16:
        return _with_two_rows if min(rows, columns) == 1 < max(rows, columns) else None
    (summed, _), (batch, _) = dimension_numbers
    is_plain = x.ndim == y.ndim == 2 and (*summed,) == (1,) and not batch
    is_widened = jnp.issubdtype(x.dtype, jnp.floating) and y.dtype.itemsize < 4
    is_worthwhile = y.size >= _LARGE_MATRIX and rows <= _FEW_ROWS
    return _in_slabs if is_plain and is_widened and is_worthwhile else None


def _free_sizes(x: Any, y: Any, dimensions: Any) -> list[list[int]]:
    return [
        [size for axis, size in enumerate(z.shape) if axis not in (*summed, *batch)]
        for z, summed, batch in zip((x, y), *dimensions, strict=True)
    ]


def _with_two_rows(x: Array, y: Array, dimension_numbers: Any, **options: Any) -> Array:
    """The library that multiplies bfloat16 directly takes no single row."""
    rows, columns = _free_sizes(x, y, dimension_numbers)
    summed, batch = dimension_numbers
    if math.prod(rows) > 1:
        x, y, summed, batch = y, x, summed[::-1], batch[::-1]
    sizes = [[x.shape[axis] for axis in axes] for axes in (batch[0], summed[0])]
    order = [*batch[0], *(a for a in range(x.ndim) if a not in (*batch[0], *summed[0])), *summed[0]]
    count = len(batch[0])
    row = x.transpose(order).reshape(*sizes[0], 1, *sizes[1])
    dimensions = ((*range(count + 1, row.ndim),), summed[1]), ((*range(count),), batch[1])
    doubled = jnp.concatenate([row, row], count)
    product = lax.dot_general_p.bind(doubled, y, dimension_numbers=dimensions, **options)
    return lax.index_in_dim(product, 0, count).reshape(*sizes[0], *rows, *columns)


def _in_slabs(x: Array, y: Array, dimension_numbers: Any, **options: Any) -> Array:
    free = 1 - dimension_numbers[0][1][0]
    columns = y.shape[free]
    width = min(columns, max(_SLAB // y.shape[1 - free], 32))
    x, bits = x.astype(np.float32), y.view(f"uint{8 * y.dtype.itemsize}")

    def add_slab(number: Array, result: Array) -> Array:
        start = jnp.minimum(number * width, columns - width)
        slab = lax.dynamic_slice_in_dim(bits, start, width, free).view(y.dtype).astype(np.float32)
        part = lax.dot_general(x, slab, dimension_numbers, options["precision"])
        return lax.dynamic_update_slice_in_dim(result, part, start, 1)

    zeros = jnp.zeros((len(x), columns), np.float32)
    result = lax.fori_loop(0, -(-columns // width), add_slab, zeros)
    return result.astype(options["preferred_element_type"] or y.dtype)
