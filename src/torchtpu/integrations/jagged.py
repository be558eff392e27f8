"""Attention on jagged tensors. PyTorch chooses among CUDA's kernels and strided nested tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.nested._internal import ops, sdpa
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

_general = sdpa.jagged_scaled_dot_product_attention


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    given: Any = query, key, value
    if query.device.type != "tpu" or not all(map(_has_ragged_length, given)):
        return _general(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    *given, _ = checked = sdpa._autocast(query, key, value, attn_mask)
    sdpa._validate_sdpa_input(*checked)
    if any(x.lengths() is not None for x in given):
        raise ValueError("Attention needs jagged tensors with no holes. Call .contiguous() first.")
    if query.size(1) != key.size(1) and not enable_gqa:
        raise ValueError("Queries and keys have different numbers of heads. Pass enable_gqa=True.")
    # The op has one width for all three.
    width = max(query.size(3), value.size(3))
    added = [width - x.size(3) for x in (query, query, value)]
    packed = [x.transpose(1, 2).values() for x in given]
    packed = [F.pad(x, (0, n)) if n else x for x, n in zip(packed, added, strict=True)]
    scale = 1 / math.sqrt(query.size(3)) if scale is None else scale
    output, *_ = torch.ops.aten._flash_attention_forward(
        *packed, query.offsets(), key.offsets(), 0, 0, dropout_p, is_causal, False, scale=scale
    )
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    output = output[..., : value.size(3)].contiguous()
    nested = nested_view_from_values_offsets_lengths(output, query.offsets(), None, **lengths)
    return nested.transpose(1, 2)


def _has_ragged_length(tensor: Any) -> bool:
    return tensor.layout == torch.jagged and tensor.dim() == 4 and tensor._ragged_idx == 2


ops.jagged_scaled_dot_product_attention = _attend
