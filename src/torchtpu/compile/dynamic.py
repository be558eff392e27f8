"""Runs a graph with symbolic sizes on padded buffers, so that one program serves a bucket.

Its ops are recorded one by one, as in eager code, and are launched together.
"""

import collections
import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchtpu.compile import scopes
from torchtpu.graph.interpreter import is_view
from torchtpu.native import core
from torchtpu.native.protocol import Shape
from torchtpu.ops.kit.trees import tensors_in
from torchtpu.runtime import origins
from torchtpu.runtime.lru import Lru
from torchtpu.shapes import policy, symbols
from torchtpu.shapes.symbols import Sizes, Statement, SymbolicShape, Symbols

# Sizes that make up most calls get a program of their own, with no padding and no per-op work.
_CALLS_OF_USUAL_SIZES = 50
_MOST_SIZES_COUNTED = 4096


def can_pad(module: fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    if any(isinstance(node.target, HigherOrderOperator) for node in nodes):
        return False
    sizes = (size for node in nodes for tensor in _tensors_of(node) for size in tensor.shape)
    return policy.setting() is policy.Setting.ALWAYS or any(map(symbols.is_symbolic, sizes))


def _tensors_of(*nodes: fx.Node) -> list[torch.Tensor]:
    values = [node.meta.get("val") for node in nodes]
    return [tensor for tensor in tensors_in(values) if tensor.device.type == "tpu"]


class PaddedGraph:
    def __init__(self, module: fx.GraphModule, exact: Callable[..., Any]) -> None:
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._symbols = Symbols(inputs, _tensors_of(*module.graph.nodes))
        self._op_by_op, self._shapes_of_ops = self._stating_bounds(module)
        self._exact = exact
        sizes = (n for tensor in _tensors_of(*module.graph.nodes) for n in tensor.shape)
        self._has_sizes_from_values = bool(free_unbacked_symbols([*sizes]))
        self._calls: collections.Counter[Shape] = collections.Counter()
        self._evaluated: Lru[tuple[Shape, Shape], tuple[Sizes, list[Statement]]] = Lru(1024)

    def _stating_bounds(self, module: fx.GraphModule) -> tuple[Callable[..., Any], list[Any]]:
        """The graph with a first input, which has a statement for each entry of the list."""
        graph = copy.deepcopy(module.graph)
        with graph.inserting_before():
            statements = graph.placeholder("statements")
        numbers: dict[tuple[SymbolicShape, ...], int] = {}
        latest, latest_scopes = None, tuple[str, ...]()
        for node in list(graph.nodes):
            is_op = node.op == "call_function" and node.target is not operator.getitem
            if not (is_op and _tensors_of(node)) or _is_view(node):
                continue
            if scopes.of(node) != latest_scopes:
                with graph.inserting_before(node):
                    graph.call_function(origins.set_in_graph, latest_scopes := scopes.of(node))
            shapes = map(self._symbols.shape_of, _tensors_of(node, *node.all_input_nodes))
            number = numbers.setdefault((*dict.fromkeys(filter(None, shapes)),), len(numbers))
            if number != latest:
                with graph.inserting_before(node):
                    statement = graph.call_function(
                        operator.getitem, (statements, latest := number)
                    )
                    graph.call_function(symbols.state, (statement,))
        return fx.GraphModule(module, graph).forward, list(numbers)

    def __call__(self, *inputs: Any) -> Any:
        values = self._symbols.values(inputs)
        if policy.setting() is policy.Setting.OFF or self._are_usual(values):
            return self._exact(*inputs)
        key = values, self._symbols.bounds(inputs, values)
        sizes, statements = self._evaluated.get(key) or self._evaluated.put(
            key, self._evaluate(*key)
        )
        self._symbols.pad(inputs, sizes)
        was_inside = core().exchange_in_graph(True)
        try:
            results = self._op_by_op(statements, *inputs)
        finally:
            core().exchange_in_graph(was_inside)
            symbols.state()
            origins.set_in_graph()
        core().launch_due()
        return results

    def _evaluate(self, values: Shape, bounds: Shape) -> tuple[Sizes, list[Statement]]:
        sizes = self._symbols.evaluate(values, bounds)
        return sizes, [sizes.statement(shapes) for shapes in self._shapes_of_ops]

    def _are_usual(self, values: Shape) -> bool:
        if policy.setting() is policy.Setting.ALWAYS or self._has_sizes_from_values:
            return False
        if len(self._calls) > _MOST_SIZES_COUNTED:
            self._calls.clear()
        self._calls[values] += 1
        count = self._calls[values]
        return count > _CALLS_OF_USUAL_SIZES and 2 * count > self._calls.total()


def _is_view(node: fx.Node) -> bool:
    """A reshape may have to copy."""
    op = node.target
    return isinstance(op, OpOverload) and is_view(op) and op is not torch.ops.aten.reshape.default
