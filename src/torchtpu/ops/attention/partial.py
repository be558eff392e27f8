"""The gradients from some of the keys, given the output and the totals over all of them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from torchtpu.native.own_ops import define_op
from torchtpu.ops.attention import dense, passes
from torchtpu.ops.attention.call import Results
from torchtpu.ops.kit.table import lowering

_OP = define_op(
    "partial_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, "
    "Tensor out, Tensor logsumexp, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor)"
)


@lowering(_OP, operands=["scale"], use_meta=False)
def _backward(grad: Array, *rest: Any) -> list[Array]:
    *arrays, output, log_total, is_causal, scale = rest
    call = dense.described(arrays, None, is_causal, scale, 0, None, None)
    saved, given = Results(output, log_total), Results(grad, jnp.zeros_like(log_total))
    call = dataclasses.replace(call, has_all_keys=False)
    return passes.backward(call, saved, given, dense.SHORTEST_FOR_KERNEL)
