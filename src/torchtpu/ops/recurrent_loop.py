"""One layer of an LSTM, a GRU or a plain RNN, as a loop over time.

Its tensors are the input [time, batch, features], the states [direction, batch, width], and each
direction's weights in PyTorch's order. It gives the output and the last states. A derivative takes
the tensors of the order below, then the gradients of its results, and gives those of its tensors.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.native.own_ops import recurrence
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import DType, cast, widen
from torchtpu.ops.kit.padding import Form, Labels, padding_rule
from torchtpu.ops.kit.table import lowering
from torchtpu.ops.matmul import contract

Arrays = Sequence[Array]


class _Layer(NamedTuple):
    cell: str
    directions: int
    has_biases: bool
    projects: bool

    @property
    def state_count(self) -> int:
        return 2 if self.cell == "lstm" else 1


def _linear(dtype: DType, x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = contract(cast(x, dtype), cast(weight, dtype), (([x.ndim - 1], [1]), ([], [])))
    return y if bias is None else y + bias


def _next_states(cell: str, given: Array, recalled: Array, states: Arrays) -> list[Array]:
    if cell == "lstm":
        admit, keep, candidate, emit = jnp.split(given + recalled, 4, 1)
        memory = lax.logistic(keep) * states[1] + lax.logistic(admit) * lax.tanh(candidate)
        return [lax.logistic(emit) * lax.tanh(memory), memory]
    if cell == "gru":
        new, old = jnp.split(given, 3, 1), jnp.split(recalled, 3, 1)
        reset, keep = lax.logistic(new[0] + old[0]), lax.logistic(new[1] + old[1])
        candidate = lax.tanh(new[2] + reset * old[2])
        return [candidate + keep * (states[0] - candidate)]
    total = given + recalled
    return [lax.tanh(total) if cell == "rnn_tanh" else jnp.where(total <= 0, 0, total)]


def _one_way(
    layer: _Layer, x: Array, is_active: Array, first: Arrays, weights: Arrays, reverse: bool
) -> list[Array]:
    # States, and the sums of the weights' gradients over time, are kept in float32.
    linear, weights = functools.partial(_linear, x.dtype), [*map(widen, weights)]
    biases = weights[2:4] if layer.has_biases else [None, None]

    def advance(states: Arrays, step: Arrays) -> tuple[list[Array], Array]:
        given, is_on = step
        # A step that does not count has a gradient of 0, which an Inf would turn into NaN.
        seen = [jnp.where(is_on, state, 0) for state in states]
        new = _next_states(layer.cell, given, linear(seen[0], weights[1], biases[1]), seen)
        new[0] = linear(new[0], weights[-1]) if layer.projects else new[0]
        return [jnp.where(is_on, *pair) for pair in zip(new, states, strict=True)], new[0]

    steps = linear(jnp.where(is_active, x, 0), weights[0], biases[0]), is_active
    last, outputs = lax.scan(advance, [*map(widen, first)], steps, reverse=reverse)
    return [cast(y, x.dtype) for y in (jnp.where(is_active, outputs, 0), *last)]


def _run(layer: _Layer, is_active: Array, x: Array, *rest: Array) -> list[Array]:
    states, weights = rest[: layer.state_count], rest[layer.state_count :]
    count = len(weights) // layer.directions
    ways = [
        _one_way(layer, x, is_active, [s[d] for s in states], weights[d * count :][:count], d > 0)
        for d in range(layer.directions)
    ]
    outputs, *last = zip(*ways, strict=True)
    return [jnp.concatenate(outputs, 2), *map(jnp.stack, last)]


def _labels(layer: _Layer, order: int) -> tuple[list[Labels], list[Labels]]:
    """Of the tensors, and of the results."""
    results: list[Labels] = [("time", "batch", None), *[("batch", None)] * layer.state_count]
    tensors = results + [()] * layer.directions * (2 + 2 * layer.has_biases + layer.projects)
    for _ in range(order):
        tensors, results = tensors + results, tensors
    return tensors, results


def _derivative(layer: _Layer, is_active: Array, order: int, *arrays: Array) -> list[Array]:
    if order == 0:
        return _run(layer, is_active, *arrays)
    count = len(_labels(layer, order - 1)[0])
    below = functools.partial(_derivative, layer, is_active, order - 1)
    return list(jax.vjp(below, *arrays[:count])[1](list(arrays[count:])))


@lowering(recurrence(), use_meta=False)
def _lower(arrays: Arrays, is_active: Array | None, *settings: Any) -> list[Array]:
    """Where `is_active` [time, batch] is false, a sequence keeps its state and gives zeros."""
    is_real = extents.is_real(context.dims_of(context.argument(0)[0])[:2])
    is_active = is_real & (np.ones((), bool) if is_active is None else is_active)
    is_active = jnp.broadcast_to(is_active, arrays[0].shape[:2])[..., None]
    return _derivative(_Layer(*settings[:-1]), is_active, settings[-1], *arrays)


@padding_rule(recurrence())
def _pad(form: Form, tensors: Sequence[torch.Tensor], is_active: Any, *settings: Any) -> None:
    labels, form.results = _labels(_Layer(*settings[:-1]), settings[-1])
    for tensor, own in zip(tensors, labels, strict=True):
        form.label(tensor, own, 0)
    form.label(is_active, ("time", "batch"))
