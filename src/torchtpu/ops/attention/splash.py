"""Attention through JAX's splash kernel for TPUs, with a mask that is known only at run time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.ops.attention import blocks, spans
from torchtpu.ops.attention.call import (
    KEYS,
    QUERIES,
    Attention,
    Bias,
    Block,
    Results,
    SoftCap,
    Spans,
)
from torchtpu.ops.attention.spans import Found
from torchtpu.ops.kit.extents import resized
from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.runtime import jax_internals
from torchtpu.runtime.tiles import LANES

_WIDEST = 256
# The kernel's mask gets one int32 for each query, which must hold both ends of its span.
_BITS = 16


def suits(attention: Attention, shortest: int) -> bool:
    """As far as the shapes tell."""
    change, (*_, queries, keys) = attention.change, attention.whole.shape
    starts_at_0 = spans.are_given(attention) and spans.find(attention).spans.first is None
    return (
        all(x.dtype == attention.query.dtype for x in (attention.key, attention.value))
        and attention.query.dtype in (jnp.bfloat16, jnp.float32)
        and min(queries, keys) >= shortest
        and (starts_at_0 or keys < 2**_BITS)
        and max(attention.key.shape[3], attention.value.shape[3]) <= _WIDEST
        and attention.dropout is None
        and isinstance(change, Bias | SoftCap | None)
        and not (isinstance(change, Bias) and change.needs_gradient)
    )


def _before(end: Array, keys: Array) -> Array:
    return keys < end


def _within(span: Array, keys: Array) -> Array:
    return (keys >= span & (2**_BITS - 1)) & (keys < lax.shift_right_logical(span, _BITS))


def _next_visited(is_visited: Array, axis: int) -> Array:
    """The block to fetch at each step. A skipped step names one that is needed anyway."""
    count = is_visited.shape[axis]
    numbers = lax.broadcasted_iota(np.int32, is_visited.shape, axis)
    following = lax.cummin(jnp.where(is_visited, numbers, count), axis, reverse=True)
    last = jnp.where(is_visited, numbers, 0).max(axis, keepdims=True)
    return cast(jnp.minimum(following, last), np.int8 if count <= 128 else np.int16)


class _Kernel:
    """The call as the kernel takes it: with no batch, and padded to whole blocks."""

    def __init__(self, attention: Attention, found: Found) -> None:
        self._attention, self._found = attention, found
        self._batch, _, queries, keys = attention.whole.shape
        # Wide float32 blocks of the largest size overflow the vector memory.
        largest = blocks.LARGE // (2 if attention.query.dtype == np.float32 else 1)
        self._rows, self._columns = (min(largest, n + -n % LANES) for n in (queries, keys))
        self._queries, self._keys = queries + -queries % self._rows, keys + -keys % self._columns
        first, end = found.spans.first, found.spans.end
        self._has_one_mask = found.is_used is None and all(
            len(x) == 1 for x in jax.tree.leaves((first, end))
        )
        first, end = (
            jnp.broadcast_to(jnp.clip(x, 0, keys), (self._batch, 1, queries, 1))
            for x in (np.int32(0) if first is None else first, end)
        )
        self.sees_any = (first < end)[..., 0]
        self._is_seen = self._within_reach(first, end, keys)
        self._ends = [resized(x, (self._batch, 1, self._queries, 1)) for x in (first, end)]

    def _within_reach(self, first: Array, end: Array, keys: int) -> Array:
        """For each batch and key. It is false only for keys that no query sees."""
        if self._found.is_used is not None:
            return self._found.is_used[:, None]
        places = lax.iota(np.int32, keys)
        lowest = jnp.where(first < end, first, keys).min(QUERIES)
        return (places >= lowest) & (places < jnp.where(first < end, end, 0).max(QUERIES))

    def _only(self, x: Array, counts: Array) -> Array:
        """Padding may hold NaN, for which `passes` would repeat the pass without the kernel."""
        if not self._attention.isolates:
            return x
        return jnp.where(counts[..., None] if x.ndim == 4 else counts, x, 0)

    def padded(self, x: Array, length: int = 0) -> Array:
        widths = [width if width == 64 else width + -width % LANES for width in x.shape[3:]]
        return resized(x, (*x.shape[:2], length or self._queries, *widths))

    def run(self, function: Callable[..., Any], by_query: Sequence[Array]) -> Any:
        attention, is_used = self._attention, self._found.is_used
        query = cast(widen(attention.query) * attention.scale, attention.query.dtype)
        by_key = (self._only(x, self._is_seen) for x in attention.keys_in(attention.whole))
        query, *others = (self.padded(self._only(x, self.sees_any)) for x in (query, *by_query))
        arrays = [query, *(self.padded(x, self._keys) for x in by_key), *others]
        if is_used is not None:
            is_used = resized(cast(is_used, np.int32), (self._batch, self._keys))
        # Mosaic has one pass or six, and no three.
        is_default = attention.precision == lax.Precision.DEFAULT
        with jax.default_matmul_precision(None if is_default else "highest"):
            each = functools.partial(self._run_one, function)
            if not self._has_one_mask:
                return lax.map(lambda item: each(*item), (*self._ends, is_used, arrays))
            # The whole batch is one call then, as more heads.
            first, end = (x[0] for x in self._ends)
            results = each(first, end, None, [lax.collapse(x, 0, 2) for x in arrays])
            return jax.tree.map(lambda x: x.reshape(self._batch, -1, *x.shape[1:]), results)

    def _run_one(
        self, function: Callable[..., Any], first: Array, end: Array, is_used: Any, arrays: Any
    ) -> Any:
        def reached(top: Array) -> Array:
            rows = Block((0, 0, top, 0), (1, 1, self._rows, self._keys))
            return Spans(first[None], end[None]).reaches(rows, self._columns)

        is_visited = jax.vmap(reached)(jnp.arange(0, self._queries, self._rows, np.int32))[None]
        starts_at_0, change = self._found.spans.first is None, self._attention.change
        mask = jax_internals.SplashMask(
            is_visited=cast(is_visited, np.int8),
            next_keys=_next_visited(is_visited, 2),
            next_queries=_next_visited(is_visited, 1),
            by_query=(end if starts_at_0 else first | end << _BITS).reshape(-1),
            allows=_before if starts_at_0 else _within,
            is_used=is_used,
            block=(self._rows, self._columns),
            cap=change.cap if isinstance(change, SoftCap) else None,
        )
        return function(mask, *arrays)


def forward(attention: Attention, found: Found) -> Results:
    kernel = _Kernel(attention, found)
    output, log_total = kernel.run(jax_internals.splash_forward, [])
    shape = attention.whole.shape[:KEYS]
    output = resized(output, (*shape, attention.value.shape[3]))
    output = jnp.where(kernel.sees_any[..., None], output, 0)
    return Results(output, jnp.where(kernel.sees_any, resized(log_total, shape), -np.inf))


def backward(attention: Attention, found: Found, saved: Results, grads: Results) -> list[Array]:
    kernel = _Kernel(attention, found)
    log_total = jnp.where(kernel.sees_any, saved.log_total, 0)
    by_query = log_total, grads.output, blocks.offsets_of(saved, grads)
    padded = kernel.run(jax_internals.splash_backward, by_query)
    inputs = attention.query, attention.key, attention.value
    wide = [
        widen(resized(grad, (len(grad), *x.shape[1:])))
        for grad, x in zip(padded, inputs, strict=True)
    ]
    wide[0] *= attention.scale
    return [
        cast(grad.sum(0, keepdims=True) if len(x) < len(grad) else grad, x.dtype)
        for grad, x in zip(wide, inputs, strict=True)
    ]
