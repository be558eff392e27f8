"""Paged attention on a pool in which keys and values alternate, as JAX's kernel for TPUs needs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.own_ops import paged_attention
from torchtpu.ops.attention import paged
from torchtpu.ops.attention.paged import Paged
from torchtpu.ops.attention.sequences import is_limit
from torchtpu.ops.kit.extents import resized
from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import lowering
from torchtpu.ops.kit.tpu_variants import by_platform, without_64_bits
from torchtpu.runtime.tiles import LANES

_QUERIES_AT_ONCE, _KEYS_AT_ONCE = 32, 1024
# The table must fit a core's scalar memory, and two blocks of pages its vector memory.
MOST_TABLE_ENTRIES, _BYTES_AT_ONCE = 1 << 16, 1 << 21


def kernels_sizes(heads: int, width: int, dtype: torch.dtype) -> tuple[int, int]:
    """The fewest key heads and the least width, from these up, that fill a TPU's tiles."""
    rows = max(1, heads * dtype.itemsize // 2)
    rows = 1 << (rows - 1).bit_length() if rows < 8 else rows + -rows % 8
    return rows * 2 // dtype.itemsize, width + -width % LANES


def _suits_the_kernel(call: Paged) -> bool:
    (pages,), dtypes = call.pools, {jnp.bfloat16: torch.bfloat16, jnp.float32: torch.float32}
    dtype = next((own for known, own in dtypes.items() if pages.dtype == known), None)
    sizes = pages.shape[2] // 2, pages.shape[3]
    return (
        dtype is not None
        and kernels_sizes(*sizes, dtype) == sizes
        and 0 < call.table.size <= MOST_TABLE_ENTRIES
        and 0 < pages[:1].size * dtype.itemsize <= 2 * _BYTES_AT_ONCE
    )


@lowering(paged_attention(), use_meta=False)
def _attend(
    query: Array,
    pages: Array,
    table: Array,
    boundaries: Array,
    lengths: Array,
    scale: float | None,
    left: int | None,
    right: int | None,
    cap: float | None,
    sinks: Array | None,
) -> tuple[Array, Array]:
    call = paged.described(query, [pages], table, boundaries, lengths, scale, left, right)
    call = dataclasses.replace(call, cap=cap)
    if sinks is not None:
        output, log_total = paged.in_tiles(call)
        share = jax.nn.sigmoid(log_total.T - widen(sinks))[..., None]
        return cast(widen(output) * share, output.dtype), log_total
    if right != 0 or not _suits_the_kernel(call):
        return paged.in_tiles(call)
    scale = query.shape[2] ** -0.5 if scale is None else scale
    window = left + 1 if is_limit(left) else None
    on_tpu = functools.partial(_on_tpu, scale=scale, window=window)
    results: tuple[Array, Array] = by_platform(paged.in_tiles, on_tpu, call, keeps_64_bits=True)
    return results


def _on_tpu(call: Paged, **options: Any) -> tuple[Array, Array]:
    """The kernel gives no logarithms. XLA drops their loops if nothing reads them."""
    kernel = functools.partial(with_kernel, **options)
    has_keys = (call.query_counts <= call.key_counts).all()
    is_usual = has_keys & (call.starts[0] == 0) & call.query_counts.any()
    output = lax.cond(
        is_usual, lambda: without_64_bits(kernel, call), lambda: jnp.full_like(call.query, np.nan)
    )
    # It multiplies masked values by 0, which lets a NaN through to earlier queries.
    output = lax.cond(jnp.isnan(output).any(), lambda: paged.in_tiles(call)[0], lambda: output)
    return output, paged.in_tiles(call)[1]


def with_kernel(call: Paged, scale: float, window: int | None) -> Array:
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as kernels

    (pages,), (count, *rest) = call.pools, call.query.shape
    # Each sequence that it visits must have a query.
    order = jnp.argsort(call.query_counts == 0, stable=True)
    boundaries = jnp.pad(lax.cumsum(call.query_counts[order]), (1, 0))
    rows = min(_QUERIES_AT_ONCE, count + -count % 8)
    at_once = min(_KEYS_AT_ONCE // pages.shape[1], _BYTES_AT_ONCE // pages[:1].nbytes)
    is_default = call.precision == lax.Precision.DEFAULT
    with jax.default_matmul_precision(None if is_default else "highest"):
        output = kernels.ragged_paged_attention(
            resized(call.query, (count + -count % rows, *rest)),
            pages,
            call.key_counts[order],
            jnp.clip(call.table[order], 0, len(pages) - 1),
            boundaries,
            (call.query_counts > 0).sum(keepdims=True, dtype=np.int32),
            sm_scale=scale,
            sliding_window=window,
            soft_cap=call.cap,
            num_kv_pages_per_block=min(max(at_once, 1), call.table.shape[1]),
            num_queries_per_block=rows,
        )
    return jnp.where((lax.iota(np.int32, count) < boundaries[-1])[:, None, None], output[:count], 0)


@padding_rule(paged_attention())
def _pad(form: Form, query: Any, pages: Any, table: Any, boundaries: Any, *rest: Any) -> None:
    form.label(query, ["q", None, None])
    form.label(table, ["sequences", "pages"], 0)
    form.label(boundaries, ["boundaries"], 0)
    form.label(rest[0], ["sequences"], 0)
    form.compact.update(["q", "boundaries", "sequences", "pages"])
    form.results = [["q", None, None], ["q"]]
