"""Ops in our own namespace, which reach the recorder as ATen's do."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.native.loader import core

_library = torch.library.Library("torchtpu", "FRAGMENT")


def define_op(schema: str) -> OpOverload:
    """Autograd does not see it."""
    name = _library.define(schema)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    core().claim("torchtpu", [name])
    op: OpOverload = getattr(torch.ops.torchtpu, name).default
    return op


@functools.cache
def barrier() -> OpOverload:
    """Its lowering imports JAX, but Dynamo may meet it before that."""
    name = _library.define("optimization_barrier(Tensor[] inputs) -> Tensor[]")
    core().claim("torchtpu", [name])
    op: OpOverload = torch.ops.torchtpu.optimization_barrier.default
    _library.impl(op, lambda inputs: [*map(torch.empty_like, inputs)], "Meta")
    torch.library.register_autograd(op, lambda _, grads: grads, lib=_library)
    return op


@functools.cache
def recurrence() -> OpOverload:
    """One recurrent layer, or its derivative of some order: see `ops/recurrent_loop.py`."""
    return define_op(
        "recurrence(Tensor[] tensors, Tensor? is_active, str cell, int directions, "
        "bool has_biases, bool projects, int order) -> Tensor[]"
    )


@functools.cache
def paged_attention() -> OpOverload:
    """Attention over a pool in which keys and values alternate: see `ops/attention/paged.py`."""
    return define_op(
        "paged_attention(Tensor query, Tensor pages, Tensor table, Tensor boundaries, "
        "Tensor lengths, float? scale, int? left, int? right, float? cap, Tensor? sinks) "
        "-> (Tensor, Tensor)"
    )


@functools.cache
def packed_matmul() -> OpOverload:
    """A product with a quantized matrix, or with one for each group: see `ops/packed_matmul.py`."""
    op = define_op(
        "packed_matmul(Tensor x, Tensor? ends, Tensor codes, Tensor scales, Tensor? zeros, "
        "str encoding, int[] block, int[] shape, bool is_gradient) -> Tensor"
    )
    _library.impl(op, lambda x, *rest: x.new_empty(x.size(0), rest[-2][rest[-1]]), "Meta")
    return op


@functools.cache
def scores_of_rows() -> tuple[OpOverload, OpOverload]:
    """What a cross entropy needs of its logits, and the gradient: see `ops/linear_loss.py`."""
    given = "Tensor x, Tensor weight, Tensor bias, Tensor target"
    forward = define_op(f"scores_of_rows({given}) -> (Tensor, Tensor)")
    backward = define_op(
        f"scores_of_rows_backward({given}, Tensor log_total, Tensor[] grads, bool trains_weight) "
        "-> (Tensor, Tensor, Tensor)"
    )

    def scores(x: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return tuple(x.new_empty(x.size(0), dtype=dtype) for _ in range(2))

    def gradients(x: Any, weight: Any, bias: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
        shapes = x.shape, weight.shape if rest[-1] else (0,), bias.shape
        return tuple(map(x.new_empty, shapes))

    _library.impl(forward, scores, "Meta")
    _library.impl(backward, gradients, "Meta")
    return forward, backward
