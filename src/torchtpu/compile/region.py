"""A piece of a compiled graph, which the recorder takes as one op."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torchtpu import device
from torchtpu.compile import control_flow, scopes
from torchtpu.native.own_ops import define_op
from torchtpu.ops.kit import table
from torchtpu.runtime.digest import digest

# The first tensor only sends the call to the device. The rest may be 0-d CPU tensors.
_OP = define_op(
    "region(Tensor on_device, int digest, Tensor?[] tensors, Scalar[] numbers) -> Tensor[]"
)

_regions: weakref.WeakValueDictionary[int, "_Body"] = weakref.WeakValueDictionary()


class _Body:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        remaining = iter(numbers)
        inputs = [next(remaining) if tensor is None else tensor for tensor in tensors]
        return control_flow.evaluate(self.module, inputs)


def caller_of(module: fx.GraphModule) -> Callable[..., Any]:
    """A function that runs the graph as one program. Equal graphs share programs."""
    codes = [(path, part.code) for path, part in module.named_modules()]
    name = digest(codes, [*map(scopes.of, module.graph.nodes)])
    body = _regions.setdefault(name, _Body(module))
    device.init()
    with unset_fake_temporarily():
        on_device = torch.empty(0, device="tpu")

    def run_region(*inputs: Any) -> Any:
        tensors = [item if isinstance(item, torch.Tensor) else None for item in inputs]
        numbers = [item for item in inputs if not isinstance(item, torch.Tensor)]
        return _OP(on_device, name, tensors, numbers)

    run_region.body = body  # type: ignore[attr-defined]
    return run_region


table.GRAPHS[_OP] = lambda _, name, tensors, numbers: _regions[name](tensors, numbers)
