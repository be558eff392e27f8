"""Attention's backward pass from ordinary ops, for when that is itself differentiated.

PyTorch has no formula for the fused op. This one holds all the scores.
"""

import math
from typing import Any

import torch

_library = torch.library.Library("aten", "IMPL", "AutogradPrivateUse1")
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default


def install() -> None:
    _library.impl(_BACKWARD, _backward)


def _backward(*arguments: Any, scale: float | None = None) -> Any:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments[:5]):
        with torch.autocast("tpu", enabled=False):
            return _from_ordinary_ops(*arguments, scale=scale)
    with torch._C._AutoDispatchBelowAutograd():
        return _BACKWARD(*arguments, scale=scale)


def _from_ordinary_ops(*arguments: Any, scale: float | None) -> Any:
    narrow, bias, wanted = arguments[1].dtype, arguments[4], arguments[5]
    dropout_p, is_causal, *state = arguments[-4:]
    grad, query, key, value = (
        x.to(torch.promote_types(narrow, torch.float32)) for x in arguments[:4]
    )
    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scale = 1 / math.sqrt(query.size(3)) if scale is None else scale
    scores = query @ key.mT * scale
    scores = scores if bias is None else scores + bias
    if is_causal:
        is_later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_later, -math.inf)
    weights = torch._safe_softmax(scores, -1)
    kept = _kept(weights, dropout_p, state) if dropout_p else 1
    grad_weights = grad @ value.mT * kept
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    by_key = grad_scores.mT @ query * scale, (weights * kept).mT @ grad
    grads = grad_scores @ key * scale, *(x.unflatten(1, (-1, group)).sum(2) for x in by_key)
    has_bias = bias is not None and wanted[3]
    grad_bias = grad_scores.sum_to_size(bias.shape).to(bias.dtype) if has_bias else None
    return *(x.to(narrow) for x in grads), grad_bias


@torch.no_grad()
def _kept(weights: torch.Tensor, dropout_p: float, state: list[torch.Tensor]) -> torch.Tensor:
    """What dropout multiplied each weight by. With equal weights, the values' gradient shows it."""
    *front, queries, keys = weights.shape
    query, key = (weights.new_zeros(*front, length, 1) for length in (queries, keys))
    value = weights.new_zeros(*front, keys, queries)
    grad = torch.eye(queries, dtype=weights.dtype, device=weights.device).expand(*front, -1, -1)
    saved = grad, weights.new_full((*front, queries), math.log(keys), dtype=torch.float32)
    call = grad, query, key, value, None, [True, True, True, False], *saved, None, None
    grad_value = _BACKWARD(*call, queries, keys, dropout_p, False, *state)[2]
    return (grad_value.mT != 0).to(weights.dtype) / (1 - dropout_p if dropout_p < 1 else 1)
