"""Chooses between the TPU's kernel and plain XLA, for each pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from torchtpu.ops.attention import blocks, spans, splash
from torchtpu.ops.attention.call import Attention, Results
from torchtpu.ops.kit.tpu_variants import by_platform, without_64_bits

# The kernel pads to this length.
_SHORTEST = 128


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
    if not splash.suits(given[0], shortest):
        return plain(*given)
    return by_platform(plain, functools.partial(_on_tpu, plain, kernel), *given, keeps_64_bits=True)


def _on_tpu(
    plain: Callable[..., Any], kernel: Callable[..., Any], attention: Attention, *rest: Any
) -> Any:
    attention = dataclasses.replace(attention, block_size=blocks.LARGE)
    found = spans.find(attention)

    def with_kernel() -> Any:
        return without_64_bits(kernel, dataclasses.replace(attention, masks=()), found, *rest)

    if found.is_exact is None:
        return with_kernel()
    return lax.cond(found.is_exact, with_kernel, lambda: plain(attention, *rest))
