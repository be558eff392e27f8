"""Describes any mask as a span of keys for each query, which is what the TPU's kernel takes.

That covers causal masks, windows, prefixes, packed documents and padding. It is found on the
device, so a new mask compiles nothing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.attention.blocks import Walk
from torchtpu.ops.attention.call import BATCH, KEYS, Attention, Bias, Block, Spans
from torchtpu.ops.kit.numerics import cast


class Found(NamedTuple):
    spans: Spans
    # For each batch and key. No query sees the others, even within its span.
    is_used: Array | None
    # Whether that says all that the masks and the bias do. None if it is sure to.
    is_exact: Array | None


def are_given(attention: Attention) -> bool:
    has_only_spans = all(isinstance(mask, Spans) for mask in attention.masks)
    return has_only_spans and len(attention.masks) < 2 and not isinstance(attention.change, Bias)


def find(attention: Attention) -> Found:
    batch, _, queries, keys = attention.whole.shape
    if are_given(attention):
        given: Any = attention.masks or [Spans(None, jnp.full((1,) * 4, keys, np.int32))]
        return Found(given[0], None, None)
    walk = Walk(attention)

    def visit(block: Block, allowed: Array, state: Any) -> Any:
        first, end, count, is_used, is_exact = state
        if isinstance(attention.change, Bias):
            bias = block.take(attention.change.bias)
            allowed &= ~jnp.isneginf(bias)
            is_exact &= (~allowed | (bias == 0)).all()
        in_all_heads, allowed = allowed.all(1, keepdims=True), allowed.any(1, keepdims=True)
        is_exact &= (allowed == in_all_heads).all()
        allowed = jnp.broadcast_to(allowed, (block.shape[BATCH], 1, *block.shape[2:]))
        places = block.spread(KEYS)
        return (
            jnp.minimum(first, jnp.where(allowed, places, keys).min(KEYS, keepdims=True)),
            jnp.maximum(end, jnp.where(allowed, places + 1, 0).max(KEYS, keepdims=True)),
            count + allowed.sum(KEYS, np.int32, keepdims=True),
            block.put(is_used, block.take(is_used) | allowed.any(2, keepdims=True)),
            is_exact,
        )

    def visit_rows(rows: Block, _: Any, state: Any) -> Any:
        zeros = jnp.zeros_like(rows.take(state[0]))
        new = walk.over_keys(rows, visit, (zeros + keys, zeros, zeros, *state[3:]))
        return (*map(rows.put, state[:3], new), *new[3:])

    zeros = jnp.zeros((batch, 1, queries, 1), np.int32)
    state = zeros, zeros, zeros, jnp.zeros((batch, 1, 1, keys), bool), jnp.ones((), bool)
    first, end, count, is_used, is_exact = walk.over_queries(visit_rows, state)
    first, is_used = jnp.minimum(first, end), is_used[:, 0, 0]
    used_before = jnp.pad(lax.cumsum(cast(is_used, np.int32), 1), ((0, 0), (1, 0)))
    below, above = (jnp.take_along_axis(used_before, x[:, 0, :, 0], 1) for x in (first, end))
    return Found(Spans(first, end), is_used, is_exact & (above - below == count[:, 0, :, 0]).all())
