"""Splits an ATen graph into regions that each become one program, and the ops between them.

Most graphs are one region. Between regions run the ops that need the host: those on CPU tensors,
those whose shapes depend on values, and other libraries' ops. Views and size arithmetic are free,
so each side that needs one repeats it, and only whole tensors cross.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from torchtpu.compile import control_flow, nested, numbers, strides
from torchtpu.compile.dynamic import symbolic_sizes
from torchtpu.compile.nodes import traced_value
from torchtpu.compile.region import caller_of
from torchtpu.graph.interpreter import composite_kernel, is_view, stepwise_rule
from torchtpu.graph.rules import join_arguments, rule_for
from torchtpu.ops.kit import table
from torchtpu.ops.kit.table import aten
from torchtpu.ops.kit.trees import tensors_in
from torchtpu.shapes.symbols import is_symbolic

# These address a storage, and within a region each tensor has a storage of its own.
_NEED_REAL_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_COLLECTIVE = "torchtpu.collective.default"
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def partition(module: fx.GraphModule) -> fx.GraphModule:
    prepare(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            strides.enforce(part.graph)
            part.recompile()
            control_flow.replay_in_nested_regions(part)
    return _Partitioner(module).run()


def prepare(module: fx.GraphModule) -> None:
    nested.inline(module)
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            prepare(child)
    control_flow.place_random_states(module.graph)
    for node in list(module.graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # Our strides need not be those that were traced.
        elif node.target is aten.copy_.default:
            node.replace_all_uses_with(node.args[0])
    module.recompile()


def _is_free(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload):
        return isinstance(traced_value(node), _SYMBOLS)
    if node.target.overloadpacket in (aten.sym_size, aten.sym_numel):
        return True
    return is_view(node.target) and node.target.overloadpacket not in _NEED_REAL_STORAGE


def _fits_a_region(node: fx.Node, module: fx.GraphModule) -> bool:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), traced_value)
    results = tensors_in(traced_value(node))
    on_host = [t for t in tensors_in([args, [*kwargs.values()]]) if t.device.type != "tpu"]
    if not results or any(t.device.type != "tpu" for t in results) or any(t.dim() for t in on_host):
        return False
    op = node.target
    if op in control_flow.WITH_RANDOM_STATE or op is strides.in_order:
        return True
    if op in control_flow.TRACED:
        bodies = (
            getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"
        )
        return all(
            inner.op != "call_function"
            or _is_free(inner)
            or inner.target is operator.getitem
            or _fits_a_region(inner, body)
            for body in bodies
            if isinstance(body, fx.GraphModule)
            for inner in body.graph.nodes
        )
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims", "torchtpu"):
        return False
    rule = rule_for(op)
    if op.overloadpacket in _NEED_REAL_STORAGE:
        return False
    if strides.needs_gaps(node):
        return False
    if stepwise_rule(rule, rule.arguments(join_arguments(op, args, kwargs))):
        return False
    is_implicit = table.has_kernel(op, "CompositeImplicitAutograd")
    is_blank = op is aten.empty.memory_format
    return bool(
        rule.lowering or rule.decomposition or composite_kernel(op) or is_implicit or is_blank
    )


def _sources(node: fx.Node) -> list[fx.Node]:
    """The nodes whose results this one needs, looking through the free ones."""
    found = (_sources(n) if _is_free(n) else [n] for n in node.all_input_nodes)
    return list(dict.fromkeys(source for sources in found for source in sources))


class _Copier:
    """Copies nodes into a new graph, with the free nodes that they need."""

    def __init__(self, fetch: Callable[[fx.Node], fx.Node]) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self._fetch = fetch

    def __call__(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self.copy(node) if _is_free(node) else self._fetch(node)
        return self.copies[node]

    def copy(self, node: fx.Node) -> fx.Node:
        copied = self.copies[node] = self.graph.node_copy(node, self)
        copied.target = control_flow.WITH_RANDOM_STATE.get(copied.target, copied.target)
        return copied


class _Partitioner:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._outer = _Copier(lambda node: self._outer.copy(node))
        self._numbers = numbers.DynamicNumbers(module.graph)
        self._open: dict[fx.Node, None] = {}
        self._remaining = {node for node in module.graph.nodes if not _is_free(node)}

    def run(self) -> fx.GraphModule:
        # Writes to inputs end the graph. Those on the host go last, so as not to split a region.
        def order(node: fx.Node) -> int:
            is_write = node.target is aten.copy_.default and not _fits_a_region(node, self._module)
            return 2 if node.op == "output" else is_write

        for node in sorted(self._module.graph.nodes, key=order):
            if _is_free(node):
                continue
            if node.op == "call_function" and self._joins_region(node):
                self._open[node] = None
            else:
                if self._must_follow_region(node):
                    self._close_region()
                self._outer.copy(node)
            self._remaining.remove(node)
        return fx.GraphModule(self._module, self._outer.graph)

    def _joins_region(self, node: fx.Node) -> bool:
        if node.target in (operator.getitem, strides.in_order):
            return node.args[0] in self._open
        return _fits_a_region(node, self._module) and self._numbers.suit(node)

    def _must_follow_region(self, node: fx.Node) -> bool:
        if node.op in ("placeholder", "get_attr"):
            return False
        is_pure = isinstance(node.target, OpOverload) and not node.target._schema.is_mutable
        is_pure = is_pure and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
        can_move = is_pure or node.target in (operator.getitem, strides.in_order)
        return not can_move or any(source in self._open for source in _sources(node))

    def _close_region(self) -> None:
        if not self._open:
            return
        inputs: dict[fx.Node, fx.Node] = {}

        def take(outside: fx.Node) -> fx.Node:
            """A new input of the region."""
            with inner.graph.inserting_before():
                placeholder = inner.graph.placeholder(f"input_{len(inputs)}")
            inputs[placeholder] = outside
            return placeholder

        def fetch(node: fx.Node) -> fx.Node:
            is_graph = node.op == "get_attr" and isinstance(
                getattr(self._module, str(node.target)), fx.GraphModule
            )
            if is_graph:
                return inner.copy(node)
            (placeholder := take(self._outer(node))).meta["val"] = traced_value(node)
            return placeholder

        inner = _Copier(fetch)
        for node in self._open:
            inner.copy(node)
        symbols = {s for n in symbolic_sizes(*inner.copies) for s in n.node.expr.free_symbols}
        for node in self._module.graph.find_nodes(op="placeholder"):
            if is_symbolic(traced_value(node)) and traced_value(node).node.expr in symbols:
                inner(node)  # A backward pass may see a size only within products.
        needed = {source for node in self._remaining for source in _sources(node)}
        # Other ranks may need a collective whose result this one drops.
        outputs = [n for n in self._open if n in needed or str(n.target) == _COLLECTIVE]
        inner.graph.output([inner(node) for node in outputs])
        self._pass_operands(inner, take)
        arguments = [inputs[node] for node in inner.graph.find_nodes(op="placeholder")]
        region = caller_of(fx.GraphModule(self._module, inner.graph))

        call = self._outer.graph.call_function(region, tuple(arguments))
        for position, node in enumerate(outputs):
            self._outer.copies[node] = self._outer.graph.call_function(
                operator.getitem, (call, position)
            )
        self._open = {}

    def _pass_operands(self, inner: _Copier, take: Callable[[fx.Node], fx.Node]) -> None:
        """Each dynamic number is worked out outside the region, and comes in wrapped."""

        @functools.cache
        def wrapped(number: fx.Node, *how: Any) -> fx.Node:
            return take(self._outer.graph.call_function(numbers.wrap, (self._outer(number), *how)))

        for node, copied in inner.copies.items():
            is_op = copied.op == "call_function"
            for number, special in self._numbers.operands_of(node).items() if is_op else ():
                given = wrapped(number, numbers.dtype_for(number, node), tuple(special))
                with inner.graph.inserting_before(copied):
                    operand = inner.graph.call_function(numbers.unwrap, (given,))
                copied.replace_input_with(inner.copies[number], operand)
        for node, copied in reversed(inner.copies.items()):
            if isinstance(traced_value(node), _SYMBOLS) and not copied.users:
                inner.graph.erase_node(copied)
