"""Chooses between the TPU's kernel and plain XLA, for each pass."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torchtpu.ops.attention import blocks, spans, splash
from torchtpu.ops.attention.call import Attention, Results
from torchtpu.ops.kit.tpu_variants import by_platform, without_64_bits

# The kernel pads to this length.
_SHORTEST = 128
# 256 MiB in float32.
_MOST_SCORES_ON_TPU = 1 << 26


def forward(attention: Attention, shortest: int = _SHORTEST) -> Results:
    """With no peak. Calls with fewer queries or keys than `shortest` stay in plain XLA."""
    return _run(_without_peak, splash.forward, shortest, attention)


def backward(
    attention: Attention, saved: Results, grads: Results, shortest: int = _SHORTEST
) -> list[Any]:
    return _run(blocks.backward, splash.backward, shortest, attention, saved, grads)


def _without_peak(attention: Attention) -> Results:
    return blocks.forward(attention)._replace(peak=None)


def _run(plain: Callable[..., Any], kernel: Callable[..., Any], shortest: int, *given: Any) -> Any:
    if splash.suits(given[0], shortest):
        on_tpu = functools.partial(_on_tpu, plain, kernel)
    elif _gains_from_batches(given[0]):
        on_tpu = functools.partial(_in_batches, plain)
    else:
        return plain(*given)
    return by_platform(plain, on_tpu, *given, keeps_64_bits=True)


def _gains_from_batches(attention: Attention) -> bool:
    """Not with a user's functions for the mask or the scores, which come with their own blocks."""
    has_functions = not all(
        isinstance(x, (jax.Array, np.ndarray, np.generic, int, float))
        for x in jax.tree.leaves(attention)
    )
    is_small = blocks.Walk(attention).is_one_block
    return bool(_batched(attention).entries_at_once) and not (has_functions or is_small)


def _batched(attention: Attention) -> Attention:
    """A TPU is idle in a loop of small products, so it takes as many scores at once as fit."""
    batch, *each = attention.whole.shape
    fitting = _MOST_SCORES_ON_TPU // max(1, math.prod(each))
    entries = max((n for n in range(1, min(batch, fitting) + 1) if batch % n == 0), default=0)
    return dataclasses.replace(attention, entries_at_once=entries)


def _in_batches(plain: Callable[..., Any], attention: Attention, *rest: Any) -> Any:
    return plain(_batched(attention), *rest)


def _on_tpu(
    plain: Callable[..., Any], kernel: Callable[..., Any], attention: Attention, *rest: Any
) -> Any:
    attention = dataclasses.replace(attention, block_size=blocks.LARGE)
    found = spans.find(attention)

    def with_kernel(found: spans.Found = found) -> Any:
        return without_64_bits(kernel, dataclasses.replace(attention, masks=()), found, *rest)

    def without_kernel() -> Any:
        return _in_batches(plain, attention, *rest)

    if not attention.isolates:
        if found.is_exact is None:
            return with_kernel()
        return lax.cond(found.is_exact, with_kernel, without_kernel)
    # The kernel multiplies masked pairs by 0. So whatever gets through arrives as a NaN, and only
    # then is the pass repeated. For a mask that it cannot take, empty spans have it skip all work.
    is_exact = True if found.is_exact is None else found.is_exact
    taken = dataclasses.replace(found.spans, end=jnp.where(is_exact, found.spans.end, 0))
    results = with_kernel(found._replace(spans=taken))
    has_nan = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(results)]).any()
    return lax.cond(is_exact & ~has_nan, lambda: results, without_kernel)
