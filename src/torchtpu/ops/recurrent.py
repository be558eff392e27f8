"""The gates of one step of an LSTM or a GRU cell. PyTorch does the matrix products."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import aten, lowering, require
from torchtpu.ops.kit.trees import tensors_in

Maybe = Array | None


def _biased(gates: Array, bias: Maybe) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _check_gates(count: int, input_gates: Array, hidden_gates: Array, state: Array) -> None:
    require(
        state.ndim == 2
        and input_gates.shape == hidden_gates.shape == (len(state), count * state.shape[1]),
        f"Gates of sizes {list(input_gates.shape)} and {list(hidden_gates.shape)} do not fit a "
        f"recurrent state of size {list(state.shape)}",
    )


@lowering(aten._thnn_fused_lstm_cell, use_meta=False)  # The meta kernel fails without biases.
def lstm_cell(
    input_gates: Array, hidden_gates: Array, cell: Array, input_bias: Maybe, hidden_bias: Maybe
) -> tuple[Array, ...]:
    _check_gates(4, input_gates, hidden_gates, cell)
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = jnp.split(gates, 4, 1)
    admit, keep, emit = map(lax.logistic, (admit, keep, emit))
    candidate = lax.tanh(candidate)
    new = keep * widen(cell) + admit * candidate
    saved = cast(jnp.concatenate([admit, keep, candidate, emit], 1), input_gates.dtype)
    return cast(emit * lax.tanh(new), cell.dtype), cast(new, cell.dtype), saved


@lowering(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    grad_hidden: Maybe, grad_cell: Maybe, old_cell: Array, cell: Array, saved: Array, has_bias: bool
) -> tuple[Maybe, ...]:
    if grad_hidden is None and grad_cell is None:
        return None, None, None
    admit, keep, candidate, emit = jnp.split(widen(saved), 4, 1)
    squashed = lax.tanh(widen(cell))
    from_hidden, from_cell = (0 if g is None else widen(g) for g in (grad_hidden, grad_cell))
    total = from_cell + from_hidden * emit * (1 - squashed * squashed)
    parts = [
        total * candidate * admit * (1 - admit),
        total * widen(old_cell) * keep * (1 - keep),
        total * admit * (1 - candidate * candidate),
        from_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = jnp.concatenate(parts, 1)
    return grad_gates, total * keep, grad_gates.sum(0) if has_bias else None


@lowering(aten._thnn_fused_gru_cell, use_meta=False)
def gru_cell(
    input_gates: Array, hidden_gates: Array, hidden: Array, input_bias: Maybe, hidden_bias: Maybe
) -> tuple[Array, Array]:
    _check_gates(3, input_gates, hidden_gates, hidden)
    given = jnp.split(_biased(input_gates, input_bias), 3, 1)
    recalled = jnp.split(_biased(hidden_gates, hidden_bias), 3, 1)
    reset, keep = lax.logistic(given[0] + recalled[0]), lax.logistic(given[1] + recalled[1])
    candidate = lax.tanh(given[2] + reset * recalled[2])
    gap = widen(hidden) - candidate
    saved = jnp.concatenate([reset, keep, candidate, gap, recalled[2]], 1)
    return cast(candidate + keep * gap, hidden.dtype), cast(saved, input_gates.dtype)


@lowering(aten._thnn_fused_gru_cell_backward, use_meta=False)
def gru_cell_backward(grad: Array, saved: Array, has_bias: bool) -> list[Maybe]:
    reset, keep, candidate, gap, recalled = jnp.split(widen(saved), 5, 1)
    grad = widen(grad)
    grad_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    shared = [grad_candidate * recalled * reset * (1 - reset), grad * gap * keep * (1 - keep)]
    gates = [jnp.concatenate([*shared, g], 1) for g in (grad_candidate, grad_candidate * reset)]
    biases = [cast(g.sum(0), saved.dtype) if has_bias else None for g in gates]
    return [*(cast(g, saved.dtype) for g in (*gates, grad * keep)), *biases]


@padding_rule(aten._thnn_fused_lstm_cell, aten._thnn_fused_lstm_cell_backward_impl)
@padding_rule(aten._thnn_fused_gru_cell, aten._thnn_fused_gru_cell_backward)
def _pad_cell(form: Form, *arguments: Any) -> None:
    """Matrices have a row for each item of the batch. Vectors, which are biases, have no label."""
    form.results = [("batch", None)]
    for tensor in tensors_in(arguments):
        form.label(tensor, ("batch", None), 0)
