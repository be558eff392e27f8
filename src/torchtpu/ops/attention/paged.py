"""Attention over keys that lie in the pages of a pool, of which it reads only those in use."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.attention import blocks, sequences
from torchtpu.ops.attention.call import Attention, SoftCap, Spans, scale_for, static
from torchtpu.ops.attention.sequences import Sequences, at
from torchtpu.ops.kit import context
from torchtpu.ops.kit.extents import resized
from torchtpu.ops.kit.numerics import cast

# A tile is some queries of one sequence. Those of sequences that decode go in groups.
_ROWS, _GROUP, _COLUMNS = 128, 8, 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    # [tokens, heads, width]
    query: Array
    # Each is [pages, page size, heads, width]: keys and values, or one in which they alternate.
    # They have the queries' dtype, or hold its bits as integers.
    pools: tuple[Array, ...]
    # For each sequence: its pages, where its queries start, and how many queries and keys it has.
    table: Array
    starts: Array
    query_counts: Array
    key_counts: Array
    # For each query, the keys of its sequence that it sees.
    first: Array
    end: Array
    scale: Array
    precision: lax.Precision = static()
    cap: float | None = static(default=None)

    def keys_at(self, numbers: Array, places: Array, is_used: Array) -> list[Array]:
        """With their values, for these sequences. A slot that is not in use may hold anything."""
        count, size = self.pools[0].shape[:2]
        page = self.table.at[numbers[:, None], lax.div(places, np.int32(size))].get(mode="clip")
        slots = jnp.where(is_used, page * size + lax.rem(places, np.int32(size)), count * size)
        rows = [
            jnp.take(lax.collapse(pool, 0, 2), slots, 0, mode="fill", fill_value=0)
            for pool in self.pools
        ]
        if len(rows) == 1:
            rows = [*jnp.unstack(rows[0].reshape(*slots.shape, -1, 2, rows[0].shape[-1]), axis=3)]
        return [x.swapaxes(1, 2).view(self.query.dtype) for x in rows]


def described(
    query: Array,
    pools: Sequence[Array],
    table: Array,
    boundaries: Array,
    lengths: Array,
    scale: Any,
    left: int | None,
    right: int | None,
) -> Paged:
    count, size = pools[0].shape[:2]
    boundaries = sequences.checked_boundaries(boundaries, query, "cu_seq_q")
    sequences.check_room(lengths, context.true_size(table, 1) * size)
    is_used = lax.iota(np.int32, table.shape[1]) * size < lengths[:, None]
    context.check(~is_used | ((table >= 0) & (table < count)), "block_table names no such page")
    lengths = cast(lengths, np.int32)
    own = Sequences.of(len(query), boundaries, jnp.zeros_like(lengths), lengths)
    starts, counts = (resized(x, lengths.shape) for x in (boundaries, jnp.diff(boundaries)))
    return Paged(
        query,
        (*pools,),
        cast(table, np.int32),
        starts,
        counts,
        lengths,
        *own.ranges(left, right),
        scale_for(query, scale),
        context.precision(query.dtype),
    )


def in_tiles(call: Paged) -> tuple[Array, Array]:
    """The output, and the logarithm of each head's and query's total weight. In plain XLA."""
    results = jnp.zeros_like(call.query), jnp.full(call.query.shape[:2], -np.inf, np.float32)
    if call.pools[0].size and call.table.size:
        counts, rows = call.query_counts, min(len(call.query), _ROWS)
        results = _over_tiles(
            call, cast(counts == 1, np.int32), 1, min(len(counts), _GROUP), results
        )
        results = _over_tiles(call, jnp.where(counts > 1, -(-counts // rows), 0), rows, 1, results)
    return results[0], results[1].T


def _over_tiles(call: Paged, tiles: Array, rows: int, group: int, results: Any) -> Any:
    """`tiles` says how many each sequence has."""
    ends = lax.cumsum(tiles)

    def visit(step: Array, results: Any) -> Any:
        own = cast(step, np.int32) * group + lax.iota(np.int32, group)
        numbers = (ends <= own[:, None]).sum(1, dtype=np.int32)
        places = (own - at(ends - tiles, numbers))[:, None] * rows + lax.iota(np.int32, rows)
        is_real = (own < ends[-1])[:, None] & (places < at(call.query_counts, numbers)[:, None])
        tokens = jnp.where(is_real, at(call.starts, numbers)[:, None] + places, len(call.query))
        mixed, total, peak = _sums_of(call, numbers, tokens)
        parts = mixed / total, (peak + lax.log(total))[..., 0]
        return tuple(
            x.at[tokens].set(cast(part, x.dtype).swapaxes(1, 2), mode="drop")
            for x, part in zip(results, parts, strict=True)
        )

    return lax.fori_loop(np.int32(0), -(-ends[-1] // group), visit, results)


def _sums_of(call: Paged, numbers: Array, tokens: Array) -> blocks.Sums:
    query, first, end = (
        jnp.take(x, tokens, 0, mode="fill", fill_value=0)
        for x in (call.query, call.first, call.end)
    )
    query, columns = query.swapaxes(1, 2), max(_COLUMNS, tokens.shape[1])
    highest = jnp.where(first < end, end, 0).max(1, keepdims=True)
    lowest = jnp.where(first < end, first, highest).min(1, keepdims=True)

    def visit(step: Array, so_far: blocks.Sums) -> blocks.Sums:
        start = lowest + cast(step, np.int32) * columns
        places = start + lax.iota(np.int32, columns)
        key, value = call.keys_at(numbers, places, places < highest)
        spans = Spans(*((x - start)[:, None, :, None] for x in (first, end)))
        change = SoftCap(call.cap) if call.cap else None
        part = Attention(query, key, value, call.scale, call.precision, columns, (spans,), change)
        return blocks.summed(part, query, part.whole, part.allows(part.whole), so_far)

    nothing = blocks.Sums.of_no_keys(query.shape, call.scale.dtype)
    steps = -(-(highest - lowest).max() // columns)
    sums: blocks.Sums = lax.fori_loop(np.int32(0), steps, visit, nothing)
    return sums.finished()
