"""The results of grouped products, for tracing. PyTorch's fake kernels ask for CUDA's operands."""

from typing import Any

import torch
from torch._subclasses.fake_impls import register_op_impl

aten = torch.ops.aten


def install() -> None:
    for packet in (aten._grouped_mm, aten._scaled_grouped_mm, aten._scaled_grouped_mm_v2):
        register_op_impl(packet.default)(_result)


def _result(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].device.type != "tpu":
        return NotImplemented
    # These import JAX.
    from torchtpu.graph.rules import join_arguments
    from torchtpu.ops import grouped_matmul, scaled_matmul

    x, y, *rest = join_arguments(op, args, kwargs)
    if op is aten._grouped_mm.default:
        shape, dtype = grouped_matmul.result_shape(x, y, *rest), x.dtype
    else:
        if op is aten._scaled_grouped_mm_v2.default:
            rest = [*scaled_matmul.without_recipes(*rest)]
        shape, dtype = scaled_matmul.grouped_shape(x, y, *rest), rest[5] or torch.bfloat16
    with mode:
        return x.new_empty(shape, dtype=dtype)
