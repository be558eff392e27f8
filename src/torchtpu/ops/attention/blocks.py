"""Attention in plain XLA, one block of scores at a time. Blocks that are masked out are skipped."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.attention.call import (
    BY_KEY,
    BY_QUERY,
    KEYS,
    QUERIES,
    Attention,
    Bias,
    Block,
    Results,
)
from torchtpu.ops.kit.numerics import cast, math_dtype, widen
from torchtpu.ops.kit.rounding import rounded

SMALL, LARGE = 256, 512
# Up to this many scores for each head are one block, which needs no loop.
_MOST_AT_ONCE = LARGE * LARGE
_SHARED = ((0, 1), (0, 1))


class Walk:
    """Loops over the blocks. The last along each axis is moved back, so that it is a whole one."""

    def __init__(self, attention: Attention) -> None:
        self._attention, self._whole = attention, attention.whole
        *_, queries, keys = self._whole.shape
        # For each entry of the batch.
        self.is_one_block = queries * keys <= _MOST_AT_ONCE or attention.entries_at_once > 0
        self._rows = min(queries, attention.block_size)
        self._columns = min(keys, attention.block_size * (attention.block_size // self._rows))

    def over_queries(self, visit: Callable[[Block, Any, Any], Any], state: Any) -> Any:
        """`visit` gets some queries with all keys, whether each is visited first, and the state."""
        batch, heads, queries, keys = self._whole.shape
        count, zero = np.int32(-(-queries // self._rows)), np.int32(0)
        if 0 < (entries := self._attention.entries_at_once) < batch:

            def of_entries(number: Array, state: Any) -> Any:
                starts = cast(number, np.int32) * entries, zero, zero, zero
                return visit(Block(starts, (entries, heads, queries, keys)), True, state)

            return lax.fori_loop(zero, batch // entries, of_entries, state)
        if self.is_one_block:
            return visit(self._whole, True, state)

        def step(number: Array, state: Any) -> Any:
            number = cast(number, np.int32)
            top = lax.rem(number, count) * self._rows
            starts = lax.div(number, count), zero, jnp.minimum(top, queries - self._rows), zero
            rows = Block(starts, (1, heads, self._rows, keys))
            return visit(rows, rows.spread(QUERIES) >= top if queries % self._rows else True, state)

        return lax.fori_loop(zero, batch * count, step, state)

    def over_keys(self, rows: Block, visit: Callable[[Block, Array, Any], Any], state: Any) -> Any:
        """`visit` gets each block that these queries may see, what they do see, and the state."""
        attention, keys, columns = self._attention, rows.shape[KEYS], self._columns
        if self.is_one_block:
            return visit(rows, attention.allows(rows), state)
        count = -(-keys // columns)
        is_visited = jnp.ones(count, bool)
        biases: list[Any] = [attention.change] if isinstance(attention.change, Bias) else []
        for mask in (*attention.masks, *biases):
            is_visited &= mask.reaches(rows, columns)
        visited_so_far = lax.cumsum(cast(is_visited, np.int32))

        def step(number: Array, state: Any) -> Any:
            left = (visited_so_far <= number).sum(dtype=np.int32) * columns
            start = jnp.minimum(left, keys - columns)
            block = Block((*rows.starts[:KEYS], start), (*rows.shape[:KEYS], columns))
            allowed = attention.allows(block)
            if keys % columns:
                allowed &= block.spread(KEYS) >= left
            return visit(block, allowed, state)

        return lax.fori_loop(np.int32(0), visited_so_far[-1], step, state)

    def everywhere(self, holds: Callable[[Block, Array], Array]) -> Array:
        """Whether this is true throughout the visited blocks."""

        def visit(block: Block, allowed: Array, so_far: Array) -> Array:
            return so_far & holds(block, allowed).all()

        return self.over_queries(
            lambda rows, _, so_far: self.over_keys(rows, visit, so_far), jnp.ones((), bool)
        )


class _Products(NamedTuple):
    """Query heads that share a key head are stacked along the query's length."""

    attention: Attention
    block: Block

    def _dot(self, x: Array, y: Array, axes: tuple[int, int]) -> Array:
        dimensions = (axes[:1], axes[1:]), _SHARED
        return lax.dot_general(x, y, dimensions, self.attention.precision, math_dtype(y.dtype))

    def _grouped(self, x: Array) -> Array:
        return x.reshape(len(x), self.attention.key.shape[1], -1, x.shape[-1])

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*self.block.shape[:3], x.shape[-1])

    def pairs(self, by_query: Array, by_key: Array) -> Array:
        return self._by_head(self._dot(self._grouped(by_query), by_key, (3, 3)))

    def mix(self, weights: Array, by_key: Array) -> Array:
        return self._by_head(self._dot(self._grouped(cast(weights, by_key.dtype)), by_key, (3, 2)))

    def mix_back(self, weights: Array, by_query: Array) -> Array:
        weights = cast(weights, by_query.dtype)
        return self._dot(self._grouped(weights), self._grouped(by_query), (2, 2))

    def scores(self, query: Array, key: Array, allowed: Array) -> tuple[Array, Array]:
        """Before and after they are changed and masked."""
        attention = self.attention
        plain = self.pairs(query, key) * attention.scale
        scores = attention.change.apply(plain, self.block) if attention.change else plain
        is_masked = attention.masks or allowed.size > 1
        return plain, jnp.where(allowed, scores, -np.inf) if is_masked else rounded(scores)

    def dropped(self, x: Array) -> Array:
        return self.attention.dropout(x, self.block) if self.attention.dropout else x

    def over_seen(
        self, mix: Callable[..., Array], weights: Array, read: Callable[[], Array], scores: Array
    ) -> Array:
        """`mix(weights, read())`, where a NaN or an Inf passes only between unmasked pairs."""
        mixed = mix(weights, read())
        if not self.attention.isolates:
            return mixed

        def apart() -> Array:
            x = read()  # Again, or XLA would prepare a copy for this branch, taken or not.
            # A NaN counts as both infinities, whose sum it is.
            is_infinite = jnp.concatenate([~(x < np.inf), ~(x > -np.inf)], -1)
            counts = mix(~jnp.isneginf(scores), cast(is_infinite, x.dtype))
            above, below = jnp.split(jnp.where(counts > 0, np.inf, counts), 2, -1)
            return mix(weights, _numbers_in(x)) + above - below

        return lax.cond(jnp.isnan(mixed).any(), apart, lambda: mixed)


