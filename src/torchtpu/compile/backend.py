"""The `"tpu"` backend of `torch.compile`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torchtpu.compile.nodes import nodes_in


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
    from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler

    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    if not uses_tpu(graph, example_inputs):
        return torch._inductor.compile(graph, list(example_inputs), settings)
    # These import JAX, which CPU graphs never need.
    from torchtpu.compile import aliases, redraws, saving

    def forward(module: fx.GraphModule, _: object) -> Any:
        aliases.view_the_inputs(module.graph)
        return saving.CompiledGraph(module)

    targets = (getattr(node.target, "__name__", "") for node in nodes_in(graph))
    has_own_gradients = "autograd_function_apply" in targets or saving.foreign_op_in(graph)
    backward = functools.partial(saving.CompiledGraph, repeats_checks=not has_own_gradients)
    with saving.cached(graph, example_inputs):
        return aot_autograd(
            fw_compiler=SerializableAOTDispatchCompiler(saving.CompiledGraph, forward),
            bw_compiler=SerializableAOTDispatchCompiler(saving.CompiledGraph, backward),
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
