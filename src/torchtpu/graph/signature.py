"""A call as the recorder saw it, with meta tensors and operands in place of its values."""

import functools
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torchtpu.graph import saved_shapes
from torchtpu.graph.meta import Operand, infer
from torchtpu.graph.rules import Rule, is_written, rule_for
from torchtpu.graph.views import Access, Geometry
from torchtpu.native.protocol import Number
from torchtpu.ops.kit.trees import leaves, tensors_in
from torchtpu.runtime.digest import digest

_DOUBLES = (torch.float64, torch.complex128)
# Whatever the op, these must fit an integer result's dtype.
_FACTORS = ("alpha", "beta", "value", "threshold")


class DeviceArgument(NamedTuple):
    meta: torch.Tensor
    access: Access
    # The first of the call's device tensors that has the same storage.
    alias: int
    tensor: torch.Tensor


class HostNumber(NamedTuple):
    """A 0-d CPU tensor, whose value is an operand."""

    meta: torch.Tensor
    example: int | float


def describe_parameters(op: OpOverload) -> list[Sequence[float] | None]:
    """For each argument, None if its numbers are in the cache key, else those that still are."""
    lowering = rule_for(op).lowering
    return [
        lowering.special_values.get(argument.name, ())
        if lowering and _is_operand(argument, lowering.static, lowering.operands)
        else None
        for argument in op._schema.arguments
    ]


def _is_operand(argument: torch.Argument, static: Sequence[str], operands: Sequence[str]) -> bool:
    holds_values = "number" in str(argument.type) or "Tensor" in str(argument.type)
    return argument.name in operands or (holds_values and argument.name not in static)


class Signature:
    def __init__(
        self,
        rule: Rule,
        given: Sequence[Any],
        views: Sequence[tuple[Access, int]],
        operand_leaves: Sequence[int],
    ) -> None:
        self.rule = rule
        self.tensors: list[DeviceArgument] = []
        self.numbers: list[Operand | HostNumber] = []
        self._default_dtype = torch.get_default_dtype()
        # Everything that the step's function depends on.
        self.description: list[Any] = [rule.variant.name(), self._default_dtype]
        self._given = given
        self._views = iter(views)
        self._operand_leaves = set(operand_leaves)
        self._leaf_count = itertools.count()
        self.arguments = [self._example_of(value) for value in given]

    @functools.cached_property
    def inferred(self) -> Any:
        """What the op returns for meta tensors. Raises what PyTorch would for a bad call."""
        run = functools.partial(infer, self.rule, self.rule.arguments(self.arguments))
        # With nothing to compute, the results are passed on as they are, and may be arguments.
        if not self.rule.lowering or any(tensor.access.is_empty for tensor in self.tensors):
            return run()
        return saved_shapes.results_for(digest("results", self.description), run)

    def with_views(self, views: Sequence[Geometry], replaced: Mapping[str, Any]) -> "Signature":
        """The call on tensors of other shapes, and with some arguments replaced."""
        pairs = zip(self.rule.variant._schema.arguments, self._given, strict=True)
        given = [replaced.get(argument.name, value) for argument, value in pairs]
        accesses = [
            (Access(view.buffer_type, view, None), tensor.alias)
            for view, tensor in zip(views, self.tensors, strict=True)
        ]
        return Signature(self.rule, given, accesses, [*self._operand_leaves])

    def forget_tensors(self) -> None:
        """So that it can be kept, and traced later."""
        self._given = ()
        self.tensors = [tensor._replace(tensor=tensor.meta) for tensor in self.tensors]

    def _example_of(self, value: Any) -> Any:
        if not isinstance(value, list):
            return self._example_of_leaf(value, next(self._leaf_count) in self._operand_leaves)
        are_operands = [next(self._leaf_count) in self._operand_leaves for _ in value]
        # A list of equal floats has one operand.
        is_uniform = any(are_operands) and len(value) > 1 and _are_one_float(value)
        self.description.append((len(value), is_uniform))
        if is_uniform:
            return [self._example_of_leaf(value[0], True)] * len(value)
        return list(map(self._example_of_leaf, value, are_operands))

    def _example_of_leaf(self, leaf: Any, is_operand: bool) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device.type == "tpu":
            access, alias = next(self._views)
            meta = access.view.meta()
            if not self.rule.lowering:  # A decomposition takes views of it, which are simpler so.
                meta = torch.empty_like(meta)
            self.tensors.append(DeviceArgument(meta, access, alias, leaf))
            self.description.append((access.digest, alias))
            return meta
        if is_operand and isinstance(leaf, torch.Tensor):
            self.numbers.append(
                HostNumber(meta := torch.empty_like(leaf, device="meta"), leaf.item())
            )
            self.description.append(("host", leaf.dtype))
            return meta
        if is_operand:
            self.numbers.append(operand := Operand(leaf))
            self.description.append(type(leaf).__name__)
            return operand
        if isinstance(leaf, torch.Tensor):
            self.description.append((leaf.dtype, leaf.item()))
            return leaf.detach()
        self.description.append(None if isinstance(leaf, torch.Generator) else [leaf])
        return leaf

    def packing(self, inferred: Any) -> list[Number]:
        """Doubles are slow on TPUs, so a number is one only where the op needs that."""
        results = tensors_in(inferred) or tensors_in(self.written())
        dtypes = {tensor.dtype for tensor in (*results, *tensors_in(self.arguments))}
        dtypes.update(leaf for leaf in leaves(self.arguments) if isinstance(leaf, torch.dtype))
        gives_integers = bool(results) and all(_is_integer(tensor.dtype) for tensor in results)
        is_wide = gives_integers or not dtypes.isdisjoint(_DOUBLES)
        is_wide |= self._default_dtype == torch.float64
        bounded = self._bounded_operands(gives_integers)
        packing = []
        for number in self.numbers:
            if isinstance(number, HostNumber):
                is_float = number.meta.dtype.is_floating_point
                is_double = number.meta.dtype == torch.float64
            else:
                is_float, is_double = isinstance(number.example, float), is_wide
            is_bounded = results and any(number is operand for operand in bounded)
            if is_bounded and gives_integers and len(bounded) == 1:  # The op only casts it.
                is_float &= results[0].dtype == torch.uint64
            dtype = torch.int64 if not is_float else torch.float64 if is_double else torch.float32
            packing.append(Number(dtype, *(_range_of(results[0].dtype) if is_bounded else ())))
        return packing

    def written(self) -> list[Any]:
        return [self.arguments[position] for position in written_positions(self.rule)]

    def _bounded_operands(self, gives_integers: bool) -> list[Any]:
        names = self.rule.lowering.in_range if self.rule.lowering else ()
        factors = _FACTORS if gives_integers and "_foreach" not in self.rule.op.name() else ()
        pairs = zip(self.rule.variant._schema.arguments, self.arguments, strict=True)
        return [value for argument, value in pairs if argument.name in (*names, *factors)]


def written_positions(rule: Rule) -> list[int]:
    undeclared = rule.lowering.mutates if rule.lowering else ()
    return [
        position
        for position, argument in enumerate(rule.variant._schema.arguments)
        if is_written(argument) or argument.name in undeclared
    ]


def _are_one_float(values: Sequence[Any]) -> bool:
    return (
        all(isinstance(x, float) for x in values)
        and len({struct.pack("d", x) for x in values}) == 1
    )


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _range_of(dtype: torch.dtype) -> tuple[Any, ...]:
    if dtype == torch.bool:
        return ()
    if not _is_integer(dtype):
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    info = torch.iinfo(dtype)
    # PyTorch lets negative numbers wrap when unsigned.
    return info.min or -info.max, info.max, False
