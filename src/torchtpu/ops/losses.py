"""Losses that read class labels."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.indexing import checked
from torchtpu.ops.numerics import cast, widen
from torchtpu.ops.table import aten, lowering, precondition, require

_NO_REDUCTION, _MEAN = 0, 1


def _label_weights(x: Array, labels: Array, weight: Array | None, is_ignored: Array) -> Array:
    dtype = widen(x).dtype
    weights = jnp.ones(labels.shape, dtype) if weight is None else cast(weight, dtype)[labels]
    return jnp.where(is_ignored, 0, weights)


@lowering(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    axis = min(1, x.ndim - 1)
    target = cast(target, np.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    is_ignored = target == ignore_index
    labels = checked(jnp.where(is_ignored, 0, target), x.shape[axis], what="target class")
    picked = jnp.take_along_axis(x, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    weights = _label_weights(x, labels, weight, is_ignored)
    losses = jnp.where(is_ignored, 0, -widen(picked) * weights)
    if reduction == _NO_REDUCTION:
        return losses, weights.sum() if x.ndim == 1 else jnp.zeros((), x.dtype)
    return losses.sum() / (weights.sum() if reduction == _MEAN else 1), weights.sum()


@lowering(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    axis = min(1, x.ndim - 1)
    target = cast(target, np.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    is_ignored = target == ignore_index
    labels = cast(jnp.where(is_ignored, -1, target), np.int32)
    grad = widen(grad) / (widen(total_weight) if reduction == _MEAN else 1)
    slopes = -grad * _label_weights(x, labels, weight, is_ignored)
    is_label = lax.broadcasted_iota(np.int32, x.shape, axis) == jnp.expand_dims(labels, axis)
    return jnp.where(is_label, jnp.expand_dims(slopes, axis), 0)


@precondition(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _check_labels(x: torch.Tensor, target: torch.Tensor, *_: object) -> None:
    require(
        target.dtype in (torch.int64, torch.uint8),
        f"nll_loss: expected target dtype to be Long or Byte, but got {target.dtype}. Use .long().",
    )
