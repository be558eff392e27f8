"""Ring attention over our attention ops. PyTorch's `context_parallel` knows only CUDA's."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

_FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default
_TOKENS = 2


def _handle(op_call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    names = (argument.name for argument in op_call._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("attn_bias") is not None or given.get("dropout_p"):
        raise NotImplementedError(
            "Under context_parallel, attention on tpu takes no attn_mask and no dropout. Use "
            "is_causal, or flex_attention with a BlockMask."
        )
    mesh, placements = given["query"].device_mesh, given["query"].placements
    local: Any = {
        name: x._local_tensor if isinstance(x, DTensor) else x for name, x in given.items()
    }
    results: Any
    if op_call is _FORWARD:
        results, count = (
            ring._templated_ring_attention(mesh.get_group(), _TOKENS, _FORWARD, **local),
            2,
        )
    else:
        partial = torch.ops.torchtpu.partial_attention_backward.default
        local = {argument.name: local.get(argument.name) for argument in partial._schema.arguments}
        start = mesh.get_group(), _TOKENS, partial
        results = ring._templated_ring_attention_backward(*start, grad_out_name="grad_out", **local)
        results, count = (*results, None), 3
    sharded = (DTensor.from_local(x, mesh, placements, run_check=False) for x in results[:count])
    return *sharded, *results[count:]


ring.custom_ops.update(dict.fromkeys((_FORWARD, _BACKWARD), _handle))
