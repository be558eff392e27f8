"""`scaled_dot_product_attention` as one node for each pass."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.attention import blocks, dropout, passes
from torchtpu.ops.attention.call import KEYS, QUERIES, Attention, Bias, Results, Spans, scale_for
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar, along, cast
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import aten, lowering, precondition, require

_NUMBERS = {"operands": ["dropout_p", "scale"], "special_values": {"dropout_p": [0]}}
_QUERIES, _KEYS, _SCORES = ("b", None, "q", None), ("b", None, "k", None), ("b", None, "q", "k")
# Below this length the scores are small, and XLA's own code is as good as the kernel.
SHORTEST_FOR_KERNEL = 1024


def described(
    arrays: Sequence[Array], bias: Bias | None, is_causal: bool, scale: Scalar, *dropping: Any
) -> Attention:
    query, key, value = arrays
    dims = context.work_dims((*query.shape[:3], key.shape[2]))
    end = cast(extents.size_of(dims[KEYS]), np.int32).reshape((1,) * 4)
    if is_causal:
        end = jnp.minimum(end, along(extents.positions(dims[QUERIES]) + 1, QUERIES, 4))
    return Attention(
        query,
        key,
        value,
        scale_for(query, scale),
        context.precision(value.dtype),
        blocks.LARGE,
        masks=(Spans(None, end),) if is_causal or extents.is_padded(dims[KEYS]) else (),
        change=bias,
        dropout=dropout.of(dims, *dropping),
        isolates=False,
    )


def _with_four_axes(bias: Array | None, needs_gradient: bool = False) -> Bias | None:
    if bias is None:
        return None
    return Bias(bias.reshape((1,) * (4 - bias.ndim) + bias.shape), needs_gradient)


@lowering(aten._scaled_dot_product_fused_attention_overrideable, **_NUMBERS)
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    dropout_p: Scalar,
    is_causal: bool,
    return_debug_mask: bool,
    scale: Scalar,
) -> tuple[Any, ...]:
    state = dropout.new_state(dropout_p)
    arrays = query, key, value
    call = described(arrays, _with_four_axes(bias), is_causal, scale, dropout_p, *state)
    output, log_total, _ = passes.forward(call, SHORTEST_FOR_KERNEL)
    return output, log_total, None, None, query.shape[2], key.shape[2], *state, None


@padding_rule(aten._scaled_dot_product_fused_attention_overrideable)
def _pad_attention(
    form: Form,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: Any,
    *_: Any,
    **__: Any,
) -> None:
    for tensor, labels in ((query, _QUERIES), (key, _KEYS), (value, _KEYS), (bias, _SCORES)):
        form.label(tensor, labels, 0)
    form.work_dims, form.results = _SCORES, [_QUERIES, _QUERIES[:3], ()]
    form.compact.update("qk")


@lowering(aten._scaled_dot_product_fused_attention_overrideable_backward, **_NUMBERS)
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    wanted: Sequence[bool],
    output: Array,
    log_total: Array,
    *rest: Any,
    scale: Scalar,
) -> tuple[Array | None, ...]:
    dropout_p, is_causal, *state = rest[-4:]
    change = _with_four_axes(bias, wanted[3])
    call = described((query, key, value), change, is_causal, scale, dropout_p, *state)
    saved, given = Results(output, log_total), Results(grad, jnp.zeros_like(log_total))
    grads = passes.backward(call, saved, given, SHORTEST_FOR_KERNEL)
    return *grads[:3], grads[3].reshape(bias.shape) if bias is not None and wanted[3] else None


@padding_rule(aten._scaled_dot_product_fused_attention_overrideable_backward)
def _pad_attention_backward(form: Form, grad: torch.Tensor, *rest: Any, **_: Any) -> None:
    _pad_attention(form, *rest)
    result, logarithms = rest[5:7]
    form.label(grad, _QUERIES, 0)
    form.label(result, _QUERIES, 0)
    # So that a padded query gives no weight to any key.
    form.label(logarithms, _QUERIES[:3], math.inf)
    form.results = [_QUERIES, _KEYS, _KEYS, _SCORES]
    form.replaced.update(max_q=lambda _: 0, max_k=lambda _: 0)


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
