"""Splits forward from backward, such that an op that both passes run draws the same numbers.

PyTorch sees to that only within a checkpoint, and only for ops that are tagged as random. But a
memory budget has it repeat any op.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims import rng_prims
from torch.utils._pytree import tree_leaves

from torchtpu import device

# These tag their random ops. Any other library's op may draw without saying so.
_TAGGING = ("aten", "prim", "prims", "torchtpu", "_c10d_functional", "_dtensor")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def split(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    for node in joint.graph.nodes:
        if _is_tagged(node.target) and not _draws_on_device(node):
            # Or PyTorch would replay it, and be given the device's state to do so.
            for part in _with_parts(node):
                if partitioners.must_recompute(part):
                    del part.meta["recompute"]
    # PyTorch merges equal calls of a random op unless it is on a short list. XLA merges the rest.
    with config.patch(cse=False):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    repeats = {node.name: node for node in backward.graph.nodes if _may_draw(node)}
    for node in [node for node in forward.graph.nodes if node.name in repeats and _may_draw(node)]:
        is_on_device = _draws_on_device(node)
        state = _save_on_device(node) if is_on_device else _save_on_host(node)
        given = _hand_over(state, backward.graph, num_fwd_outputs)
        (_replay_on_device if is_on_device else _replay_on_host)(repeats[node.name], given)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _with_parts(node: fx.Node) -> list[fx.Node]:
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _is_tagged(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def _is_suspect(op: Any) -> bool:
    return _is_tagged(op) or (isinstance(op, OpOverload) and op.namespace not in _TAGGING)


def _may_draw(node: fx.Node) -> bool:
    op = node.target
    if op is rng_prims.run_with_rng_state:
        return False
    if isinstance(op, HigherOrderOperator):
        return any(map(_is_suspect, node.args)) or any(map(_may_draw, _nodes_within(node)))
    if not isinstance(op, OpOverload):
        return False
    # Attention is tagged with or without dropout.
    named = dict(zip((given.name for given in op._schema.arguments), node.args, strict=False))
    defaults = {given.name: given.default_value for given in op._schema.arguments}
    has_no_dropout = op.namespace == "aten" and (defaults | named).get("dropout_p") == 0
    return _is_suspect(op) and not has_no_dropout


def _nodes_within(node: fx.Node) -> list[fx.Node]:
    names = (str(given.target) for given in node.all_input_nodes if given.op == "get_attr")
    bodies = (operator.attrgetter(name)(node.graph.owning_module) for name in names)
    return [n for body in bodies if isinstance(body, fx.GraphModule) for n in body.graph.nodes]


def _draws_on_device(node: fx.Node) -> bool:
    """From the device's generator alone, whose state can be saved within a program."""
    op, results = node.target, tree_leaves(node.meta.get("val"))
    is_on_device = any(torch.is_tensor(x) and x.device.type == "tpu" for x in results)
    return isinstance(op, OpOverload) and op.namespace in _TAGGING and is_on_device


def _as_state(node: fx.Node, size: int) -> fx.Node:
    fake_mode = torch._guards.detect_fake_mode()
    assert fake_mode
    with fake_mode:
        node.meta["val"] = torch.empty(size, dtype=torch.uint8, device="cpu")
    return node


def _hand_over(state: fx.Node, backward: fx.Graph, results: int) -> fx.Node:
    """Makes it the first saved tensor. The backward pass takes the saved numbers before those."""
    output = state.graph.output_node()
    values: Any = output.args[0]
    output.args = ((*values[:results], state, *values[results:]),)
    numbers = sum(isinstance(saved.meta.get("val"), _SYMBOLS) for saved in values[results:])
    with backward.inserting_before([*backward.nodes][numbers]):
        given = backward.placeholder(f"random_state_{len(values)}")
    given.meta["val"] = state.meta["val"]
    return given


def _save_on_device(node: fx.Node) -> fx.Node:
    graph = node.graph
    with graph.inserting_before(node):
        arguments: Any = node.target, *node.args
        both = graph.call_function(rng_prims.run_and_save_rng_state, arguments, node.kwargs)
        state, result = (graph.call_function(operator.getitem, (both, i)) for i in range(2))
    node.replace_all_uses_with(result, propagate_meta=True)
    graph.erase_node(node)
    return _as_state(state, len(device.get_rng_state()))


def _replay_on_device(node: fx.Node, state: fx.Node) -> None:
    op: Any = node.target
    node.args, node.target = (state, op, *node.args), rng_prims.run_with_rng_state


def _states() -> torch.Tensor:
    return torch.cat([device.get_rng_state(), torch.get_rng_state()])


@fx.has_side_effect
def _exchange_states(states: torch.Tensor) -> torch.Tensor:
    previous, own = _states(), len(device.get_rng_state())
    device.set_rng_state(states[:own].clone())
    torch.set_rng_state(states[own:].clone())
    return previous


def _save_on_host(node: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node):
        state = node.graph.call_function(_states)
    return _as_state(state, len(device.get_rng_state()) + len(torch.get_rng_state()))


def _replay_on_host(node: fx.Node, state: fx.Node) -> None:
    with node.graph.inserting_before(node):
        previous = node.graph.call_function(_exchange_states, (state,))
    # A region ends there, and a tuple cannot leave one.
    with node.graph.inserting_after(max(_with_parts(node))):
        node.graph.call_function(_exchange_states, (previous,))
