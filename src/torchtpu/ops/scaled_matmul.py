"""Products of 8-bit matrices with scales. The matrices are read as they are stored."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops import grouped_matmul
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import DType, cast
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import BadCall, Unsupported, aten, lowering, precondition, require
from torchtpu.ops.matmul import matmul


class _Recipe(enum.IntEnum):
    """The numbers of PyTorch's `ScalingType`. A block is rows by summed elements."""

    TensorWise = 0
    RowWise = 1
    BlockWise1x32 = 3
    BlockWise1x128 = 4
    BlockWise128x128 = 5


_BLOCKS = {
    _Recipe.BlockWise1x32: (1, 32),
    _Recipe.BlockWise1x128: (1, 128),
    _Recipe.BlockWise128x128: (128, 128),
}
# CUDA's swizzled scales lie in tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4


class _Scale(NamedTuple):
    """Of a matrix that is seen as [rows, summed], whichever side of the product it is on."""

    values: Any
    recipe: _Recipe
    is_transposed: bool = False
    is_swizzled: bool = False

    def counts(self, rows: int, summed: int) -> tuple[int, int]:
        if self.recipe not in _BLOCKS:
            return (rows if self.recipe == _Recipe.RowWise else 1), 1
        height, width = _BLOCKS[self.recipe]
        return -(-rows // height), -(-summed // width)

    def fits(self, rows: int, summed: int) -> bool:
        down, across = self.counts(rows, summed)
        shape, size = tuple(self.values.shape), int(np.prod(self.values.shape))
        if self.is_swizzled:
            return size == (down + -down % _TILE_ROWS) * (across + -across % _TILE_COLUMNS)
        if self.recipe == _Recipe.TensorWise:
            return size == 1
        shape = shape[::-1] if self.is_transposed else shape
        return shape in [(down, across), (down, across + -across % _TILE_COLUMNS * (across > 1))]

    def by_block(self, rows: int, summed: int) -> Array:
        down, across = self.counts(rows, summed)
        values = cast(self.values, np.float32)
        if self.is_swizzled:
            tiles = values.reshape(-(-down // _TILE_ROWS), -1, 32, 4, _TILE_COLUMNS)
            values = tiles.transpose(0, 3, 2, 1, 4).reshape(len(tiles) * _TILE_ROWS, -1)
        elif self.recipe == _Recipe.TensorWise:
            values = values.reshape(1, 1)
        return (values.T if self.is_transposed and not self.is_swizzled else values)[:down, :across]

    def applied_to(self, matrix: Array) -> Array:
        scales = self.by_block(*matrix.shape)
        for axis, repeats in enumerate(_BLOCKS.get(self.recipe, ())):
            scales = lax.slice_in_dim(scales.repeat(repeats, axis), 0, matrix.shape[axis], 1, axis)
        return cast(matrix, np.float32) * scales


def _is_power_of_two(values: Any) -> bool:
    return str(values.dtype).endswith("float8_e8m0fnu")


def _guessed(x: Any, y: Any, left: Any, right: Any) -> tuple[_Scale, _Scale]:
    """`_scaled_mm` has no recipes, so they follow from the shapes."""

    def recipe_of(values: Any, rows: int, is_right: bool) -> _Scale:
        if _is_power_of_two(values):
            return _Scale(values, _Recipe.BlockWise1x32, is_swizzled=True)
        options = [_Scale(values, r, is_right) for r in _Recipe if r != _Recipe.BlockWise1x32]
        return next((o for o in options if o.fits(rows, x.shape[1])), options[1])

    return recipe_of(left, x.shape[0], False), recipe_of(right, y.shape[1], True)


def _stated(
    values: Sequence[Any], recipes: Sequence[int], swizzles: Sequence[int], is_right: bool
) -> _Scale:
    if len(values) != 1 or len(recipes) != 1 or recipes[0] not in [*_Recipe]:
        names = ", ".join(recipe.name for recipe in _Recipe)
        raise BadCall(f"On tpu each matrix takes one scale, with one of the recipes {names}.")
    recipe = _Recipe(recipes[0])
    is_transposed = recipe == _Recipe.BlockWise128x128 or (is_right and recipe == _Recipe.RowWise)
    return _Scale(values[0], recipe, is_transposed, any(swizzles))


def _product(x: Array, y: Array, left: _Scale, right: _Scale, bias: Array | None) -> Array:
    if left.recipe in _BLOCKS or right.recipe in _BLOCKS:
        # Scaled by a power of two, each number still fits one bfloat16 pass of the matrix unit.
        is_narrow = _is_power_of_two(left.values) and _is_power_of_two(right.values)
        precision = lax.Precision.DEFAULT if is_narrow else lax.Precision.HIGH
        product = jnp.inner(left.applied_to(x), right.applied_to(y.T), precision=precision)
    else:
        product = matmul(x, y) * left.by_block(*x.shape) * right.by_block(*y.shape[::-1]).T
    return product if bias is None else product + cast(bias, np.float32).reshape(-1)


# The meta kernels ask for CUDA's layouts, and for sizes that are multiples of 16.
@lowering(aten._scaled_mm, use_meta=False)
def scaled(x: Array, y: Array, left: Array, right: Array, *rest: Any) -> Array:
    bias, divisor, dtype = rest[0], rest[1], x.dtype if rest[2] is None else rest[2]
    product = _product(x, y, *_guessed(x, y, left, right), bias)
    is_divided = divisor is not None and dtype.itemsize == 1
    return cast(product / divisor.reshape(()) if is_divided else product, dtype)


@lowering(aten._scaled_mm_v2, use_meta=False)
def scaled_by_recipe(x: Array, y: Array, *rest: Any) -> Array:
    bias, dtype = rest[6:8]
    return cast(_product(x, y, *_both_stated(rest), bias), x.dtype if dtype is None else dtype)


def _both_stated(rest: Sequence[Any]) -> tuple[_Scale, _Scale]:
    return _stated(rest[0], rest[1], rest[2], False), _stated(rest[3], rest[4], rest[5], True)


def _check_dtypes(x: torch.Tensor, y: torch.Tensor) -> None:
    require(
        all(z.is_floating_point() and z.itemsize == 1 for z in (x, y)),
        f"A scaled product takes float8 matrices, but got {x.dtype} and {y.dtype}.",
    )


def _check_product(x: Any, y: Any, left: _Scale, right: _Scale, bias: Any) -> None:
    _check_dtypes(x, y)
    require(
        x.dim() == y.dim() == 2 and x.size(1) == y.size(0),
        f"scaled_mm cannot multiply matrices of shapes {[*x.shape]} and {[*y.shape]}.",
    )
    for name, scale, rows in (("scale_a", left, x.size(0)), ("scale_b", right, y.size(1))):
        counts = [*scale.counts(rows, x.size(1))][:: -1 if scale.is_transposed else 1]
        padding = ", padded to tiles of 128 by 4" if scale.is_swizzled else ""
        require(
            scale.fits(rows, x.size(1)),
            f"scaled_mm: for {scale.recipe.name} scaling, {name} must have shape {counts}"
            f"{padding}, but it has {[*scale.values.shape]}.",
        )
        wanted = torch.float8_e8m0fnu if scale.recipe == _Recipe.BlockWise1x32 else torch.float32
        require(
            scale.values.dtype == wanted,
            f"scaled_mm: {name} must be {wanted}, but it is {scale.values.dtype}.",
        )
    require(
        bias is None or bias.numel() == y.size(1),
        f"scaled_mm: the bias must have {y.size(1)} elements, one for each column.",
    )


@precondition(aten._scaled_mm)
def _check_scaled(x: Any, y: Any, left: Any, right: Any, bias: Any, divisor: Any, *_: Any) -> None:
    require(x.dim() == y.dim() == 2, "scaled_mm takes two matrices. Flatten the batch first.")
    _check_product(x, y, *_guessed(x, y, left, right), bias)
    require(divisor is None or divisor.numel() == 1, "scaled_mm: scale_result is one number.")


@precondition(aten._scaled_mm_v2)
def _check_scaled_by_recipe(x: Any, y: Any, *rest: Any) -> None:
    _check_product(x, y, *_both_stated(rest), rest[6])
    _check_contraction(rest[8], x, y)


def _check_contraction(dims: Sequence[int], x: Any, y: Any) -> None:
    require(
        not dims or (dims[0] % x.dim(), dims[-1] % y.dim()) == (x.dim() - 1, y.dim() - 2),
        "A scaled product sums over the columns of mat_a and the rows of mat_b. Transpose them, "
        "and leave out contraction_dim.",
    )


def _pad_product(form: Form, x: Any, y: Any, left: _Scale, right: _Scale) -> None:
    if left.recipe in _BLOCKS or right.recipe in _BLOCKS:
        raise Unsupported("its scales are for blocks")
    form.label(x, "mk", 0, over="k")
    form.label(y, ["k", None], 0)
    form.label(left.values, ["m", None])
    form.results = [["m", None]]


@padding_rule(aten._scaled_mm)
def _pad_scaled(form: Form, x: Any, y: Any, left: Any, right: Any, *_: Any) -> None:
    _pad_product(form, x, y, *_guessed(x, y, left, right))


@padding_rule(aten._scaled_mm_v2)
def _pad_scaled_by_recipe(form: Form, x: Any, y: Any, *rest: Any) -> None:
    _pad_product(form, x, y, *_both_stated(rest))


@lowering(aten._scaled_grouped_mm, use_meta=False)
def scaled_groups(
    x: Array,
    y: Array,
    left: Array,
    right: Array,
    ends: Any,
    bias: None,
    _: Any,
    dtype: DType,
    *__: Any,
) -> Array:
    product = grouped_matmul.product_in(np.float32, x, y, ends)

    def by_row(scales: Array, matrix: Array, rows: int, others: int) -> Array:
        """As [rows, others], after any dimension of groups."""
        if scales.size == 1:
            return scales.reshape(1, 1)
        if product.ndim == 3 or matrix.ndim == 2:
            return scales.reshape(*product.shape[:-2], rows, 1)
        groups = jnp.searchsorted(ends, lax.iota(np.int32, others), "right", method="compare_all")
        return jnp.take(scales, groups, 0, mode="clip").T

    rows, columns = product.shape[-2:]
    product = product * by_row(left, x, rows, columns) * by_row(right, y, columns, rows).mT
    return cast(product, jnp.bfloat16 if dtype is None else dtype)


@lowering(aten._scaled_grouped_mm_v2, use_meta=False)
def scaled_groups_by_recipe(x: Array, y: Array, *rest: Any) -> Array:
    return scaled_groups(x, y, *without_recipes(*rest))


def without_recipes(*rest: Any) -> tuple[Any, ...]:
    """The arguments of `_scaled_grouped_mm_v2` after the matrices, as its older form takes them."""
    left, right = _both_stated(rest)
    require(
        left.recipe not in _BLOCKS and right.recipe not in _BLOCKS,
        "A scaled grouped product on tpu takes scales for each row or tensor, and not for blocks.",
    )
    return left.values, right.values, *rest[6:8], None, rest[8]


@precondition(aten._scaled_grouped_mm)
def grouped_shape(
    x: Any, y: Any, left: Any, right: Any, ends: Any, bias: Any, divisor: Any, *_: Any
) -> tuple[int, ...]:
    """PyTorch's own meta kernel asks for CUDA's layouts."""
    _check_dtypes(x, y)
    require(divisor is None, "scaled_grouped_mm takes no scale_result. Divide the result.")
    shape = grouped_matmul.shape_of_product(x, y, ends, bias)
    for name, scales, matrix, rows in (("a", left, x, shape[-2]), ("b", right, y, shape[-1])):
        wanted = [matrix.size(0), rows] if matrix.dim() == 3 else [rows]
        wanted = [shape[0] * rows] if x.dim() == y.dim() == 2 else wanted
        require(
            scales.dtype == torch.float32 and (scales.numel() == 1 or [*scales.shape] == wanted),
            f"scaled_grouped_mm: scale_{name} must be float32, with one element or shape {wanted}, "
            f"but it is {scales.dtype} with shape {[*scales.shape]}.",
        )
    return shape


@precondition(aten._scaled_grouped_mm_v2)
def _check_groups_by_recipe(x: Any, y: Any, *rest: Any) -> None:
    grouped_shape(x, y, *without_recipes(*rest))
    _check_contraction(rest[9], x, y)


@padding_rule(aten._scaled_grouped_mm, aten._scaled_grouped_mm_v2)
def _pad_groups(form: Form, x: Any, y: Any, left: Any, *rest: Any) -> None:
    grouped_matmul.pad_grouped(form, x, y)
    if y.dim() == 3:
        form.label(left[0] if isinstance(left, list) else left, ["rows"], 0)
    elif x.dim() == 3:
        form.label(rest[2][0] if isinstance(left, list) else rest[0], ["rows"], 0)


@lowering(aten._weight_int8pack_mm)
def with_int8_weights(x: Array, weights: Array, scales: Array) -> Array:
    summed = (((1,), (1,)), ((), ()))
    product = lax.dot_general(x, weights, summed, context.precision(x.dtype), np.float32)
    return product * cast(scales, np.float32)


@padding_rule(aten._weight_int8pack_mm)
def _pad_with_int8_weights(form: Form, x: torch.Tensor, *_: Any) -> None:
    form.label(x, ["rows", None])
    form.results = [["rows", None]]
