"""Makes each result that views a written input a view of that input, and not of its new value.

PyTorch builds such a result from the strides and the offset of what the graph returns, and the new
value has a storage of its own.
"""

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import OutputType

from torchtpu.compile.strides import is_view_node
from torchtpu.ops.kit.table import aten


def view_the_inputs(graph: fx.Graph) -> None:
    about = torch._guards.TracingContext.get().fw_metadata
    assert about
    tokens, output = len(about.tokens), graph.output_node()
    inputs, results = graph.find_nodes(op="placeholder")[tokens:], [*output.args[0]]  # type: ignore[misc]
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    new_values = {write.args[0]: write.args[1] for write in writes}
    # Where autograd must see a write, the graph returns the value and PyTorch writes it.
    written_later = [inputs[number] for number in about.mutated_inp_runtime_indices]
    new_values |= zip(written_later, results[tokens:], strict=False)

    def rebuilt(node: fx.Node, base: fx.Node) -> fx.Node | None:
        if node is new_values.get(base):
            return base
        if not (is_view_node(node) and (parent := rebuilt(node.all_input_nodes[0], base))):
            return None
        with graph.inserting_before(output):
            return graph.node_copy(node, lambda x: parent if x is node.args[0] else x)

    for position, result in enumerate(about.output_info, tokens + len(written_later)):
        if result.output_type is not OutputType.alias_of_input or result.base_idx is None:
            continue
        if not about.input_info[result.base_idx].mutates_metadata:
            view = rebuilt(results[position], inputs[result.base_idx])
            results[position] = view or results[position]
    output.args = (tuple(results),)
