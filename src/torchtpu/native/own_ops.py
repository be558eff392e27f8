"""Ops in our own namespace, which reach the recorder as ATen's do."""

import functools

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
