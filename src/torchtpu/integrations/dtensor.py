"""How DTensor may shard our attention ops. PyTorch has rules only for its own devices' ops."""

import math
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import (
    expand_to_full_mesh_op_strategy,
    register_op_strategy,
)

_FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default
_BY_BATCH, _BY_HEADS = Shard(0), Shard(1)
_PLACEMENTS = Replicate(), _BY_BATCH, _BY_HEADS


def _for_bias(bias: Any, placement: Any) -> list[Any]:
    if bias is None:
        return []
    dim = placement.dim - 4 + bias.ndim if placement.is_shard() else -1
    return [Shard(dim) if dim >= 0 and bias.shape[dim] > 1 else Replicate()]


def _on_the_whole_mesh(call: Any, choices: list[list[Any]], first: int) -> Any:
    """Each choice places the results and then the tensor arguments. The queries are at `first`."""

    def keeps_groups_whole(choice: Any) -> bool:
        query, key = choice.input_specs[first : first + 2]
        dims = (dim for dim, placement in enumerate(key.placements) if placement == _BY_HEADS)
        heads = [given.shape[1] for given in call.args_schema[first : first + 2]]
        return bool(heads[0] == heads[1] or heads[1] % math.prod(map(query.mesh.size, dims)) == 0)

    mesh, results = call.get_mesh_from_args(validate=False), len(call.op._schema.returns)
    expanded = expand_to_full_mesh_op_strategy(mesh, call, choices, input_index=results)
    return OpStrategy([*filter(keeps_groups_whole, expanded.strategies)])


@register_op_strategy(_FORWARD, RuntimeSchemaInfo(4))
def _forward(call: Any) -> Any:
    bias = call.args_schema[3] if len(call.args_schema) > 3 else None
    rest = *[None] * 4, Replicate(), Replicate(), None
    choices = [[p, p, *rest, p, p, p, *_for_bias(bias, p)] for p in _PLACEMENTS]
    return _on_the_whole_mesh(call, choices, first=0)


@register_op_strategy(_BACKWARD, RuntimeSchemaInfo(5))
def _backward(call: Any) -> Any:
    bias = call.args_schema[4]
    state = [Replicate() for item in call.args_schema[8:] if isinstance(item, OpStrategy)]
    choices = []
    for p in _PLACEMENTS:
        own = _for_bias(bias, p)
        grad_bias = Partial() if own == [Replicate()] and p.is_shard() else next(iter(own), None)
        choices.append([p, p, p, grad_bias, p, p, p, p, *own, p, p, *state])
    return _on_the_whole_mesh(call, choices, first=1)
