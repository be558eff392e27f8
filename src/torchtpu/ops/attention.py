"""Scaled dot-product attention as one node, whose backward pass recomputes the weights."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops import context
from torchtpu.ops.matmul import contract
from torchtpu.ops.numerics import cast, widen
from torchtpu.ops.table import aten, has_kernel, lowering, precondition, require

_HEADS = ((0, 1), (0, 1))


@dataclasses.dataclass(frozen=True)
class _Attention:
    """Query heads that share a key head are stacked along the query's length."""

    query: Array
    key: Array
    scale: float | None

    def grouped(self, x: Array) -> Array:
        return x.reshape(*self.key.shape[:2], -1, x.shape[-1])

    def by_head(self, x: Array) -> Array:
        return x.reshape(*self.query.shape[:3], x.shape[-1])

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def scores(self, bias: Array | None, is_causal: bool) -> Array:
        products = contract(self.grouped(self.query), self.key, (((3,), (3,)), _HEADS))
        scores = self.by_head(products) * self.factor
        if bias is not None:
            scores = scores + cast(bias, scores.dtype)
        if is_causal:
            scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -np.inf)
        return scores

    def mix(self, weights: Array, rows: Array) -> Array:
        """For each query, the weighted sum of one row for each key."""
        weights = self.grouped(cast(weights, rows.dtype))
        return self.by_head(contract(weights, rows, (((3,), (2,)), _HEADS)))

    def mix_back(self, weights: Array, rows: Array) -> Array:
        """For each key, the weighted sum of one row for each query."""
        weights = self.grouped(cast(weights, rows.dtype))
        return contract(weights, self.grouped(rows), (((2,), (2,)), _HEADS))


def _dropout(x: Array, probability: float, seed: Array, offset: Array) -> Array:
    if probability == 0:
        return x
    kept = jax.random.uniform(context.key_at(seed, offset), x.shape, np.float32) >= probability
    return jnp.where(kept, x / (1 - probability), 0)


@lowering(aten._scaled_dot_product_fused_attention_overrideable)
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    heads = _Attention(query, key, scale)
    scores = heads.scores(bias, is_causal)
    peak = scores.max(-1, keepdims=True)
    is_masked_out = jnp.isneginf(peak)  # Such a query attends to nothing, and gives zeros.
    peak = jnp.where(is_masked_out, 0, peak)
    weights = lax.exp(scores - peak)
    total = jnp.where(is_masked_out, 1, weights.sum(-1, keepdims=True))
    seed, offset = context.random_state() if dropout_p else (jnp.zeros((), np.int64),) * 2
    result = heads.mix(_dropout(weights, dropout_p, seed, offset), value) / total
    log_total = (peak + lax.log(total))[..., 0]
    return result, log_total, None, None, query.shape[2], key.shape[2], seed, offset, None


@lowering(aten._scaled_dot_product_fused_attention_overrideable_backward)
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    wanted: Sequence[bool],
    *saved: Any,
    scale: float | None,
) -> tuple[Array | None, ...]:
    dropout_p, is_causal, seed, offset = saved[-4:]
    heads = _Attention(query, key, scale)
    # The saved logarithm would lose all precision beside a mask of the dtype's lowest value.
    scores = heads.scores(bias, is_causal)
    peak = scores.max(-1, keepdims=True)
    weights = lax.exp(scores - peak)
    weights = jnp.where(jnp.isneginf(peak), 0, weights / weights.sum(-1, keepdims=True))

    grad_weights = heads.by_head(contract(heads.grouped(grad), value, (((3,), (3,)), _HEADS)))
    grad_weights = _dropout(widen(grad_weights), dropout_p, seed, offset)
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True))
    grad_bias = None
    if bias is not None and wanted[3]:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        spread = [axis for axis in range(4) if shape[axis] == 1]
        grad_bias = grad_scores.sum(spread).reshape(bias.shape)
    return (
        heads.mix(grad_scores, key) * heads.factor,
        heads.mix_back(grad_scores, query) * heads.factor,
        heads.mix_back(_dropout(weights, dropout_p, seed, offset), grad),
        grad_bias,
    )


@precondition(aten._scaled_dot_product_fused_attention_overrideable)
def _check_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any, *_: Any, **__: Any
) -> None:
    require(
        query.size(3) == key.size(3) and key.size(2) == value.size(2),
        "scaled_dot_product_attention: queries and keys must have one width, and keys and values "
        f"one length, but got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}",
    )
    if bias is not None:
        bias.expand(*query.shape[:3], key.size(2))  # Raises unless it broadcasts.


def _gradient_shapes(grad: torch.Tensor, *inputs: Any, **_: Any) -> tuple[Any, ...]:
    return tuple(None if x is None else torch.empty_like(x) for x in inputs[:4])


# torch 2.11 has no meta kernel for it.
if not has_kernel(
    _backward := aten._scaled_dot_product_fused_attention_overrideable_backward.default, "Meta"
):
    torch.library.register_kernel(_backward, "meta", _gradient_shapes)
