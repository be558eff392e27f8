"""Runs an op on meta tensors, to check the call and learn its results' shapes and dtypes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from torchtpu.graph.rules import Rule, split_arguments
from torchtpu.ops.kit import table
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in

UNKNOWN: Any = object()
_META = torch.device("meta")


@dataclasses.dataclass(eq=False)
class Operand:
    """A number whose value is passed at run time. `example` is the value at planning."""

    example: int | float
    array: Any = None


def example_of(leaf: Any) -> Any:
    if isinstance(leaf, Operand):
        return leaf.example
    if isinstance(leaf, torch.Generator):
        return None
    return _META if isinstance(leaf, torch.device) else leaf


def infer(rule: Rule, arguments: Sequence[Any]) -> Any:
    """What `rule.op` returns, or UNKNOWN. Raises what PyTorch would for a bad call."""
    args, kwargs = split_arguments(rule.op, examples(rule.op, arguments))
    for check in table.PRECONDITIONS.get(rule.op, ()):
        check(*args, **kwargs)
    if rule.op in table.GRAPHS or (rule.lowering and not rule.lowering.use_meta):
        return UNKNOWN
    try:
        return _in_layout(rule, arguments, rule.op(*args, **kwargs))
    except NotImplementedError as error:
        if "meta" not in str(error).lower():
            raise
        return UNKNOWN


def may_read_default_dtype(op: OpOverload, arguments: Sequence[Any], inferred: Any) -> bool:
    """PyTorch reads it where a call involves floats, and no argument says how wide they are."""
    given = [*map(example_of, leaves(arguments))]
    if any(isinstance(leaf, torch.dtype) for leaf in given):
        return False
    are_floats = [*map(_is_inexact, tensors_in(given))]
    if any(are_floats) and (all(are_floats) or "_foreach_" not in op.name()):
        return False
    takes_floats = any(isinstance(leaf, float | complex) for leaf in given)
    return takes_floats or any(map(_is_inexact, tensors_in(inferred)))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _in_layout(rule: Rule, arguments: Sequence[Any], results: Any) -> Any:
    """Some meta kernels give contiguous results where a real kernel keeps `channels_last`."""
    names = rule.lowering.layout_of if rule.lowering else ()
    pairs = zip(rule.op._schema.arguments, arguments, strict=True)
    sources = tensors_in([value for argument, value in pairs if argument.name in names])
    layouts = {
        source.dim(): suggest_memory_format(source)
        for source in sources
        if _is_channels_last(source)
    }

    def arranged(result: Any) -> Any:
        if isinstance(result, torch.Tensor) and result.dim() in layouts:
            return torch.empty_like(result, memory_format=layouts[result.dim()])
        return result

    return map_leaves(arranged, results) if layouts else results


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return suggest_memory_format(tensor) != torch.contiguous_format


def examples(op: OpOverload, arguments: Sequence[Any]) -> list[Any]:
    """The arguments as a call to `op` from Python takes them."""
    values: list[Any] = map_leaves(example_of, list(arguments))
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    for position, argument in enumerate(op._schema.arguments):
        value = values[position]
        if argument.name == "device":
            values[position] = _META
        elif argument.name == "pin_memory":
            values[position] = None
        elif (
            _takes_tensor(argument)
            and isinstance(value, complex | float | int)
            and not takes_numbers
        ):
            beside = next(iter(tensors_in(values)), value)
            values[position] = torch.empty((), dtype=torch.result_type(beside, value), device=_META)
    return values


def _takes_tensor(argument: torch.Argument) -> bool:
    return str(argument.type) in ("Tensor", "Optional[Tensor]")
