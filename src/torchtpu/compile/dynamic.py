"""Runs a graph with symbolic sizes on padded buffers, so that one program serves a bucket.

Its ops are recorded one by one, as in eager code, and are launched together.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import HigherOrderOperator

from torchtpu.device.shapes import has_dynamic_shapes
from torchtpu.eager.repadding import repad
from torchtpu.graph.rules import tensors_in
from torchtpu.native import core
from torchtpu.padding.buckets import bucket, in_whole_tiles
from torchtpu.runtime import marks

# Sizes that make up most calls get a program of their own, with no padding and no per-op work.
_CALLS_OF_USUAL_SIZES = 50
_MOST_SIZES_COUNTED = 4096


def can_pad(module: fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    has_control_flow = any(isinstance(node.target, HigherOrderOperator) for node in nodes)
    return not has_control_flow and any(_symbolic_sizes(node) for node in nodes)


def _symbolic_sizes(node: fx.Node) -> list[Any]:
    tensors = [t for t in tensors_in(node.meta.get("val")) if t.device.type == "tpu"]
    return [size for tensor in tensors for size in tensor.shape if _is_symbolic(size)]


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


class PaddedGraph:
    def __init__(self, module: fx.GraphModule, exact: Callable[..., Any]) -> None:
        self._op_by_op, self._exact = module.forward, exact
        self._calls: collections.Counter[tuple[int, ...]] = collections.Counter()
        # Where each symbol's value is found: an input's position, and a dimension if it has any.
        self._sources: dict[sympy.Symbol, tuple[int, int | None]] = {}
        self._dynamic_dims: dict[int, dict[int, sympy.Expr]] = collections.defaultdict(dict)
        self._batches: set[sympy.Expr] = set()
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._note_input(position, node.meta.get("val"))

        sizes = [size.node for node in module.graph.nodes for size in _symbolic_sizes(node)]
        known = {size.expr: size for size in sizes if size.expr.free_symbols <= {*self._sources}}
        # Where two have one value, the later bound holds, so symbols come last.
        self._expressions = sorted(known, key=lambda expression: expression.is_Symbol)
        self._most = {e: size.shape_env.bound_sympy(e).upper for e, size in known.items()}

    def _note_input(self, position: int, example: Any) -> None:
        is_tensor = isinstance(example, torch.Tensor)
        for dim, size in enumerate(example.shape) if is_tensor else [(None, example)]:
            if not _is_symbolic(size):
                continue
            expression = size.node.expr
            if expression.is_Symbol:
                self._sources.setdefault(expression, (position, dim))
            if dim is not None and example.device.type == "tpu":
                self._dynamic_dims[position][dim] = expression
                if dim == 0 and example.dim() > 1:
                    self._batches.add(expression)

    def __call__(self, *inputs: Any) -> Any:
        values = {
            symbol: inputs[position] if dim is None else inputs[position].shape[dim]
            for symbol, (position, dim) in self._sources.items()
        }
        if not has_dynamic_shapes() or self._are_usual(tuple(values.values())):
            return self._exact(*inputs)
        sizes = {expression: int(expression.xreplace(values)) for expression in self._expressions}
        buckets = {
            symbol: marks.bound_for(size) or bucket(size, symbol in self._batches)
            for symbol, size in values.items()
        }
        bounds = {e: self._bound(e, size, buckets) for e, size in sizes.items()}
        for position, dims in self._dynamic_dims.items():
            if not isinstance(inputs[position], torch.nn.Parameter):
                wanted = {dim: bounds[e] for dim, e in dims.items() if e in bounds}
                repad(inputs[position], wanted, keeps_padding=True)
        with _as_one_program({sizes[e]: bound for e, bound in bounds.items()}):
            return self._op_by_op(*inputs)

    def _are_usual(self, values: tuple[int, ...]) -> bool:
        if len(self._calls) > _MOST_SIZES_COUNTED:
            self._calls.clear()
        self._calls[values] += 1
        count = self._calls[values]
        return count > _CALLS_OF_USUAL_SIZES and 2 * count > self._calls.total()

    def _bound(self, expression: sympy.Expr, size: int, buckets: dict[sympy.Symbol, int]) -> int:
        """It changes when its symbols' buckets do, and is never above what Dynamo allows."""
        bound = int(expression.xreplace(buckets))
        if not expression.is_Symbol:
            bound = in_whole_tiles(bound) if bound >= size else bucket(size)
        return int(max(size, min(bound, self._most[expression])))


@contextlib.contextmanager
def _as_one_program(bounds: dict[int, int]) -> Iterator[None]:
    marks.add(owner := object(), bounds)
    was_inside = core().exchange_in_graph(True)
    try:
        yield
    finally:
        core().exchange_in_graph(was_inside)
        marks.remove(owner)
    core().launch_due()
