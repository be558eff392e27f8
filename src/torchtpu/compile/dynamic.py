"""Plans a region op by op, as one step. With symbolic sizes that is padded, and serves a bucket.

Each op is planned as in eager code, and all write one formula. Views come from Dynamo's own sizes
and strides, so a tensor that is viewed first gets the layout that Dynamo assumed.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from torchtpu.compile import composites, control_flow, numbers, scanning, scopes, strides
from torchtpu.compile.joining import CannotJoin, Joiner, Passed, Storage, Value
from torchtpu.compile.nodes import traced_value
from torchtpu.graph.interpreter import is_view
from torchtpu.graph.rules import join_arguments, rule_for
from torchtpu.graph.signature import Signature
from torchtpu.graph.views import Geometry
from torchtpu.native.protocol import BufferType, Pad, PlanRequest, Record, TensorNumber
from torchtpu.ops.kit.padding import padding_rule_for
from torchtpu.ops.kit.table import Unsupported, aten
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.shapes import padded_plans, repadding
from torchtpu.shapes.calls import TrackedCall
from torchtpu.shapes.formulas import pinned, value_of
from torchtpu.shapes.places import is_parameter
from torchtpu.shapes.symbols import Symbols, UnknownSymbol, is_symbolic


def symbolic_sizes(*nodes: fx.Node) -> list[Any]:
    tensors = tensors_in([*map(traced_value, nodes)])
    return [n for t in tensors if t.device.type == "tpu" for n in t.shape if is_symbolic(n)]


def plan(
    module: fx.GraphModule, signature: Signature, request: PlanRequest, pads: bool
) -> Record | Pad:
    try:
        return _Planner(module, signature, request, pads).plan()
    except UnknownSymbol as error:
        raise CannotJoin(f"{error} is not among its inputs' sizes") from None


def _lie_alike(first: Geometry, second: Geometry) -> bool:
    steps = zip(first.sizes, first.strides, second.strides, strict=True)
    return all(size < 2 or one == other for size, one, other in steps)


def _view_of_copy(node: fx.Node) -> torch.Tensor:
    """What `t` would have given for `t_copy`, and so on."""
    op: Any = node.target
    name = op.overloadpacket.__name__.removesuffix("_copy")
    view = aten.reshape.default if op is aten.view_copy.default else getattr(aten, name)
    given: Any = fx.node.map_arg((node.args, node.kwargs), traced_value)
    mode = traced_value(node).fake_mode
    with mode, mode.shape_env.suppress_guards():
        result = view(*given[0], **given[1])
    if result.untyped_storage() is not given[0][0].untyped_storage():
        raise CannotJoin(f"{op.name()} is of a tensor that it cannot view")
    return result


def _with_early_writes(graph: fx.Graph) -> list[fx.Node]:
    """A graph writes its inputs last. Within its own layer's program, a write can be in place."""
    positions: dict[fx.Node, float] = {node: at for at, node in enumerate(graph.nodes)}
    bases, last_reads = dict[fx.Node, fx.Node](), dict[fx.Node, float]()
    for node in graph.nodes:
        read = [bases[given] for given in node.all_input_nodes]
        is_part = node.target in (operator.getitem, strides.in_order)
        is_part |= isinstance(node.target, OpOverload) and is_view(node.target)
        bases[node] = read[0] if is_part else node
        if node.target is aten.copy_.default and read[-1].op != "placeholder":
            ready = (*map(positions.__getitem__, node.all_input_nodes), last_reads.get(read[0], 0))
            positions[node] = max(ready) + 0.5
        last_reads |= {base: max(last_reads.get(base, 0), positions[node]) for base in read}
    return sorted(positions, key=positions.__getitem__)


