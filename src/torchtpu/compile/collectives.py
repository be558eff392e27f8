"""Turns a compiled graph's functional collectives into our op, which a region can hold."""

import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.utils._pytree import tree_leaves

from torchtpu.compile.nodes import traced_value
from torchtpu.native.own_ops import define_op

# `distributed/nodes.py` has its lowering.
OP = define_op(
    "collective(Tensor x, int[] result_shape, str kind, str option, int[] ranks) -> Tensor"
)
_functional = torch.ops._c10d_functional
_KINDS = {
    "all_gather_into_tensor": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "reduce_scatter_tensor": "reduce_scatter",
}


def inline(module: fx.GraphModule) -> None:
    """Those whose sizes vary stay outside, or each size would compile the whole graph."""
    graph, inlined = module.graph, set()
    for node in [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]:
        op: Any = node.target
        if op.namespace != "_c10d_functional":
            continue
        if op is _functional.wait_tensor.default and node.args[0] in inlined:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
            continue
        kind = _KINDS.get(op.overloadpacket.__name__.removesuffix("_coalesced"))
        if not kind:
            continue
        names = (argument.name for argument in op._schema.arguments)
        given = (
            dict(zip(names, fx.node.map_arg(node.args, traced_value), strict=False)) | node.kwargs
        )
        sources, results = tree_leaves(node.args[0]), tree_leaves(traced_value(node))
        ranks = _ranks_of(given["group_name"])
        if not (ranks and _is_fixed([*map(traced_value, sources), *results], given)):
            continue
        option = str(given.get("reduce_op", given.get("src", ""))).upper()
        with graph.inserting_before(node):
            made = [
                graph.call_function(OP, (source, [*result.shape], kind, option, ranks))
                for source, result in zip(sources, results, strict=True)
            ]
        for new, result in zip(made, results, strict=True):
            new.meta["val"] = result
        _replace(node, made)
        inlined.update(made)
    if inlined:
        module.recompile()


def _ranks_of(group: Any) -> list[int]:
    """Empty unless it is a group of ours that has several."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    tpu = torch.device("tpu")
    is_ours = tpu in group._device_types and group._get_backend(tpu).name() == "tpu_dist"
    return dist.get_process_group_ranks(group) if is_ours and group.size() > 1 else []


def _is_fixed(tensors: list[Any], given: dict[str, Any]) -> bool:
    splits = [*given.get("input_split_sizes", ()), *given.get("output_split_sizes", ())]
    sizes = [size for tensor in tensors for size in tensor.shape]
    return (
        all(tensor.device.type == "tpu" and not tensor.is_complex() for tensor in tensors)
        and all(type(size) is int and size for size in (*sizes, *splits))
        and len({*splits}) <= 1
        and tensors[0].dtype != torch.bool
        and given.get("reduce_op", "sum") in ("sum", "avg", "max", "min", "product")
    )


def _replace(node: fx.Node, made: list[fx.Node]) -> None:
    if isinstance(traced_value(node), torch.Tensor):
        node.replace_all_uses_with(made[0])
    for item in [*node.users]:
        assert item.target is operator.getitem and isinstance(item.args[1], int)
        item.replace_all_uses_with(made[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
