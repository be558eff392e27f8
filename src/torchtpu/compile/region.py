"""A piece of a compiled graph, which the recorder takes as one op."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torchtpu import device
from torchtpu.compile import control_flow, dynamic, scopes
from torchtpu.compile.joining import CannotJoin
from torchtpu.compile.nodes import nodes_in
from torchtpu.graph import repeats
from torchtpu.graph.interpreter import is_view
from torchtpu.graph.signature import Signature
from torchtpu.native import core
from torchtpu.native.own_ops import define_op
from torchtpu.native.protocol import Padding, Plan, PlanRequest, Redirect
from torchtpu.ops.kit import table
from torchtpu.ops.kit.trees import tensors_in
from torchtpu.runtime import events, origins
from torchtpu.runtime.digest import digest
from torchtpu.shapes import policy, repadding
from torchtpu.shapes.symbols import Symbols, is_symbolic

# The first tensor only sends the call to the device. The rest may be 0-d CPU tensors.
_OP = define_op(
    "region(Tensor on_device, int digest, Tensor?[] tensors, Scalar[] numbers) -> Tensor[]"
)

_regions: weakref.WeakValueDictionary[int, "_Body"] = weakref.WeakValueDictionary()


class _Op(NamedTuple):
    digest: int
    is_pointwise: bool
    # About what an op has, before it is traced.
    equation_count: int = 6

    @classmethod
    def of(cls, node: fx.Node) -> "_Op":
        op: Any = node.target
        shapes = [tensor.shape for tensor in tensors_in(node.meta.get("val"))]
        return cls(digest(str(op), str(shapes)), torch.Tag.pointwise in op.tags)


class _Body:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, nodes = module, module.graph.nodes
        self._sizes = [*{n.node.expr: n for n in dynamic.symbolic_sizes(*nodes)}.values()]
        targets = {node.target for node in nodes_in(module)} - {control_flow.SCAN}
        self._can_pad = not any(map(control_flow.is_higher_order, targets))
        self._has_control_flow = any(control_flow.is_higher_order(node.target) for node in nodes)
        self._can_join = True
        values = [node.meta.get("val") for node in nodes]
        self._is_dynamic = bool(self._sizes) or any(map(is_symbolic, values))
        described = [*map(self._describe, values)] if self._is_dynamic else []
        codes = [(path, part.code) for path, part in module.named_modules()]
        self.name = digest(codes, [*map(scopes.of, nodes)], described)

    @staticmethod
    def _describe(value: Any) -> list[Any]:
        """All that a padded plan takes from it."""
        numbers: list[Any] = [
            n for t in tensors_in(value) for n in (*t.shape, *t.stride(), t.storage_offset())
        ]
        expressions = [n.node for n in (*numbers, value) if is_symbolic(n)]
        limits = [n.shape_env.bound_sympy(n.expr).upper for n in expressions if n.expr.is_Symbol]
        return [
            numbers,
            [n.expr for n in expressions],
            limits,
            [t.dtype for t in tensors_in(value)],
        ]

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return control_flow.evaluate(self.module, _inputs(tensors, numbers))

    @property
    def runs_op_by_op(self) -> bool:
        """With "always", Dynamo's first, static graph must share its program with the next."""
        is_always = policy.setting() is policy.Setting.ALWAYS
        return not self._has_control_flow and (
            is_always or not (self._can_join or policy.setting() is policy.Setting.OFF)
        )

    @functools.cached_property
    def _is_deep(self) -> bool:
        """Whether it repeats enough to be planned op by op, and run as a chain."""
        nodes = (n for n in self.module.graph.nodes if isinstance(n.target, OpOverload))
        ops = [_Op.of(node) for node in nodes if not is_view(node.target)]
        return len(repeats.pieces(ops, repeats.cuts_in(ops))) > 1

    def plan(self, signature: Signature, request: PlanRequest) -> Plan | None:
        pads = self._is_dynamic and request.padding is not Padding.DROP
        if not self._can_pad or request.check_finite or not (pads or self._is_deep):
            return None
        try:
            return dynamic.plan(self.module, signature, request, pads)
        except CannotJoin as error:
            if self._has_control_flow or not pads:
                why = f"it is one program for its exact shapes, since {error}"
                events.note(events.Kind.FALLBACK, "a compiled graph", why)
                return None
            self._can_join = False
            events.note(
                events.Kind.FALLBACK, "a compiled graph", f"it runs op by op, since {error}"
            )
            return Redirect(_run_op_by_op)

    def op_by_op(self, *inputs: Any) -> Any:
        """The recorder pads each op, and launches them all as one program."""
        traced = [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]
        on_device = [torch.is_tensor(x) and not x.is_cpu for x in inputs]
        sizes = [x.shape if torch.is_tensor(x) else x for x in inputs]
        padded = [
            repadding.bounds_by_dim(x) if is_ours else {}
            for x, is_ours in zip(inputs, on_device, strict=True)
        ]
        symbols = Symbols(traced, sizes, padded)
        for x, example in itertools.compress(zip(inputs, traced, strict=True), on_device):
            if not isinstance(x, torch.nn.Parameter) and torch.is_tensor(example):
                repadding.repad(x, dict(enumerate(map(symbols.known_bound, example.shape))), True)
        policy.announce({symbols.value(n): b for n in self._sizes if (b := symbols.known_bound(n))})
        was_inside = core().exchange_in_graph(True)
        try:
            results = self._with_scopes(*inputs)
        finally:
            core().exchange_in_graph(was_inside)
            origins.set_in_graph()
        core().launch_due()
        return results

    @functools.cached_property
    def _with_scopes(self) -> Callable[..., Any]:
        graph, latest = copy.deepcopy(self.module.graph), tuple[str, ...]()
        for node in list(graph.nodes):
            if node.op == "call_function" and scopes.of(node) != latest:
                with graph.inserting_before(node):
                    graph.call_function(origins.set_in_graph, latest := scopes.of(node))
        return fx.GraphModule(self.module, graph).forward


def _inputs(tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    remaining = iter(numbers)
    return [next(remaining) if tensor is None else tensor for tensor in tensors]


def _run_op_by_op(_: OpOverload, arguments: Sequence[Any]) -> Any:
    return _regions[arguments[1]].op_by_op(*_inputs(*arguments[2:]))


def caller_of(module: fx.GraphModule) -> Callable[..., Any]:
    """A function that runs the graph as one program. Equal graphs share programs."""
    body = _Body(module)
    body = _regions.setdefault(body.name, body)
    device.init()
    with unset_fake_temporarily():
        on_device = torch.empty(0, device="tpu")

    def run_region(*inputs: Any) -> Any:
        if body.runs_op_by_op:
            return body.op_by_op(*inputs)
        tensors = [item if isinstance(item, torch.Tensor) else None for item in inputs]
        numbers = [item for item in inputs if not isinstance(item, torch.Tensor)]
        return _OP(on_device, body.name, tensors, numbers)

    run_region.body = body  # type: ignore[attr-defined]
    return run_region


table.GRAPHS[_OP] = lambda _, name, tensors, numbers: _regions[name](tensors, numbers)
table.PLANNERS[_OP] = lambda signature, call: _regions[call.arguments[1]].plan(signature, call)
