"""Gives results the strides that they had in tracing, wherever the graph could tell.

Tracing drops a `contiguous()` that seems needless and writes strides into the graph as numbers,
but a real result need not lie in memory as its fake one did.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from torchtpu.graph.interpreter import is_view
from torchtpu.ops.kit.table import aten

# Stands for a size that depends on values. Only the order of the strides matters.
_UNKNOWN_SIZE = 64
_READ_STRIDES = {
    *(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias),
    *(aten.sym_stride, aten.view_as_complex, aten.view_as_complex_copy),
    *(aten.resize, aten.resize_as, aten.set, aten.set_, aten.view_copy),
}
_KEEP_GAPS = {
    *(aten.empty_strided, aten.new_empty_strided, aten.copy),
    *(aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter),
}


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The tensor, or a copy, whose dimensions lie in memory in this order, outermost first."""
    if tensor.permute(order).is_contiguous():
        return tensor
    blank = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return blank.copy_(tensor)


def enforce(graph: fx.Graph) -> None:
    observed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if any(
            _reads_strides(user) or (is_view_node(user) and user in observed) for user in node.users
        ):
            observed.add(node)
    for node in [node for node in graph.nodes if node in observed and _is_new_tensor(node)]:
        users, fake = list(node.users), node.meta["val"]
        with graph.inserting_after(node):
            ordered = graph.call_function(in_order, (node, order_of(fake)))
        ordered.meta["val"] = fake
        for user in users:
            user.replace_input_with(node, ordered)


def needs_gaps(node: fx.Node) -> bool:
    """Only an op that runs by itself, on a real storage, can give a result with gaps."""
    if not (_keeps_gaps(node) and _has_gaps(node.meta.get("val"))):
        return False
    pending = [node]
    while pending:
        users = (current := pending.pop()).users
        if any(map(_reads_strides, users)):
            return True
        pending += [
            u for u in users if (is_view_node(u) or _keeps_gaps(u)) and u.args[0] is current
        ]
    return False


def _keeps_gaps(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in _KEEP_GAPS


def _has_gaps(fake: object) -> bool:
    if not isinstance(fake, torch.Tensor):
        return False
    with _disable_current_modes():
        example = example_of(fake)
        return not example.permute(order_of(example)).is_contiguous()


def order_of(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -example_of(tensor.stride(dim)))


def example_of(value: Any) -> Any:
    """A fake tensor as a meta tensor, or a size as a number, without adding a guard."""
    if isinstance(value, torch.Tensor):
        sizes, strides = ([*map(example_of, part)] for part in (value.shape, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    if isinstance(value, int):
        return value
    known, expression = value.node.shape_env.backed_var_to_val, value.node.expr
    return int(
        expression.xreplace({s: known.get(s, _UNKNOWN_SIZE) for s in expression.free_symbols})
    )


def _reads_strides(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return op is not operator.getitem
    return op.namespace != "aten" or op.overloadpacket in _READ_STRIDES or op is aten.view.dtype


def is_view_node(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view_node(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and is_view(node.target)


def _is_new_tensor(node: fx.Node) -> bool:
    fake = node.meta.get("val")
    is_write = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    if node.op != "call_function" or is_write or is_view_node(node):
        return False
    is_ours = isinstance(fake, torch.Tensor) and fake.device.type == "tpu"
    return is_ours and node.meta["val"].dim() > 1 and not _has_gaps(fake)
