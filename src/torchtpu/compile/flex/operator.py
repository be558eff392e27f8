"""The ops through which FlexAttention reaches the recorder, autograd and `torch.compile`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import fx

from torchtpu import device
from torchtpu.compile import strides
from torchtpu.compile.flex import describing, mods
from torchtpu.native.own_ops import define_op
from torchtpu.ops.attention import blocks, passes
from torchtpu.ops.attention.call import Results
from torchtpu.ops.kit.numerics import Scalar, cast
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import lowering, precondition, require

# `lists` are a BlockMask's four tensors. `tensors` and `numbers` are what the functions captured.
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor?[] lists, int[] block_size, int functions, "
    "Tensor[] tensors, Scalar[] numbers, float scale"
)
FORWARD = define_op(f"flex_attention({_CALL}, bool needs_peak) -> (Tensor, Tensor, Tensor)")
# `wanted` are the positions of the captured tensors whose gradients follow the other three.
BACKWARD = define_op(
    f"flex_attention_backward({_CALL}, Tensor output, Tensor log_total, Tensor grad_output, "
    "Tensor? grad_log_total, int[] wanted) -> Tensor[]"
)

_QUERIES, _KEYS = ("b", None, "q", None), ("b", None, "k", None)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """Takes the arguments of PyTorch's higher-order op, and gives its results."""
    device.init()
    captured = [*for_scores, *for_mask]
    are_tensors = (*map(torch.is_tensor, captured),)
    functions = mods.identify(score_mod, block_mask[-1], len(for_scores), are_tensors)
    numbers = [item for item in captured if not torch.is_tensor(item)]
    fixed = [*block_mask[2:6]], [*map(int, block_mask[-3:-1])], functions
    settings = numbers, float(scale), options.get("OUTPUT_MAX", False)
    tensors = filter(torch.is_tensor, captured)
    output, *logarithms = _Differentiable.apply(fixed, settings, query, key, value, *tensors)
    if options.get("BACKEND") != "FLASH":  # The caller takes them to be in base 2.
        logarithms = [x / math.log(2) for x in logarithms]
    return output, *logarithms


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: Any, settings: Any, *tensors: torch.Tensor) -> Any:
        output, log_total, peak = FORWARD(*tensors[:3], *fixed, tensors[3:], *settings)
        ctx.save_for_backward(output, log_total, *fixed[0], *tensors)
        ctx.fixed, ctx.settings = fixed[1:], settings[:-1]
        ctx.mark_non_differentiable(peak)
        ctx.set_materialize_grads(False)
        return output, log_total, peak

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any, grad_log_total: Any, _: Any) -> Any:
        output, log_total, *saved = ctx.saved_tensors
        call = *saved[4:7], saved[:4], *ctx.fixed, saved[7:], *ctx.settings
        grad = torch.zeros_like(output) if grad is None else grad
        needed = ctx.needs_input_grad[5:]
        wanted = [position for position, is_needed in enumerate(needed) if is_needed]
        grads = BACKWARD(*call, output, log_total, grad, grad_log_total, wanted)
        by_position = dict(zip(wanted, grads[3:], strict=True))
        return None, None, *grads[:3], *map(by_position.get, range(len(needed)))


@torch.library.register_fake(FORWARD)
def _result_shapes(query: Any, key: Any, value: Any, *_: Any) -> Any:
    order = [*(dim for dim in strides.order_of(query) if dim != 3), 3]
    shape, options = query.shape[:3], {"dtype": query.dtype, "device": query.device}
    output = torch.empty_permuted((*shape, value.size(3)), order, **options)
    dtype = torch.promote_types(query.dtype, torch.float32)
    return output, *(query.new_empty(shape, dtype=dtype) for _ in range(2))


@torch.library.register_fake(BACKWARD)
def _gradient_shapes(*arguments: Any) -> Any:
    tensors, wanted = arguments[6], arguments[-1]
    return [torch.empty_like(x) for x in (*arguments[:3], *(tensors[i] for i in wanted))]


@precondition(FORWARD)
def _check(query: Any, key: Any, value: Any, lists: Any, *_: Any) -> None:
    require(
        key.shape[:3] == value.shape[:3] and len(key) in (1, len(query)),
        "flex_attention: keys and values must agree in all but their width, and have the queries' "
        f"batch or one of 1, but got {[*query.shape]}, {[*key.shape]} and {[*value.shape]}.",
    )
    given = [*lists[0].shape[:-1]]
    require(
        all(size in (1, own) for size, own in zip(given[::-1], query.shape[1::-1], strict=True))
        if len(given) == 2
        else math.prod(given) == 1,
        f"flex_attention: the BlockMask was made for a batch and heads of {given}, but the queries "
        f"have {[*query.shape[:2]]}. Make it with those, or with None for either.",
    )


@lowering(FORWARD, operands=["scale"])
def _lower(*arguments: Any) -> tuple[Array, ...]:
    *call, needs_peak = arguments
    attention = describing.attention(*call)
    describing.check_indices(attention)
    output, log_total, peak = blocks.forward(attention) if needs_peak else passes.forward(attention)
    return output, log_total, jnp.zeros_like(log_total) if peak is None else peak


@lowering(BACKWARD, operands=["scale"])
def _lower_backward(*arguments: Any) -> list[Array]:
    output, log_total, grad, grad_log_total = arguments[-5:-1]
    given: Scalar = jnp.zeros_like(log_total) if grad_log_total is None else grad_log_total
    attention = describing.attention(*arguments[:-5], *arguments[-1:])
    grads = Results(grad, cast(given, log_total.dtype))
    return passes.backward(attention, Results(output, log_total), grads)


@padding_rule(FORWARD)
def _pad(form: Form, query: Any, key: Any, value: Any, lists: Any, *rest: Any) -> None:
    for tensor, labels in ((query, _QUERIES), (key, _KEYS), (value, _KEYS)):
        form.label(tensor, labels, 0)
    for counts, indices in (lists[:2], lists[2:]):
        form.label(counts, ["b", None, "rows"], 0)
        form.label(indices, ["b", None, "rows", ("listed", id(indices))])
        form.compact.add(("listed", id(indices)))
    for tensor in rest[2]:
        form.label(tensor, own := [(id(tensor), dim) for dim in range(tensor.dim())])
        form.compact.update(own)
    form.compact.update(["b", "q", "k", "rows"])
    form.work_dims, form.results = ("b", None, "q", "k"), [_QUERIES, _QUERIES[:3]]


@padding_rule(BACKWARD)
def _pad_backward(form: Form, *arguments: Any) -> None:
    *call, output, log_total, grad, grad_log_total, wanted = arguments
    _pad(form, *call)
    for tensor in (output, grad):
        form.label(tensor, _QUERIES, 0)
    for tensor in (log_total, grad_log_total):
        form.label(tensor, _QUERIES[:3], 0)
    form.results = [_QUERIES, _KEYS, _KEYS, *(form.labels[id(call[6][i])] for i in wanted)]
