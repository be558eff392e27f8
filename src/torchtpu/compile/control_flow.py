"""Runs a graph's higher-order ops: `cond`, `while_loop`, `scan`, and replayed random ops."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx
from torch._higher_order_ops.scan import scan_op
from torch._ops import HigherOrderOperator
from torch._prims import rng_prims
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from torchtpu import device
from torchtpu.compile import numbers, scopes
from torchtpu.device.random import at_offset
from torchtpu.graph.interpreter import Interpreter, NeedsValues, storage_of
from torchtpu.native import core
from torchtpu.ops.kit import context
from torchtpu.ops.kit.trees import leaves

Graph = Callable[..., Any]
NESTED, SCAN = torch.ops.higher_order.invoke_subgraph, scan_op


def evaluate(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Run a graph on real tensors, or on the interpreter's when one is tracing."""
    return _Evaluator(module).run(*inputs, enable_io_processing=False)


class _Evaluator(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._checks_before: dict[fx.Node, int] = {}

    def run_node(self, node: fx.Node) -> Any:
        names = scopes.of(node)
        with jax.named_scope("/".join(names)) if names else contextlib.nullcontext():
            result = super().run_node(node)
        if interpreter := _tracing():
            self._place_write(interpreter.effects, node, result)
        return result

    def _place_write(self, effects: context.Effects, node: fx.Node, result: Any) -> None:
        """A graph writes its inputs last, but the user's code did where the values are made."""
        if node.target is torch.ops.aten.copy_.default:
            made_after = self._checks_before.get(node.all_input_nodes[-1], len(effects.checks))
            effects.checks_before_writes[storage_of(result)] = made_after
        elif node.target is operator.getitem or getattr(node.target, "is_view", False):
            self._checks_before[node] = self._checks_before[node.all_input_nodes[0]]
        else:
            self._checks_before[node] = len(effects.checks)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        interpreter = _tracing()
        if interpreter and target in TRACED:
            with _pop_mode_temporarily():
                return TRACED[target](interpreter, *args, **kwargs)
        if interpreter and target is numbers.unwrap:
            return numbers.unwrap_traced(interpreter, *args)
        if interpreter and numbers.has_operands(args, kwargs):
            with _pop_mode_temporarily():
                return numbers.apply(interpreter, target, args, kwargs)
        return target(*args, **kwargs)


def _tracing() -> Interpreter | None:
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Interpreter) else None


def _as_function(outer: Interpreter, graph: fx.GraphModule, examples: Sequence[Any]) -> Graph:
    """The graph as a function of arrays, one for each tensor among `examples`."""

    def function(arrays: Sequence[Array]) -> list[Array]:
        inner = Interpreter(dataclasses.replace(outer.effects, draws=0, checks=[], passed=[]))
        remaining = iter(arrays)
        inputs = [inner.new(next(remaining)) if torch.is_tensor(e) else e for e in examples]
        results = leaves(inner.run(evaluate, graph, inputs))
        if inner.effects.draws or inner.effects.checks or not all(map(torch.is_tensor, results)):
            raise NeedsValues("what this body does depends on whether, and how often, it runs")
        outer.effects.used_precision |= inner.effects.used_precision
        return [inner.read(result) for result in results]

    return function


def _arrays(interpreter: Interpreter, values: Sequence[Any]) -> list[Array]:
    return [interpreter.read(value) for value in values if torch.is_tensor(value)]


