"""Checks on devices and aliasing, which meta tensors cannot show."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.graph.interpreter import storage_of
from torchtpu.graph.rules import Rule
from torchtpu.graph.signature import written_positions
from torchtpu.graph.views import Geometry
from torchtpu.ops.kit.table import aten, require
from torchtpu.ops.kit.trees import tensors_in

# Writing one value everywhere is well defined even where elements share memory.
_FILLS = (aten.fill_, aten.zero_)
# These read other positions than they write, so PyTorch lets no input be the output too.
_FORBID_ANY_OVERLAP = (
    *(aten.cat, aten.gather, aten.index, aten.index_add, aten.index_copy, aten.index_put),
    *(aten.index_reduce, aten.index_select, aten.put, aten.scatter, aten.scatter_add),
    *(aten.scatter_reduce, aten.take, aten.masked_select, aten.linalg_cross, aten._index_put_impl_),
)


def check_devices(rule: Rule, given: Sequence[Any]) -> None:
    """Only a 0-d CPU tensor that is read may join `tpu` tensors, as on CUDA."""
    written = written_positions(rule)
    for position, (argument, value) in enumerate(
        zip(rule.variant._schema.arguments, given, strict=True)
    ):
        takes_numbers = position not in written and str(argument.type) != "List[Tensor]"
        for tensor in tensors_in(value):
            if not (takes_numbers and tensor.is_cpu and tensor.dim() == 0):
                require_on_device(rule.variant.name(), argument.name, tensor)


def is_foreach_across_devices(op: OpOverload, given: Sequence[Any]) -> bool:
    """PyTorch takes such lists tensor by tensor."""
    listed = tensors_in([value for value in given if isinstance(value, list)])
    return "_foreach_" in op.name() and any(tensor.device.type != "tpu" for tensor in listed)


def require_on_device(op_name: str, argument_name: str, tensor: torch.Tensor) -> None:
    require(
        tensor.device.type == "tpu",
        "Expected all tensors to be on the same device, but found at least two devices, tpu:0 and "
        f"{tensor.device}! Argument '{argument_name}' of {op_name} is on {tensor.device}: "
        'move it with .to("tpu").',
    )


def check_overlap(rule: Rule, given: Sequence[Any]) -> None:
    name = rule.variant.name()
    positions = written_positions(rule)
    for target in tensors_in([given[position] for position in positions]):
        require(
            not (Geometry.of(target).is_expanded and target.numel())
            or rule.variant.overloadpacket in _FILLS,
            f"{name}: unsupported operation: more than one element of the written-to tensor refers "
            "to a single memory location. Please clone() the tensor first.",
        )
    sources = [
        tensor
        for position, value in enumerate(given)
        if position not in positions
        for tensor in tensors_in(value)
    ]
    allows_same = rule.op.overloadpacket not in _FORBID_ANY_OVERLAP
    for target in (given[position] for position in positions):
        for source in sources if isinstance(target, torch.Tensor) else ():
            require(
                not _overlap(target, source, allows_same),
                f"{name}: unsupported operation: some elements of the input tensor and the "
                "written-to tensor refer to a single memory location. Please clone() the tensor "
                "before performing the operation.",
            )


def _overlap(target: torch.Tensor, source: torch.Tensor, allows_same: bool) -> bool:
    """As in PyTorch, only dense tensors are compared."""
    if not (target.numel() and source.numel()) or storage_of(target) != storage_of(source):
        return False
    if not (Geometry.of(target).is_dense and Geometry.of(source).is_dense):
        return False
    (start, end), (other_start, other_end) = _byte_range(target), _byte_range(source)
    if (start, end, target.stride()) == (other_start, other_end, source.stride()):
        return not allows_same
    return start < other_end and other_start < end


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.nbytes