class _Planner:
    def __init__(
        self, module: fx.GraphModule, signature: Signature, request: PlanRequest, pads: bool
    ) -> None:
        self._pads = pads
        self._graph, self._signature, self._call = module.graph, signature, TrackedCall(request)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._traced = [*map(traced_value, self._placeholders)]
        on_device, _, tensors, _ = request.arguments
        integers = iter(self._call.arguments(signature, ["numbers"])[-1])
        on_host = (Passed(n, t) for n, t in enumerate(t for t in tensors_in(tensors) if t.is_cpu))
        # The call's first tensor is no input.
        numbered = (TensorNumber(number) for number in range(1, len(signature.tensors)))
        self._inputs = [
            next(integers if t is None else on_host if t.is_cpu else numbered) for t in tensors
        ]
        sizes = [
            self._call.views[x.tensor].sizes
            if isinstance(x, TensorNumber)
            else x
            if t is None
            else ()
            for x, t in zip(self._inputs, tensors, strict=True)
        ]
        padded = [{} if t is None or t.is_cpu else repadding.bounds_by_dim(t) for t in tensors]
        self._symbols = Symbols(self._traced, sizes, padded)
        self._joiner = Joiner(
            on_device, request.precision, self._symbols.canonical, signature.packing(None), pads
        )
        self._storages: dict[int, Storage] = {}
        self._values: dict[fx.Node, Any] = {}

    def plan(self) -> Record | Pad:
        if self._pads and (bounds := self._missing_bounds()):
            return padded_plans.padding_to(bounds, self._call)
        inputs: dict[int, BufferType] = {}
        for node, given in zip(self._placeholders, self._inputs, strict=True):
            if isinstance(given, TensorNumber):
                self._state_bounds(node)
                self._values[node] = self._input(given.tensor, traced_value(node), inputs)
            elif is_symbolic(traced := traced_value(node)) and self._symbols.value(traced) == given:
                self._values[node] = self._symbols.value(traced)
            else:
                self._values[node] = pinned(given)
        has_aliases = len(inputs) < len(self._signature.tensors) - 1
        self._run(self._graph.nodes if has_aliases else _with_early_writes(self._graph))
        return self._finish(inputs, self._graph.output_node().args[0])

    def _run(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node.op == "call_function":
                self._state_bounds(node)
                self._values[node] = self._evaluate(node)
            elif node.op == "get_attr":
                self._values[node] = getattr(node.graph.owning_module, str(node.target))

    def _missing_bounds(self) -> dict[int, Sequence[int]]:
        """For the inputs that are exact along a symbolic size."""
        missing: dict[int, Sequence[int]] = {}
        for given, traced in zip(self._inputs, self._traced, strict=True):
            if not (isinstance(given, TensorNumber) and torch.is_tensor(traced)):
                continue
            _, access, alias, tensor = self._signature.tensors[given.tensor]
            if access.is_blank or is_parameter(tensor):
                continue
            old = [*(access.bounds or [0] * len(access.buffer.shape))]
            new = [*missing.get(alias, old)]
            for dim, axis in repadding.axes_by_dim(tensor, access.buffer).items():
                new[axis] = new[axis] or self._symbols.bound(traced.shape[dim])
            missing |= {alias: new} if new != old else {}
        return missing

    def _input(self, number: int, traced: Any, inputs: dict[int, BufferType]) -> Value:
        request, alias = self._call.views[number], self._signature.tensors[number].alias
        if request.is_conj or request.is_neg or request.dtype != request.buffer.dtype:
            raise CannotJoin("an input is no plain view of its buffer")
        if alias == number:
            pairs = zip(request.buffer.shape, request.buffer.bounds or [0] * 64, strict=False)
            shape = (*(self._symbols.canonical(n) if bound else int(n) for n, bound in pairs),)
            inputs[number] = request.buffer._replace(shape=shape)
            self._storages[number] = Storage(
                inputs[number], None if request.is_blank else -1 - number
            )
        view = Geometry(request.dtype, request.sizes, request.strides)
        # An offset of 0 is a condition, so that starts within a weight are constants.
        return self._with_traced_sizes(
            Value(self._storages[alias], view, request.offset or 0), traced
        )

    def _geometry(self, traced: torch.Tensor) -> Geometry:
        if traced.is_conj() or traced.is_neg():
            raise CannotJoin("it has a conjugate view")
        numbers = map_leaves(self._symbols.value, (tuple(traced.shape), traced.stride()))
        return Geometry(traced.dtype, *numbers)

    def _blank(self, traced: torch.Tensor) -> Value:
        view = self._geometry(traced)
        order = [d for d in strides.order_of(traced) if view.sizes[d] > 1]
        return Value.blank(view if view.is_dense else Geometry.dense(view.dtype, view.sizes, order))

    def _with_traced_sizes(self, value: Any, traced: Any) -> Any:
        """The same numbers, but plain where they are static, and alike in all layers."""
        if not isinstance(value, Value) or not torch.is_tensor(traced):
            return value
        view = self._geometry(traced)
        if (value.view.dtype, value.view.sizes) != (view.dtype, view.sizes):
            raise CannotJoin("a tensor is not what Dynamo assumed")
        kept = view if _lie_alike(view, value.view) else view._replace(strides=value.view.strides)
        return Value(value.storage, kept, value.offset)

    def _as_traced(self, value: Value, traced: torch.Tensor) -> Value:
        """With the strides that Dynamo assumed."""
        if _lie_alike(view := self._geometry(traced), value.view):
            return value
        is_input = value.storage in self._storages.values()
        writes = self._graph.find_nodes(op="call_function", target=aten.copy_.default)
        if not view.is_dense or (is_input and writes):
            raise CannotJoin("a tensor does not have the strides that Dynamo assumed")
        return composites.copy(self._joiner, Value.blank(view), value)

    def _state_bounds(self, node: fx.Node) -> None:
        sizes = symbolic_sizes(*node.all_input_nodes, node) if self._pads else []
        self._joiner.scopes = scopes.of(node)
        self._joiner.bounds = {
            value_of(self._symbols.value(n)): self._symbols.bound(n) for n in sizes
        }

    def _evaluate(self, node: fx.Node) -> Any:
        op, traced = node.target, traced_value(node)
        given: Any = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = given
        if op is operator.getitem:
            return args[0][args[1]]
        if op is numbers.unwrap:
            is_wrapped = isinstance(args[0], Passed)
            return Passed(args[0].position, args[0].example.item()) if is_wrapped else args[0]
        if isinstance(traced, torch.SymInt | int):
            return self._symbols.value(traced)
        if op is strides.in_order:
            return self._as_traced(args[0], traced)
        if op is control_flow.SCAN:
            return [*map(self._with_traced_sizes, self._scan(node, *args), traced)]
        if isinstance(traced, torch.SymFloat | torch.SymBool):
            raise CannotJoin("it computes a number that is no integer")
        if not isinstance(op, OpOverload):
            raise Unsupported("it has control flow, or repeats random numbers")
        if is_view(op):
            return map_leaves(lambda each: self._view(node, args[0], each), traced)
        is_copy = torch.Tag.view_copy in op.tags and op.overloadpacket.__name__.endswith("_copy")
        if is_copy and torch.is_tensor(traced):
            view = self._view(node, args[0], _view_of_copy(node))
            return composites.copy(self._joiner, self._blank(traced), view)
        return self._apply(op, join_arguments(op, args, kwargs), traced)

    def _scan(
        self, node: fx.Node, body: fx.GraphModule, carried: Any, stacks: Any, fixed: Any
    ) -> list[Value]:
        def contiguous(value: Any) -> Value:
            if not isinstance(value, Value):
                raise CannotJoin("a scan carries something that is no tensor")
            dtype, sizes, _ = value.view
            blank = Value.blank(Geometry.dense(dtype, sizes, range(len(sizes))))
            return composites.copy(self._joiner, blank, value)

        def run(given: list[Any]) -> list[Value]:
            for placeholder, value in zip(
                body.graph.find_nodes(op="placeholder"), given, strict=True
            ):
                self._values[placeholder] = value
            self._run(body.graph.nodes)
            self._state_bounds(node)
            return [contiguous(self._values.get(n)) for n in leaves(body.graph.output_node().args)]

        carried, stacks = ([*map(contiguous, values)] for values in (carried, stacks))
        return scanning.scan(self._joiner, run, carried, stacks, fixed)

    def _view(self, node: fx.Node, base: Any, traced: torch.Tensor) -> Value:
        base_traced = traced_value(node.all_input_nodes[0])
        if not isinstance(base, Value) or traced.dtype != base.view.dtype:
            raise CannotJoin("it views a tensor as another type, or one on the host")
        base = self._as_traced(base, base_traced)
        shift = self._symbols.value(traced.storage_offset() - base_traced.storage_offset())
        return Value(base.storage, self._geometry(traced), base.offset + shift)

    def _apply(self, op: OpOverload, arguments: Sequence[Any], traced: Any) -> Any:
        if op is aten.copy_.default:
            return composites.copy(self._joiner, *arguments[:2])
        if composite := composites.COMPOSITES.get(op.overloadpacket.__name__):
            names = (argument.name for argument in op._schema.arguments)
            result = self._blank(traced)
            composite(self._joiner, result, dict(zip(names, arguments, strict=True)))
            return result
        rule = rule_for(op)
        lacks_padding_rule = self._joiner.bounds and not padding_rule_for(rule.op)
        if not rule.lowering and (lacks_padding_rule or not rule.decomposition):
            raise CannotJoin(f"PyTorch composes {op.name()} of other ops")
        if lacks_padding_rule:
            raise Unsupported(f"{op.name()} has no rule for padding")
        results = self._joiner.call(op, arguments)
        results = [*map(self._with_traced_sizes, results, leaves(traced))]
        return results if isinstance(traced, list | tuple) else next(iter(results), None)

    def _finish(self, inputs: dict[int, BufferType], nodes: Any) -> Record:
        outputs = {n: each for n, each in self._storages.items() if each.slot not in (None, -1 - n)}
        created: list[Geometry] = []
        for node in nodes:
            self._state_bounds(node)
            value = self._values[node]
            is_taken = value.storage in (*self._storages.values(), *outputs.values())
            if is_taken or value.storage.slot is None:
                value = composites.copy(self._joiner, self._blank(node.meta["val"]), value)
            if 0 not in value.view.sizes:
                outputs[len(self._signature.tensors) + len(created)] = value.storage
            created.append(value.view)
        first = len(self._signature.tensors)
        returns = [[TensorNumber(first + position) for position in range(len(created))]]
        record = self._joiner.record(inputs, outputs, created=created, returns=returns)
        return padded_plans.with_formula(record, self._call.notes)
