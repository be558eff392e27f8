"""`_grouped_mm`: each group of rows meets a matrix of its own. Sizes stay on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import DType, cast, math_dtype
from torchtpu.ops.kit.padding import (
    Form,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require
from torchtpu.ops.kit.tpu_variants import by_platform
from torchtpu.ops.matmul import matmul
from torchtpu.runtime.tiles import LANES

_FEWEST_ROWS, _MOST_ROWS = 8, 256
# A tile of the matrix is read once for each tile of rows, but a group's last one is partly wasted.
_TILE_ROWS, _TILE_BYTES = (128, 256, 512), 2048
_OVER_ROWS = (((0,), (0,)), ((), ()))


@lowering(aten._grouped_mm, use_meta=False)
def grouped_matmul(x: Array, y: Array, ends: Array | None, bias: None, out_dtype: DType) -> Array:
    return product_in(x.dtype, x, y, ends)


def product_in(dtype: DType, x: Array, y: Array, ends: Array | None) -> Array:
    """Of the op's first two arguments. What lies beyond the last group's end gives zeros."""
    if ends is None:
        return cast(matmul(x, y), dtype)
    grouped = context.dims_of(context.argument(x.ndim == 3))[-2 if y.ndim == 3 else -1]
    ends = checked(ends, grouped)
    if x.ndim == 3:
        return _rows_by_matrices(dtype, y.mT, x.mT, ends, not context.is_transposed(x)).mT
    if y.ndim == 3:
        return _rows_by_matrices(dtype, x, y, ends, context.is_transposed(y))
    result = jax.ShapeDtypeStruct((len(ends), len(x), y.shape[1]), dtype)
    return _choose(_summed_in_loop, _summed_on_tpu, result, x.mT, y, ends)


def checked(ends: Array, grouped: extents.Dim) -> Array:
    message = "offs must not fall, and must lie between 0 and the size of the grouped dimension"
    is_valid = (_sizes(ends) >= 0) & (ends <= extents.size_of(grouped))
    return jnp.where(context.check(is_valid, message, RuntimeError), ends, 0)


@padding_rule(aten._grouped_mm)
def pad_grouped(form: Form, x: torch.Tensor, y: torch.Tensor, *_: Any) -> None:
    """Only the dimension that is split into groups, or the rows of two stacks."""
    left, right, result = {
        (2, 3): (("rows", None), (), ("rows", None)),
        (3, 3): (("rows", None), (), ("rows", None)),
        (3, 2): ((), ("rows",), ("rows",)),
        (2, 2): (("rows",), ("rows", None), ()),
    }[x.dim(), y.dim()]
    form.label(x, left, 0)
    form.label(y, right, 0)
    form.compact.add("rows")
    form.results = [result]


def _rows_by_matrices(
    dtype: DType, x: Array, matrices: Array, ends: Array, is_transposed: bool
) -> Array:
    """Transposed matrices are used as they lie in memory, since a copy would read them all."""
    loop, on_tpu = (functools.partial(f, axis=int(is_transposed)) for f in (_in_loop, _on_tpu))
    result = jax.ShapeDtypeStruct((len(x), matrices.shape[2]), dtype)
    return _choose(loop, on_tpu, result, x, matrices.mT if is_transposed else matrices, ends)


def _choose(loop: Any, kernel: Any, result: Any, x: Array, y: Array, ends: Array) -> Array:
    if not (x.size and y.size and ends.size):
        return jnp.zeros_like(result)
    options = {"precision": context.precision(x.dtype), "dtype": result.dtype}
    loop = functools.partial(loop, **options)

    def on_tpu(x: Array, y: Array, ends: Array) -> Array:
        # The ragged kernels take no 8-bit floats.
        matrices = (cast(z, jnp.bfloat16) if z.dtype.itemsize == 1 else z for z in (x, y))
        return kernel(*matrices, ends, **options)

    return loop(x, y, ends) if x.dtype == np.float64 else by_platform(loop, on_tpu, x, y, ends)


def _sizes(ends: Array) -> Array:
    return jnp.diff(ends, prepend=np.int32(0))


def _over_tiles(rows: int, ends: Array, visit: Callable[..., Any], state: Any) -> Any:
    """Visit each run of rows within one group. An empty group costs nothing, whereas XLA's
    `ragged_dot` for the CPU multiplies every row by every matrix."""
    height = min(rows, int(np.clip(2 * rows // len(ends), _FEWEST_ROWS, _MOST_ROWS)))

    def step(carried: tuple[Array, Any]) -> tuple[Array, Any]:
        start, state = carried
        group = jnp.sum(ends <= start, dtype=np.int32)
        stop, top = jnp.minimum(ends[group], start + height), jnp.minimum(start, rows - height)
        positions = top + lax.iota(np.int32, height)[:, None]
        return stop, visit(state, group, top, (positions >= start) & (positions < stop))

    return lax.while_loop(lambda carried: carried[0] < ends[-1], step, (jnp.int32(0), state))[1]


def by_groups(x: Array, ends: Array, columns: int, product: Callable[..., Array]) -> Array:
    """`product` takes some rows and their group, and gives their results in the dtype of sums."""

    def visit(result: Array, group: Array, top: Array, is_inside: Array) -> Array:
        tile, old = (lax.dynamic_slice_in_dim(z, top, len(is_inside)) for z in (x, result))
        new = jnp.where(is_inside, product(tile, group), old)
        return lax.dynamic_update_slice_in_dim(result, new, top, 0)

    zeros = jnp.zeros((len(x), columns), math_dtype(x.dtype))
    products: Array = _over_tiles(len(x), ends, visit, zeros)
    return products


def _in_loop(
    x: Array, matrices: Array, ends: Array, axis: int, precision: Any, dtype: DType
) -> Array:
    is_narrow = x.dtype.itemsize < 4
    stored = np.dtype(f"uint{8 * x.dtype.itemsize}") if is_narrow else x.dtype

    def product(tile: Array, group: Array) -> Array:
        # Or XLA's CPU client converts every narrow matrix before the loop.
        every, group = (
            lax.optimization_barrier((matrices, group)) if is_narrow else (matrices, group)
        )
        matrix = lax.dynamic_index_in_dim(lax.bitcast_convert_type(every, stored), group, 0, False)
        matrix = lax.bitcast_convert_type(matrix, matrices.dtype)
        summed = (((1,), (axis,)), ((), ()))
        return lax.dot_general(tile, matrix, summed, precision, math_dtype(x.dtype))

    return cast(by_groups(x, ends, matrices.shape[2 - axis], product), dtype)


def _summed_in_loop(x: Array, y: Array, ends: Array, precision: Any, dtype: DType) -> Array:
    def visit(result: Array, group: Array, top: Array, is_inside: Array) -> Array:
        left, right = (
            jnp.where(is_inside, lax.dynamic_slice_in_dim(z, top, len(is_inside)), 0)
            for z in (x, y)
        )
        total = lax.dynamic_index_in_dim(result, group, 0, False)
        total += lax.dot_general(left, right, _OVER_ROWS, precision, result.dtype)
        return lax.dynamic_update_index_in_dim(result, total, group, 0)

    zeros = jnp.zeros((len(ends), x.shape[1], y.shape[1]), math_dtype(x.dtype))
    return cast(_over_tiles(len(x), ends, visit, zeros), dtype)


def _on_tpu(
    x: Array, matrices: Array, ends: Array, axis: int, precision: Any, dtype: DType
) -> Array:
    if axis and x.dtype != np.float16:  # XLA's own kernel would first transpose every matrix.
        product = _megablox(x, matrices, ends, precision, dtype)
    else:
        dimensions = lax.RaggedDotDimensionNumbers((((1,), (1 + axis,)), ((), ())), [0], [0])
        sizes = _sizes(ends)
        product = lax.ragged_dot_general(x, matrices, sizes, dimensions, precision, np.float32)
    return jnp.where(lax.iota(np.int32, len(x))[:, None] < ends[-1], cast(product, dtype), 0)


def _tiling(
    rows: int, inputs: int, outputs: int, groups: int, itemsize: int
) -> tuple[int, int, int]:
    def even(size: int, most: int) -> int:
        """Tiles are multiplied whole, so the last should be nearly full."""
        count = -(-size // most)
        return size if count == 1 else -(-size // (count * LANES)) * LANES

    widest = _TILE_BYTES // itemsize
    height = max(n for n in _TILE_ROWS if n <= max(rows // groups, _TILE_ROWS[0]))
    height = min(height, rows + -rows % (32 // itemsize))  # A few tokens need few rows.
    # Whole rows stay on the chip from one group to the next, and small groups share a tile.
    is_whole = height <= _TILE_ROWS[0] and inputs * LANES <= widest**2
    depth = inputs if is_whole else even(inputs, widest)
    return height, depth, even(outputs, min(widest, widest**2 // depth // LANES * LANES))


def _megablox(x: Array, transposed: Array, ends: Array, precision: Any, dtype: DType) -> Array:
    from jax.experimental.pallas.ops.tpu import megablox  # A slow import.

    tiling = _tiling(len(x), x.shape[1], transposed.shape[1], len(ends), x.dtype.itemsize)
    padded = jnp.pad(x, ((0, -len(x) % tiling[0]), (0, 0)))
    with jax.default_matmul_precision(None if precision == lax.Precision.DEFAULT else "highest"):
        product = megablox.gmm(padded, transposed, _sizes(ends), dtype, tiling, None, None, True)
    return product[: len(x)]


def _summed_on_tpu(x: Array, y: Array, ends: Array, precision: Any, dtype: DType) -> Array:
    dimensions = lax.RaggedDotDimensionNumbers(_OVER_ROWS, [0], [])
    return lax.ragged_dot_general(x, y, _sizes(ends), dimensions, precision, dtype)


@precondition(aten._grouped_mm)
def result_shape(
    x: torch.Tensor, y: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> tuple[int, ...]:
    """PyTorch's own meta kernel takes only bfloat16."""
    require(
        x.is_floating_point() and y.dtype == x.dtype and out_dtype in (None, x.dtype),
        f"grouped_mm needs one float dtype, but got {x.dtype}, {y.dtype} and {out_dtype=}.",
    )
    return shape_of_product(x, y, offs, bias)


def shape_of_product(x: torch.Tensor, y: torch.Tensor, offs: Any, bias: Any) -> tuple[int, ...]:
    shapes = f"{[*x.shape]} and {[*y.shape]}"
    require(
        {x.dim(), y.dim()} <= {2, 3} and x.size(-1) == y.size(-2),
        f"grouped_mm takes matrices, or stacks of them, whose inner sizes match, but got {shapes}.",
    )
    require(bias is None, "grouped_mm takes no bias yet. Add it to the result.")
    stacks = [z for z in (x, y) if z.dim() == 3]
    if len(stacks) == 2:
        require(
            offs is None and x.size(0) == y.size(0),
            f"grouped_mm of {shapes} needs stacks of one length, and no offs.",
        )
        return x.size(0), x.size(1), y.size(2)
    require(
        offs is not None
        and (offs.dtype, offs.dim()) == (torch.int32, 1)
        and all(stack.size(0) == offs.size(0) for stack in stacks),
        f"grouped_mm of {shapes} needs offs, an int32 vector with the end of each group.",
    )
    return *([] if stacks else [offs.size(0)]), x.size(-2), y.size(-1)