def _numbers_in(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _finite(peak: Array) -> Array:
    return jnp.where(jnp.isneginf(peak), 0, peak)


class Sums(NamedTuple):
    """Each query's mix of values and total of weights, with its peak score taken off, and that."""

    mixed: Array
    total: Array
    peak: Array

    @classmethod
    def of_no_keys(cls, shape: Sequence[int], dtype: Any) -> "Sums":
        zeros = jnp.zeros((*shape[:3], 1), dtype)
        return cls(jnp.zeros(shape, dtype), zeros, zeros - np.inf)

    def finished(self) -> "Sums":
        return self._replace(total=jnp.where(jnp.isneginf(self.peak), 1, self.total))


def summed(
    attention: Attention, query: Array, block: Block, allowed: Array, so_far: Sums | None
) -> Sums:
    """With one more block of keys."""
    products = _Products(attention, block)
    scores = products.scores(query, attention.keys_in(block)[0], allowed)[1]
    peak = scores.max(-1, keepdims=True)
    if so_far:
        peak = jnp.maximum(peak, so_far.peak)
    weights = lax.exp(scores - _finite(peak))
    mixed = products.over_seen(
        products.mix, products.dropped(weights), lambda: attention.keys_in(block)[1], scores
    )
    total = weights.sum(-1)[..., None]
    if not so_far:
        return Sums(mixed, total, peak)
    decay = lax.exp(so_far.peak - _finite(peak))
    return Sums(mixed + decay * so_far.mixed, total + decay * so_far.total, peak)


def _softmax_of_rows(attention: Attention, walk: Walk, rows: Block) -> Sums:
    query = rows.take(attention.query, BY_QUERY)

    def visit(block: Block, allowed: Array, so_far: Sums) -> Sums:
        return summed(attention, query, block, allowed, None if walk.is_one_block else so_far)

    shape = *rows.shape[:3], attention.value.shape[3]
    sums: Sums = walk.over_keys(rows, visit, Sums.of_no_keys(shape, attention.scale.dtype))
    return sums.finished()


def forward(attention: Attention) -> Results:
    walk, dtype = Walk(attention), attention.query.dtype

    def visit(rows: Block, _: Any, results: list[Array]) -> list[Array]:
        mixed, total, peak = _softmax_of_rows(attention, walk, rows)
        parts = cast(mixed / total, dtype), (peak + lax.log(total))[..., 0], peak[..., 0]
        return [rows.put(x, part, BY_QUERY) for x, part in zip(results, parts, strict=True)]

    by_query = jnp.zeros(attention.query.shape[:3], attention.scale.dtype)
    output = jnp.zeros((*by_query.shape, attention.value.shape[3]), dtype)
    return Results(*walk.over_queries(visit, [output, by_query, by_query]))


def offsets_of(saved: Results, grads: Results) -> Array:
    """For each query, what the gradient of each of its weights is measured against."""
    return (widen(saved.output) * widen(grads.output)).sum(-1) - grads.log_total


def backward(attention: Attention, saved: Results, grads: Results) -> list[Any]:
    """The gradients of the queries, keys and values, and then of the change's parameters."""
    walk, change, dtype = Walk(attention), attention.change, attention.scale.dtype
    # The saved logarithm is a float32, and has no precision left beside a huge bias.
    needs_own_totals = walk.is_one_block or change is not None or dtype == np.float64
    needs_own_totals &= attention.has_all_keys
    offsets = offsets_of(saved, grads)[..., None]

    def visit_rows(rows: Block, is_first: Any, totals: list[Any]) -> list[Any]:
        query = rows.take(attention.query, BY_QUERY)
        grad, offset = (
            x if is_first is True else jnp.where(is_first, x, 0)
            for x in (rows.take(grads.output, BY_QUERY), rows.take(offsets, BY_QUERY))
        )
        total, peak = None, rows.take(saved.log_total, BY_QUERY)[..., None]
        if needs_own_totals:
            _, total, peak = _softmax_of_rows(attention, walk, rows)

        def visit(block: Block, allowed: Array, totals: list[Any]) -> list[Any]:
            grad_query, grad_key, grad_value, *others = totals
            products, (key, value) = _Products(attention, block), attention.keys_in(block)
            plain, scores = products.scores(query, key, allowed)

            def if_seen(x: Array) -> Array:
                return jnp.where(jnp.isneginf(scores), 0, x) if attention.isolates else x

            weights = lax.exp(scores - _finite(peak))
            weights = if_seen(weights if total is None else weights / total)
            grad_weights = products.dropped(products.pairs(grad, value))
            if walk.is_one_block and attention.has_all_keys:
                # This sum has not been rounded to the output's dtype.
                mean = if_seen(weights * grad_weights).sum(-1) - rows.take(
                    grads.log_total, BY_QUERY
                )
                grad_scores = weights * (grad_weights - mean[..., None])
            else:
                grad_scores = weights * (grad_weights - offset)
            if change:
                is_seen = ~jnp.isneginf(scores)
                grad_scores, others = change.pull_back(grad_scores, plain, is_seen, block, others)
            grad_scores = if_seen(grad_scores)
            # Where a query or a key that is not finite counts, the scores' gradient shows it.
            by_query, by_key = (_numbers_in(x) if attention.isolates else x for x in (query, key))
            by_value = products.over_seen(
                products.mix_back, products.dropped(weights), lambda: grad, scores
            )
            return [
                grad_query + products.mix(grad_scores, by_key),
                block.add(grad_key, products.mix_back(grad_scores, by_query), BY_KEY),
                block.add(grad_value, by_value, BY_KEY),
                *others,
            ]

        part, *others = walk.over_keys(rows, visit, [jnp.zeros(query.shape, dtype), *totals[1:]])
        return [rows.add(totals[0], cast(part * attention.scale, query.dtype), BY_QUERY), *others]

    zeros = [jnp.zeros(x.shape, dtype) for x in (attention.key, attention.value)]
    zeros = [jnp.zeros_like(attention.query), *zeros, *(change.zero_gradients() if change else ())]
    grad_query, grad_key, grad_value, *others = walk.over_queries(visit_rows, zeros)
    narrowed = (cast(x, grad_query.dtype) for x in (grad_key * attention.scale, grad_value))
    return [grad_query, *narrowed, *others]