def _cond(
    interpreter: Interpreter, predicate: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    if not torch.is_tensor(predicate):
        return interpreter.run(evaluate, if_true if predicate else if_false, operands)
    branches = (_as_function(interpreter, graph, operands) for graph in (if_true, if_false))
    chosen = interpreter.read(predicate).reshape(()) != 0
    return [interpreter.new(a) for a in lax.cond(chosen, *branches, _arrays(interpreter, operands))]


def _while_loop(
    interpreter: Interpreter, condition: Any, body: Any, carried: Any, fixed: Any
) -> Any:
    if not all(map(torch.is_tensor, carried)):
        raise NeedsValues("the loop carries a Python number")
    goes_on, step = (_as_function(interpreter, g, [*carried, *fixed]) for g in (condition, body))
    constants = _arrays(interpreter, fixed)
    results = lax.while_loop(
        lambda state: goes_on([*state, *constants])[0].reshape(()),
        lambda state: step([*state, *constants]),
        _arrays(interpreter, carried),
    )
    return [interpreter.new(array) for array in results]


def _scan(interpreter: Interpreter, body: Any, carried: Any, stacks: Any, fixed: Any) -> Any:
    step = _as_function(interpreter, body, [*carried, *stacks, *fixed])
    first, rows, constants = (_arrays(interpreter, part) for part in (carried, stacks, fixed))

    def iterate(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = step([*state, *row, *constants])
        return results[: len(state)], results[len(state) :]

    return [*map(interpreter.new, leaves(lax.scan(iterate, first, rows)))]


def place_random_states(graph: fx.Graph) -> None:
    """PyTorch takes a saved state for a CPU tensor, which would keep its ops out of regions."""
    for node in graph.nodes:
        if node.target is rng_prims.run_and_save_rng_state:
            by_position = {user.args[1]: user for user in node.users}
            if (state := by_position.get(0)) and (result := by_position.get(1)):
                node.meta["val"] = _on_device(state), result.meta.get("val")
        elif node.target is rng_prims.run_with_rng_state:
            _on_device(node.args[0])
            if "val" not in node.meta:
                _, op, *args = fx.node.map_arg(node.args, lambda given: given.meta["val"])
                with node.args[0].meta["val"].fake_mode:
                    node.meta["val"] = op(*args, **node.kwargs)


def replay_in_nested_regions(module: fx.GraphModule) -> None:
    """PyTorch calls the body of a `nested_compile_region` as it is."""
    for call in module.graph.find_nodes(op="call_function", target=NESTED):
        body = getattr(module, call.args[0].target)
        for node in body.graph.nodes:
            node.target = WITH_RANDOM_STATE.get(node.target, node.target)
        body.recompile()


def _on_device(state: fx.Node) -> torch.Tensor:
    with state.meta["val"].fake_mode:
        state.meta["val"] = fake = torch.empty(2, dtype=torch.int64, device="tpu")
    return fake


def _run_and_save_state(op: Graph, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    interpreter = _tracing()
    if interpreter is None:
        core().refuse_in_capture(
            "A checkpointed random op that is compiled apart from its graph",
            "Checkpoint it outside torch.compile.",
        )
        return device.get_rng_state().view(torch.int64).to("tpu"), op(*args, **kwargs)
    effects = interpreter.effects
    state, draws = jnp.stack(effects.next_random_state()), effects.draws
    result = op(*args, **kwargs)
    # A step that draws nothing, as attention with no dropout, is not given the generator's state.
    with _pop_mode_temporarily():
        return interpreter.new(state if effects.draws > draws else jnp.zeros_like(state)), result


def _run_with_state(state: torch.Tensor, op: Graph, *args: Any, **kwargs: Any) -> Any:
    interpreter = _tracing()
    if interpreter is None:
        with torch.random.fork_rng(device_type="tpu"):
            device.set_rng_state(state.cpu().view(torch.uint8))
            return op(*args, **kwargs)
    with _pop_mode_temporarily():
        seed, offset = interpreter.read(state)
    effects: context.Effects = interpreter.effects
    saved = effects.seed, effects.offset, effects.draws
    effects.seed, effects.offset, effects.draws = seed, offset, 0
    try:
        return op(*args, **kwargs)
    finally:
        effects.seed, effects.offset, effects.draws = saved


def _run_for_shard(start: int, end: int, op: Graph, *args: Any, **kwargs: Any) -> Any:
    interpreter = _tracing()
    if interpreter is None:
        with at_offset(device.default_generators[0], start, end):
            return op(*args, **kwargs)
    effects, draws = interpreter.effects, interpreter.effects.draws
    effects.draws += start // context.OFFSET_PER_DRAW
    result = op(*args, **kwargs)
    effects.draws = draws + end // context.OFFSET_PER_DRAW
    return result


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) or target in WITH_RANDOM_STATE.values()


TRACED: dict[Any, Graph] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
    SCAN: _scan,
}
# PyTorch's own versions know only its built-in devices.
WITH_RANDOM_STATE: dict[Any, Graph] = {
    rng_prims.run_and_save_rng_state: _run_and_save_state,
    rng_prims.run_with_rng_state: _run_with_state,
    rng_prims.run_dtensor_rng_op: _run_for_shard,
}
