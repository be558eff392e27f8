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


class _Loop(NamedTuple):
    cell: str
    # Of the products' operands. States are at least float32.
    dtype: DType
    reverse: bool


def _product(dtype: DType, x: Array, y: Array, x_axes: list[int], y_axes: list[int]) -> Array:
    return contract(cast(x, dtype), cast(y, dtype), ((x_axes, y_axes), ([], [])))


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


def _scan(settings: _Loop, matrices: Arrays, is_active: Array, *rest: Any) -> tuple[Any, Arrays]:
    """The outputs and last states, and what each matrix was multiplied by at each step."""
    (cell, dtype, reverse), (biases, given, first) = settings, rest

    # A derivative keeps only each step's states and products, and works its gates out again.
    @functools.partial(
        jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
    )
    def advance(states: Arrays, step: Any) -> tuple[list[Array], Any]:
        is_on, biases, given = step
        # A step that does not count has a gradient of 0, which an Inf would turn into NaN.
        seen = [jnp.where(is_on, state, 0) for state in states]
        recalled = _product(dtype, seen[0], matrices[0], [1], [1]) + biases[0]
        new = _next_states(cell, given, recalled, seen)
        factors = [seen[0], new[0]][: len(matrices)]
        if len(matrices) > 1:
            new[0] = _product(dtype, new[0], matrices[1], [1], [1]) + biases[1]
        states = [jnp.where(is_on, *pair) for pair in zip(new, states, strict=True)]
        return states, (new[0], factors)

    last, (outputs, factors) = lax.scan(advance, first, (is_active, biases, given), reverse=reverse)
    return [outputs, *last], factors


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(settings: _Loop, *arguments: Any) -> Any:
    return _scan(settings, *arguments)[0]


def _loop_backward(settings: _Loop, arguments: Any, grads: Any) -> Any:
    """A matrix's gradient is one large product after the loop, from that of its bias at each step.

    JAX would add up a thin product in each step, which takes several times as long.
    """
    scan = functools.partial(_scan, settings, *arguments[:2])
    _, pull_back, factors = jax.vjp(scan, *arguments[2:], has_aux=True)
    found = pull_back(grads)
    pairs = zip(found[0], factors, strict=True)
    return [_product(settings.dtype, *pair, [0, 1], [0, 1]) for pair in pairs], None, *found


_loop.defvjp(lambda settings, *rest: (_loop(settings, *rest), rest), _loop_backward)


def _one_way(
    layer: _Layer, x: Array, is_active: Array, first: Arrays, weights: Arrays, reverse: bool
) -> list[Array]:
    weights = [*map(widen, weights)]
    given = _product(x.dtype, jnp.where(is_active, x, 0), weights[0], [2], [1])
    matrices = [weights[1], weights[-1]][: 1 + layer.projects]
    biases = [jnp.zeros((*x.shape[:2], len(matrix)), given.dtype) for matrix in matrices]
    if layer.has_biases:
        given, biases[0] = given + weights[2], biases[0] + weights[3]
    settings = _Loop(layer.cell, x.dtype, reverse)
    outputs, *last = _loop(settings, matrices, is_active, biases, given, [*map(widen, first)])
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
