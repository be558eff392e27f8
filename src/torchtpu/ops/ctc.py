"""The connectionist temporal classification loss.

The states of a target are its labels with a blank before, between and after them. Lengths are
arrays, so that a new batch does not compile anew.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.indices import checked
from torchtpu.ops.kit.numerics import cast, widen
from torchtpu.ops.kit.padding import Form, Layouts, padding_rule
from torchtpu.ops.kit.table import Unsupported, aten, lowering, precondition, require, stepwise


def _states(log_probs: Array, targets: Array, lengths: Array, blank: int) -> Array:
    """The class of each state, for each item of the batch."""
    is_joined = targets.ndim == 1
    room = context.true_size(targets, -1)
    context.check(
        (lengths >= 0) & ((lengths.sum() == room) if is_joined else (lengths <= room)),
        "target_lengths do not fit the size of targets",
        RuntimeError,
    )
    # No more labels than time steps can be emitted.
    positions = jnp.arange(min(targets.shape[-1], len(log_probs)), dtype=np.int32)
    if is_joined:
        starts = lengths.cumsum(dtype=np.int32) - lengths
        targets = targets.at[starts[:, None] + positions].get(mode="clip")
    labels = jnp.where(positions < lengths[:, None], targets[:, : len(positions)], blank)
    labels = checked(labels, log_probs.shape[2], what="target class")
    return lax.pad(labels, np.int32(blank), [(0, 0, 0), (1, 1, 1) if labels.size else (1, 0, 0)])


def _forward_sums(emitted: Array, states: Array, steps: Array) -> tuple[Array, Array]:
    """For one item, the log probability of being in each state: at the end, and at each time."""

    def shifted(values: Array, by: int, fill: Any) -> Array:
        return jnp.pad(values, (by, 0), constant_values=fill)[: len(values)]

    may_skip = states != shifted(states, 2, -1)

    def advance(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        time, emission = step
        skipping = jnp.where(may_skip, shifted(sums, 2, -np.inf), -np.inf)
        arrived = jnp.logaddexp(jnp.logaddexp(sums, shifted(sums, 1, -np.inf)), skipping)
        sums = jnp.where(time < steps, arrived + emission, sums)
        return sums, sums

    start = jnp.full(len(states), -np.inf, emitted.dtype).at[0].set(0)
    return lax.scan(advance, start, (jnp.arange(len(emitted), dtype=np.int32), emitted))


@lowering(aten._ctc_loss.Tensor, use_meta=False)
def ctc_loss(
    log_probs: Array, targets: Array, steps: Array, lengths: Array, blank: int, zero_infinity: bool
) -> tuple[Array, Array]:
    def one(log_probs: Array, states: Array, steps: Array, length: Array) -> tuple[Array, Array]:
        final, sums = _forward_sums(widen(log_probs)[:, states], states, steps)
        from_end = 2 * length - jnp.arange(len(states), dtype=np.int32)
        return -jax.nn.logsumexp(final, where=(from_end == 0) | (from_end == 1)), sums

    steps, lengths = cast(steps.ravel(), np.int32), cast(lengths.ravel(), np.int32)
    context.check(
        (steps >= 0) & (steps <= context.true_size(log_probs, 0)),
        "Expected input_lengths to be between 0 and the length of log_probs",
        RuntimeError,
    )
    states = _states(log_probs, targets, lengths, blank)
    losses, sums = jax.vmap(one, (1, 0, 0, 0))(log_probs, states, steps, lengths)
    return cast(losses, log_probs.dtype), sums


def _gradient(
    log_probs: Array, states: Array, steps: Array, length: Array, loss: Array, forward: Array
) -> Array:
    """For one item. As in PyTorch, it is the gradient by the logits of `log_probs`."""
    times, places = (jnp.arange(size, dtype=np.int32) for size in forward.shape)
    back_in_time, back_in_target = steps - 1 - times, 2 * length - places

    def mirrored(values: Array) -> Array:
        return values.at[back_in_time].get(mode="clip").at[:, back_in_target].get(mode="clip")

    emitted = log_probs[:, states]
    reversed_states = states.at[back_in_target].get(mode="clip")
    backward = mirrored(_forward_sums(mirrored(emitted), reversed_states, steps)[1])
    visits = jnp.where(back_in_target >= 0, lax.exp(forward + backward - emitted + loss), 0)
    slopes = lax.exp(log_probs).at[:, states].add(-visits)
    return jnp.where((times < steps)[:, None], jnp.where(jnp.isinf(loss), np.nan, slopes), 0)


@lowering(aten._ctc_loss_backward.Tensor, use_meta=False)
def ctc_loss_backward(
    grad: Array, log_probs: Array, targets: Array, steps: Array, lengths: Array, *saved: Any
) -> Array:
    losses, sums, blank, zero_infinity = saved
    steps, lengths = cast(steps.ravel(), np.int32), cast(lengths.ravel(), np.int32)
    states = _states(log_probs, targets, lengths, blank)
    each = jax.vmap(_gradient, (1, 0, 0, 0, 0, 0), 1)
    slopes = each(widen(log_probs), states, steps, lengths, widen(losses), sums)
    is_dropped = zero_infinity & jnp.isposinf(losses)
    return cast(jnp.where(is_dropped[:, None], 0, slopes * grad[:, None]), log_probs.dtype)


@padding_rule(aten._ctc_loss.Tensor)
def _pad_loss(form: Form, log_probs: torch.Tensor, targets: torch.Tensor, *rest: Any) -> None:
    def states(layouts: Layouts) -> extents.Dim:
        dims = layouts["time"], layouts["labels"]
        size, bound = min(log_probs.size(0), targets.size(-1)), min(map(extents.length_of, dims))
        return extents.padded(2 * size + 1, (2 * bound + 1) * any(map(extents.is_padded, dims)))

    form.label(log_probs, ("time", "batch", None))
    form.label(targets, ("batch", "labels"))
    for lengths in rest[:2]:
        if lengths.dim() > 1:
            raise Unsupported("its lengths are not vectors")
        form.label(lengths, ["batch"], 0)
    form.compact.update(("time", "labels"))
    form.derived["states"] = states
    form.results = [["batch"], ("batch", "time", "states")]


@padding_rule(aten._ctc_loss_backward.Tensor)
def _pad_gradient(form: Form, grad: torch.Tensor, log_probs: torch.Tensor, *rest: Any) -> None:
    _pad_loss(form, log_probs, *rest)
    form.label(grad, ["batch"])
    for saved, labels in zip(rest[3:5], form.results, strict=True):
        form.label(saved, labels)
    form.results = [form.labels[id(log_probs)]]


def _on_device(*lengths: Sequence[int] | torch.Tensor) -> list[torch.Tensor]:
    return [torch.as_tensor(values, dtype=torch.int64).to("tpu") for values in lengths]


def _has_host_tensors(*arguments: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_cpu for x in arguments[1:5])


@stepwise(aten._ctc_loss.default)
@stepwise(aten._ctc_loss.Tensor, when=_has_host_tensors)
def _loss_by_arrays(log_probs: torch.Tensor, *rest: Any) -> Any:
    return aten._ctc_loss.Tensor(log_probs, *_on_device(*rest[:3]), *rest[3:])


@stepwise(aten._ctc_loss_backward.default)
@stepwise(aten._ctc_loss_backward.Tensor, when=_has_host_tensors)
def _gradient_by_arrays(grad: torch.Tensor, log_probs: torch.Tensor, *rest: Any) -> Any:
    return aten._ctc_loss_backward.Tensor(
        grad, log_probs.to("tpu"), *_on_device(*rest[:3]), *rest[3:]
    )


@precondition(aten._ctc_loss.Tensor)
def _check_sizes(log_probs: torch.Tensor, targets: torch.Tensor, *rest: Any) -> None:
    steps, lengths, blank, _ = rest
    require(
        log_probs.dim() == 3 and log_probs.numel() and log_probs.is_floating_point(),
        "ctc_loss: log_probs must be a 3-D floating-point tensor that is not empty",
    )
    batch, classes = log_probs.shape[1:]
    require(0 <= blank < classes, "blank must be in label range")
    require(steps.numel() == batch, "input_lengths must be of size batch_size")
    require(lengths.numel() == batch, "target_lengths must be of size batch_size")
    require(
        targets.dim() == 1 or targets.shape[:-1] == (batch,),
        f"ctc_loss: targets must be 1-D or have {batch} rows, but have size {list(targets.shape)}",
    )
