"""Bags of embeddings, and the renormalization that `max_norm` asks for."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.embeddings import embedding_backward
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.indices import checked, labels_of_index
from torchtpu.ops.kit.numerics import Scalar, cast, widen
from torchtpu.ops.kit.padding import Form, Layouts, padding_rule
from torchtpu.ops.kit.table import aten, lowering, precondition, require, stepwise

_SUM, _MEAN, _MAX = range(3)


def _rows(table: Array, index: Array) -> Array:
    """Zeros for an index past the end."""
    if len(table) == 0:
        return jnp.zeros((len(index), *table.shape[1:]), widen(table).dtype)
    return widen(table.at[cast(index, np.int32)].get(mode="fill", fill_value=0))


@lowering(aten.embedding_renorm_, operands=["max_norm"])
def renormalize(weight: Array, index: Array, max_norm: Scalar, norm_type: float) -> Array:
    index = checked(index.ravel(), len(weight), wraps=True)
    rows = _rows(weight, index)
    norms = jnp.linalg.norm(rows, norm_type, 1, keepdims=True)
    rows = jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return weight.at[index].set(cast(rows, weight.dtype), mode="drop")


@padding_rule(aten.embedding_renorm_)
def _pad_renormalize(form: Form, weight: torch.Tensor, index: torch.Tensor, *_: Any) -> None:
    form.label(index, labels_of_index(index))
    form.index(index, weight, 0, wraps=True)


def _bag_of_each(index: Array, offsets: Array) -> Array:
    length = context.true_size(index, 0)
    offsets = extents.masked(offsets, context.dims_of_array(offsets), length)
    is_sorted = jnp.diff(offsets, append=cast(length, offsets.dtype)) >= 0
    context.check(
        is_sorted.all() & (offsets[:1] == 0).all(),
        "offsets must start at 0, never decrease, and not exceed the input's length",
    )
    starts = jnp.zeros(len(index), np.int32).at[cast(offsets[1:], np.int32)].add(1, mode="drop")
    return starts.cumsum(dtype=np.int32)


@lowering(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Array,
    index: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Array | None, ...]:
    shape, bags = context.result_shape(), _bag_of_each(index, offsets)
    index = checked(index, len(weight))
    rows = _rows(weight, index)
    is_left_out = (index == padding_idx) | (index == len(weight))
    members = jnp.where(is_left_out, len(offsets), bags)  # Scatters drop those.
    sizes = jnp.zeros(len(offsets), np.int32).at[members].add(1)
    counts = sizes[: shape[0], None]
    if mode != _MAX:
        rows = rows if sample_weights is None else rows * widen(sample_weights)[:, None]
        sums = jnp.zeros(shape, rows.dtype).at[members].add(rows)
        result = sums / cast(jnp.maximum(counts, 1), sums.dtype) if mode == _MEAN else sums
        return result, bags, sizes, jnp.zeros(context.result_shape(3), np.int32)
    peaks = jnp.full(shape, -np.inf, rows.dtype).at[members].max(rows)
    is_peak = (rows == _rows(peaks, members)) | jnp.isnan(rows)
    positions = jnp.where(is_peak, jnp.arange(len(index), dtype=np.int32)[:, None], len(index))
    first = jnp.full(shape, len(index), np.int32).at[members].min(positions)
    return jnp.where(counts > 0, peaks, 0), bags, sizes, jnp.append(index, np.int32(-1))[first]


def _label_bags(form: Form, count: int) -> None:
    """With `include_last_offset` there is one bag fewer than there are offsets."""

    def bags(layouts: Layouts) -> extents.Dim:
        offsets = layouts["offsets"]
        return extents.padded(count, extents.length_of(offsets) * extents.is_padded(offsets))

    form.derived["bags"] = bags
    form.compact.update(("index", "offsets"))


@padding_rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def _pad_bags(
    form: Form, weight: torch.Tensor, index: torch.Tensor, offsets: torch.Tensor, *rest: Any
) -> None:
    _, mode, _, sample_weights, include_last_offset, _ = rest
    _label_bags(form, offsets.size(0) - include_last_offset)
    form.label(index, ["index"])
    form.label(sample_weights, ["index"])
    form.label(offsets, ["offsets"])
    form.index(index, weight, 0)
    form.results = [("bags", None), ["index"], ["offsets"], ("bags", None) if mode == _MAX else ()]


@lowering(aten._embedding_bag_dense_backward)
def dense_backward(
    grad: Array,
    index: Array,
    bags: Array,
    sizes: Array,
    winners: Array,
    count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sample_weights: Array | None,
    padding_idx: int,
) -> Array:
    grad = widen(grad)
    if mode == _MAX:
        key = cast(winners, np.int32), jnp.arange(grad.shape[1], dtype=np.int32)
        table = jnp.zeros((count, grad.shape[1]), grad.dtype)
        return table.at[key].add(grad, mode="drop", wrap_negative_indices=False)
    if mode == _MEAN:
        grad = grad / cast(jnp.maximum(sizes[: len(grad), None], 1), grad.dtype)
    rows = _rows(grad, bags)
    rows = rows if sample_weights is None else rows * widen(sample_weights)[:, None]
    return embedding_backward(rows, index, count, padding_idx, scale_grad_by_freq)


@lowering(aten._embedding_bag_backward)
def embedding_bag_backward(grad: Array, index: Array, offsets: Array, *rest: Any) -> Array:
    *settings, _, sample_weights, padding_idx = rest
    return dense_backward(grad, index, *settings, sample_weights, padding_idx)  # type: ignore[call-arg]


@stepwise(aten._embedding_bag_backward, when=lambda *given: given[9])
def _sparse_backward(grad: Any, index: Any, offsets: Any, bags: Any, sizes: Any, *rest: Any) -> Any:
    _, count, scales, mode, _, *last = rest
    given = grad, index, offsets, bags, sizes, count, scales, mode, *last
    return aten._embedding_bag_sparse_backward(*given)


@padding_rule(aten._embedding_bag_dense_backward)
def _pad_dense_backward(form: Form, grad: torch.Tensor, index: torch.Tensor, *rest: Any) -> None:
    bags, sizes, winners, count, _, mode, sample_weights, _ = rest
    _label_bags(form, grad.size(0))
    form.label(grad, ("bags", None), 0)
    form.label(index, ["index"], count)
    form.label(bags, ["index"])
    form.label(sample_weights, ["index"])
    form.label(sizes, ["offsets"])
    form.label(winners, ("bags", None) if mode == _MAX else ())


@padding_rule(aten._embedding_bag_backward)
def _pad_backward(form: Form, grad: Any, index: Any, offsets: Any, *rest: Any) -> None:
    *settings, _, sample_weights, padding_idx = rest
    _pad_dense_backward(form, grad, index, *settings, sample_weights, padding_idx)
    form.label(offsets, ["offsets"])


@lowering(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(
    grad: Array, weight: Array, index: Array, offsets: Array, bags: Array, mode: int, padding: int
) -> Array:
    return jnp.where(index == padding, 0, (_rows(grad, bags) * _rows(weight, index)).sum(1))


@padding_rule(aten._embedding_bag_per_sample_weights_backward)
def _pad_sample_weights_backward(form: Form, grad: Any, weight: Any, *rest: Any) -> None:
    index, offsets, bags, *_ = rest
    form.label(grad, ("bags", None), 0)
    form.label(offsets, ["offsets"])
    form.label(index, ["index"])
    form.label(bags, ["index"])
    form.compact.add("bags")
    form.results = [["index"]]


@precondition(aten._embedding_bag, aten._embedding_bag_forward_only)
def _check_bags(
    weight: torch.Tensor, index: torch.Tensor, offsets: torch.Tensor, *rest: Any
) -> None:
    require(weight.dim() == 2, f"weight has to be a 2D Tensor, but got {weight.dim()}D")
    require(index.dim() == offsets.dim() == 1, "embedding_bag: input and offsets have to be 1D")
    require(
        rest[3] is None or rest[3].dtype == weight.dtype,
        f"embedding_bag: expected per_sample_weights to have the weight's dtype {weight.dtype}",
    )


@precondition(aten.embedding_renorm_)
def _check_table(weight: torch.Tensor, index: torch.Tensor, *_: object) -> None:
    require(weight.dim() == 2, f"embedding_renorm_: weight must be 2-D, but is {weight.dim()}-D")
    require(
        index.dtype in (torch.int32, torch.int64),
        f"embedding_renorm_: expected indices to be Long or Int, but got {index.dtype}",
    )
