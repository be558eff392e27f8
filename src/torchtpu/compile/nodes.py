"""Reads the nodes of a traced graph."""

from collections.abc import Iterator
from typing import Any

from torch import fx


def traced_value(node: Any) -> Any:
    """The fake tensor or symbol that a node gave. An argument that is no node stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def nodes_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of the graphs within it."""
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    return (node for part in parts for node in part.graph.nodes)
