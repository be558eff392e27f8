"""Puts the body of each `nested_compile_region` into its graph, which finds the repeats again."""

from typing import Any

import torch
from torch import fx

from torchtpu.compile import control_flow, strides
from torchtpu.compile.nodes import traced_value
from torchtpu.runtime.notices import warn_once


def inline(module: fx.GraphModule) -> None:
    graph, inlined = module.graph, set[str]()
    for call in graph.find_nodes(op="call_function", target=control_flow.NESTED):
        attribute, _, *operands = call.args
        inline(body := getattr(module, attribute.target))
        placeholders = body.graph.find_nodes(op="placeholder")
        if not all(map(_have_same_sizes, placeholders, operands)):
            warn_once(
                "nested region",
                "A nested_compile_region runs op by op, since its calls have different dynamic "
                "sizes. Remove the decorator.",
            )
            continue
        with graph.inserting_before(call):
            copies = {p: _like(x, p, graph) for p, x in zip(placeholders, operands, strict=True)}
            for node in body.graph.find_nodes(op="get_attr"):
                setattr(
                    module, name := f"{attribute.target}_{node.target}", getattr(body, node.target)
                )
                copies[node] = graph.create_node("get_attr", name)
                copies[node].meta.update(node.meta)
            results: Any = graph.graph_copy(body.graph, copies)
            for user in [*call.users]:
                user.replace_all_uses_with(_like(results[user.args[1]], user, graph))
                graph.erase_node(user)
        graph.erase_node(call)
        inlined.add(attribute.target)
    for node in graph.find_nodes(op="get_attr"):
        if node.target in inlined and not node.users:
            graph.erase_node(node)
    for name in inlined - {node.target for node in graph.find_nodes(op="get_attr")}:
        delattr(module, name)


def _have_same_sizes(first: Any, second: Any) -> bool:
    a, b = (getattr(value, "shape", value) for value in map(traced_value, (first, second)))
    return str(a) == str(b)


def _like(node: Any, other: fx.Node, graph: fx.Graph) -> Any:
    """The views that follow were traced for the other's strides and offset."""
    given, wanted = traced_value(node), traced_value(other)
    if not (torch.is_tensor(given) and torch.is_tensor(wanted)):
        return node
    if len({str((each.stride(), each.storage_offset())) for each in (given, wanted)}) == 1:
        return node
    ordered = graph.call_function(strides.in_order, (node, strides.order_of(wanted)))
    ordered.meta["val"] = wanted
    return ordered
