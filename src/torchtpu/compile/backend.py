"""The `"tpu"` backend of `torch.compile`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from torchtpu.native import core


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` tune Inductor, which gets the graphs that do not use `tpu`."""
    # This module loads with Dynamo, which these may be in the middle of importing.
    import torch._inductor
    from torch._dynamo.backends.common import aot_autograd

    from torchtpu.compile import redraws

    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    if not uses_tpu(graph, example_inputs):
        return torch._inductor.compile(graph, list(example_inputs), settings)
    return aot_autograd(
        fw_compiler=_compile_aten_graph,
        bw_compiler=_compile_aten_graph if _has_own_gradients(graph) else _compile_formulas,
        decompositions=_varlen_decompositions(),
        partition_fn=redraws.split,
        keep_inference_input_mutations=True,  # So that a KV cache is written in place.
    )(graph, example_inputs)


def _varlen_decompositions() -> dict[Any, Any]:
    """PyTorch wraps these around ATen ops, which a region can hold."""
    module = sys.modules.get("torch.nn.attention.varlen")
    wrappers = (module._varlen_attn, module._varlen_attn_backward) if module else ()
    return {wrapper._opoverload: wrapper._init_fn for wrapper in wrappers}


def uses_tpu(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = tree_leaves([*example_inputs, *values])
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "tpu" for leaf in leaves)


def _has_own_gradients(graph: fx.GraphModule) -> bool:
    """Whether its backward pass may hold a user's code, and not only PyTorch's formulas."""
    parts = (part for part in graph.modules() if isinstance(part, fx.GraphModule))
    targets = {node.target for part in parts for node in part.graph.nodes}
    if any(getattr(each, "__name__", "") == "autograd_function_apply" for each in targets):
        return True
    ops = (each for each in targets if isinstance(each, OpOverload | OpOverloadPacket))
    return any(not str(op).startswith(("aten.", "prims.")) for op in ops)


def _compile_formulas(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """They use only indices that the forward pass has checked, so nothing need wait for them."""
    compiled = _compile_aten_graph(graph, example_inputs)

    def run(inputs: list[Any]) -> Any:
        did = core().exchange_repeats_checks(True)
        try:
            return compiled(inputs)
        finally:
            core().exchange_repeats_checks(did)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile_aten_graph(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    # These import JAX, which CPU graphs never need.
    from torchtpu.compile import collectives
    from torchtpu.compile.partition import partition

    collectives.inline(graph)
    forward = partition(graph).forward

    def run(inputs: list[Any]) -> Any:
        arguments = inputs.copy()
        inputs.clear()  # AOTAutograd hands over its references, so that they can be freed.
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
