"""Each row's log-sum-exp and its target's logit, from a few classes' logits at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.own_ops import scores_of_rows
from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import cast, math_dtype
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import lowering

_FORWARD, _BACKWARD = scores_of_rows()
# 64 MiB in float32, in whole multiples of the matrix unit's width.
_MOST_LOGITS, _WIDTH = 2**24, 256


def _product(x: Array, y: Array, axes: tuple[int, int]) -> Array:
    summed = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(x, y, summed, context.precision(x.dtype), math_dtype(x.dtype))


def _over_classes(
    x: Array, weight: Array, bias: Array, target: Array, visit: Callable[..., Any], state: Any
) -> Any:
    """The last run overlaps the one before it, and has no logits there."""
    count = min(len(weight), max(_MOST_LOGITS // len(x) // _WIDTH, 1) * _WIDTH)

    def step(number: Array, state: Any) -> Any:
        first = jnp.minimum(number * count, len(weight) - count)
        rows, offsets = (lax.dynamic_slice_in_dim(z, first, count) for z in (weight, bias))
        classes = first + lax.iota(np.int32, count)
        is_new = classes >= number * count
        logits = jnp.where(is_new, _product(x, rows, (1, 1)) + offsets, -np.inf)
        is_target = is_new & (classes == cast(target, np.int32)[:, None])
        return visit(state, logits, is_target, first, rows)

    return lax.fori_loop(np.int32(0), np.int32(-(-len(weight) // count)), step, state)


@lowering(_FORWARD)
def _scores(x: Array, weight: Array, bias: Array, target: Array) -> Any:
    context.check((target >= 0) & (target < len(weight)), "Target is out of bounds", IndexError)

    def visit(state: Any, logits: Array, is_target: Array, *_: Array) -> Any:
        log_total = jnp.logaddexp(state[0], jax.nn.logsumexp(logits, 1))
        return log_total, state[1] + jnp.where(is_target, logits, 0).sum(1)

    zeros = jnp.zeros(len(x), math_dtype(x.dtype))
    return _over_classes(x, weight, bias, target, visit, (zeros - np.inf, zeros))


@lowering(_BACKWARD)
def _gradients(x: Array, weight: Array, bias: Array, target: Array, *rest: Any) -> Any:
    log_total, (of_total, of_target), trains_weight = rest

    def add(whole: Array, part: Array, first: Array) -> Array:
        part += lax.dynamic_slice_in_dim(whole, first, len(part))
        return lax.dynamic_update_slice_in_dim(whole, cast(part, whole.dtype), first, 0)

    def visit(state: Any, logits: Array, is_target: Array, first: Array, rows: Array) -> Any:
        grad = jnp.exp(logits - log_total[:, None]) * of_total[:, None]
        grad += jnp.where(is_target, of_target[:, None], 0)
        narrow = cast(grad, x.dtype)
        of_weight = add(state[1], _product(narrow, x, (0, 0)), first) if trains_weight else state[1]
        return (
            state[0] + _product(narrow, rows, (1, 0)),
            of_weight,
            add(state[2], grad.sum(0), first),
        )

    of_weight = jnp.zeros(context.result_shape(1), x.dtype)
    zeros = jnp.zeros(x.shape, log_total.dtype), of_weight, jnp.zeros_like(bias)
    return _over_classes(x, weight, bias, target, visit, zeros)


@padding_rule(_FORWARD)
def _pad(form: Form, x: torch.Tensor, weight: Any, bias: Any, target: torch.Tensor) -> None:
    form.label(x, ["rows", None], 0)
    form.label(target, ["rows"], 0)
    form.results = [["rows"]]


@padding_rule(_BACKWARD)
def _pad_backward(form: Form, *given: Any) -> None:
    _pad(form, *given[:4])
    form.label(given[4], ["rows"], math.inf)
    for grad in given[5]:
        form.label(grad, ["rows"], 0)
    form.results = [["rows", None], ()]
