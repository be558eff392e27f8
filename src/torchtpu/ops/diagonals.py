"""Copies of a diagonal, and to one. PyTorch's go through a view, which cannot be padded."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.padding import Form, Label, Layouts, padding_rule
from torchtpu.ops.kit.table import aten, lowering


@lowering(aten.diagonal_copy)
def diagonal(x: Array, offset: int, rows: int, columns: int) -> Array:
    at = lax.iota(np.int32, context.result_shape()[-1])
    return jnp.moveaxis(x, (rows, columns), (-2, -1))[..., at - min(offset, 0), at + max(offset, 0)]


@lowering(aten.diag_embed)
def embed(x: Array, offset: int, rows: int, columns: int) -> Array:
    height, width = (context.result_shape()[axis] for axis in (rows, columns))
    edges = [(0, 0)] * (x.ndim - 1) + [(max(offset, 0), 0)]
    by_column = extents.resized(jnp.pad(x, edges), (*x.shape[:-1], width))[..., None, :]
    is_on = lax.iota(np.int32, width) - lax.iota(np.int32, height)[:, None] == offset
    matrices = jnp.where(is_on, by_column, jnp.zeros((), x.dtype))
    return jnp.moveaxis(matrices, (-2, -1), (rows, columns))


@lowering(aten.diagonal_backward)
def diagonal_backward(grad: Array, sizes: Sequence[int], *settings: Any) -> Array:
    return embed(grad, *settings)


def _labels(form: Form, rank: int, rows: int, columns: int) -> tuple[list[Label], list[Label]]:
    """Of the matrices, and of their diagonals."""
    named = {rows % rank: "rows", columns % rank: "columns"}
    form.compact.update(("rows", "columns", "diagonal"))
    others = [axis for axis in range(rank) if axis not in named]
    return [named.get(axis, axis) for axis in range(rank)], [*others, "diagonal"]


@padding_rule(aten.diagonal_copy)
def _pad_diagonal(form: Form, x: torch.Tensor, offset: int, rows: int, columns: int) -> None:
    def length(height: int, width: int) -> int:
        return max(min(height + min(offset, 0), width - max(offset, 0)), 0)

    def derive(layouts: Layouts) -> Dim:
        dims = layouts["rows"], layouts["columns"]
        # Whatever the offset, so that a size that equals a side's has that side's bound too.
        bound = min(map(extents.length_of, dims)) * any(map(extents.is_padded, dims))
        return extents.padded(length(x.size(rows), x.size(columns)), bound)

    matrices, diagonals = _labels(form, x.dim(), rows, columns)
    form.label(x, matrices)
    form.derived["diagonal"], form.results = derive, [diagonals]


@padding_rule(aten.diag_embed)
def _pad_embed(form: Form, x: torch.Tensor, offset: int, rows: int, columns: int) -> None:
    def derive(layouts: Layouts) -> Dim:
        bound = extents.length_of(layouts["diagonal"]) + abs(offset)
        return extents.padded(
            x.size(-1) + abs(offset), bound * extents.is_padded(layouts["diagonal"])
        )

    matrices, diagonals = _labels(form, x.dim() + 1, rows, columns)
    form.label(x, diagonals)
    form.derived.update(rows=derive, columns=derive)
    form.results = [matrices]


@padding_rule(aten.diagonal_backward)
def _pad_backward(form: Form, grad: torch.Tensor, sizes: Sequence[int], *settings: Any) -> None:
    matrices, diagonals = _labels(form, len(sizes), *settings[1:])
    form.label(grad, diagonals)
    form.sizes.update(zip(matrices, sizes, strict=True))
    form.results = [matrices]
    form.replaced["input_sizes"] = lambda layouts: [extents.length_of(layouts[m]) for m in matrices]
