"""Ops whose result's shape depends on values. Only the size is read on the host."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.indices import index_dtype
from torchtpu.ops.kit.numerics import cast
from torchtpu.ops.kit.padding import (
    Form,
    axes,
    padding_rule,
)
from torchtpu.ops.kit.table import aten, lowering, precondition, require, stepwise


def _owners(ends: Array, size: int) -> Array:
    """For each of `size` places, the number of the run it is in, given where the runs end."""
    return lax.cumsum(jnp.zeros(size, ends.dtype).at[ends].add(1, mode="drop"))


@lowering(aten.nonzero_static)
def nonzero_static(x: Array, size: int, fill_value: int) -> Array:
    if x.size == 0:
        return jnp.full((size, x.ndim), fill_value)
    counts = lax.cumsum(cast(x.ravel() != 0, index_dtype(x.size)))
    flat = _owners(counts, size)
    found = jnp.stack(jnp.unravel_index(flat, x.shape), axis=1)
    return jnp.where(flat[:, None] < x.size, cast(found, np.int64), fill_value)


@padding_rule(aten.nonzero_static)
def _pad_nonzero(form: Form, x: torch.Tensor, size: int, fill_value: int) -> None:
    form.label(x, axes(x), 0)
    form.compact.update(axes(x))
    form.sizes["found"], form.results = size, [("found", None)]
    form.replaced["size"] = lambda layouts: extents.length_of(layouts["found"])


@stepwise(aten.nonzero)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    return torch.nonzero_static(x, size=int((x != 0).sum()))


@stepwise(aten.masked_select)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    require(mask.dtype == torch.bool, "masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@stepwise(aten.equal)
def equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    require(
        x.device == y.device,
        f"Expected all tensors to be on the same device, but equal got {x.device} and {y.device}.",
    )
    return x.shape == y.shape and bool((x == y).all())


@lowering(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Array, output_size: int) -> Array:
    (dim,) = context.work_dims([output_size])
    is_fine = (repeats >= 0).all() & (repeats.sum() == extents.size_of(dim))
    message = "repeats can not be negative, and must add up to output_size"
    context.check(is_fine, message, RuntimeError)
    ends = lax.cumsum(cast(repeats, index_dtype(max(output_size, repeats.size))))
    return jnp.minimum(_owners(ends, output_size), repeats.size - 1)


@padding_rule(aten.repeat_interleave.Tensor)
def _pad_repeats(form: Form, repeats: torch.Tensor, output_size: int) -> None:
    form.label(repeats, ["runs"], 0)
    form.compact.add("runs")
    form.sizes["n"], form.results, form.work_dims = output_size, ["n"], "n"
    form.replaced["output_size"] = lambda layouts: extents.length_of(layouts["n"])


@precondition(aten.repeat_interleave.Tensor)
def _check_repeats(repeats: torch.Tensor, output_size: int | None = None) -> None:
    require(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat")
    require(repeats.dtype in (torch.int32, torch.int64), "repeats has to be Long or Int tensor")


@stepwise(aten.repeat_interleave.Tensor, when=lambda _, output_size=None: output_size is None)
def _repeat_after_counting(repeats: torch.Tensor) -> torch.Tensor:
    _check_repeats(repeats)
    size, negatives = torch.stack([repeats.sum(), (repeats < 0).sum()]).tolist()
    require(not negatives, "repeats can not be negative")
    return torch.repeat_interleave(repeats, output_size=size)


@stepwise(aten.bincount)
def bincount(x: torch.Tensor, weights: torch.Tensor | None, minlength: int) -> torch.Tensor:
    require(minlength >= 0, "minlength should be >= 0")
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    message = "bincount only supports 1-d non-negative integral inputs."
    require(x.dim() == 1 and not (x.is_floating_point() or x.is_complex()), message)
    require(x.dtype != torch.bool, message)
    least, most = torch.stack([x.min(), x.max()]).tolist()
    require(least >= 0, message)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    else:
        require(weights.shape == x.shape, "weights should be 1-d and have the same length as input")
        weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, x.long(), weights)


def _run_starts(rows: torch.Tensor) -> torch.Tensor:
    """Whether each row differs from the one before."""
    differs = rows[1:] != rows[:-1]
    differs = differs.flatten(1).any(1) if rows.dim() > 1 else differs
    return torch.cat([differs.new_ones(min(len(rows), 1)), differs])


def _unsorted(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(values).scatter_(0, order, values)


def _sort_keys(rows: torch.Tensor) -> torch.Tensor:
    """One number for each row, in the rows' lexicographic order. Each pass halves the columns."""
    keys = rows.reshape(len(rows), -1)
    while keys.shape[1] > 1:
        values, order = keys.flatten().sort()
        ranks = _unsorted(_run_starts(values).cumsum(0) - 1, order).view(keys.shape)
        ranks = torch.constant_pad_nd(ranks, (0, keys.shape[1] % 2))
        keys = ranks[:, ::2] * keys.numel() + ranks[:, 1::2]
    return keys[:, 0]


def _distinct(
    x: torch.Tensor, dim: int | None, sorts: bool, return_inverse: bool, return_counts: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if dim is not None:
        x.size(dim)  # Raises for a dimension that `x` lacks.
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    inverse, counts = (x.new_empty(0, dtype=torch.int64) for _ in range(2))
    if dim is not None and x.numel() == 0:
        require(
            x.size(dim) == 0 and x.shape.count(0) == 1,
            "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied",
        )
        return x.clone(), inverse, counts
    order = None
    if sorts and rows.dim() == 1:
        rows, order = rows.sort()
    elif sorts:
        order = _sort_keys(rows).argsort()
        rows = rows.index_select(0, order)
    is_start = _run_starts(rows)
    starts = is_start.nonzero()[:, 0]
    # Along a dimension, PyTorch computes both whether or not they were asked for.
    if return_inverse or dim is not None:
        inverse = is_start.cumsum(0) - 1
        inverse = inverse if order is None else _unsorted(inverse, order)
        inverse = inverse.view(x.shape) if dim is None else inverse
    if return_counts or dim is not None:
        counts = starts.diff(append=starts.new_full((1,), len(rows)))
    return rows.index_select(0, starts).movedim(0, dim or 0).contiguous(), inverse, counts


stepwise(aten._unique)(lambda x, _, inverse: _distinct(x, None, True, inverse, False)[:2])
stepwise(aten._unique2)(lambda x, _, *wanted: _distinct(x, None, True, *wanted))
stepwise(aten.unique_dim)(lambda x, dim, _, *wanted: _distinct(x, dim, True, *wanted))
stepwise(aten.unique_dim_consecutive)(lambda x, dim, *wanted: _distinct(x, dim, False, *wanted))
stepwise(aten.unique_consecutive)(
    lambda x, inverse, counts, dim: _distinct(x, dim if x.dim() else None, False, inverse, counts)
)
