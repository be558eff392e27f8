"""Padding rules, which keep an op from seeing padding. An op with none runs at exact shapes.

A rule fills in a `Form`, which labels dimensions. Those that share a label are padded alike, and
one with no label is made exact. The op's lowering then runs on the padded arrays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from torchtpu.ops.kit import extents, table
from torchtpu.ops.kit.extents import Dim
from torchtpu.ops.kit.numerics import Scalar
from torchtpu.ops.kit.trees import tensors_in

Label = Hashable
# For the last dimensions of a tensor, as in broadcasting. A string has a label in each letter.
Labels = Sequence[Label]
Layouts = Mapping[Label, Dim]
F = TypeVar("F", bound=Callable[..., None])


class Indexing(NamedTuple):
    tensor: torch.Tensor
    dim: int
    wraps: bool


@dataclasses.dataclass
class Form:
    """Its tensors are meta tensors, and are told apart by their ids."""

    # From a dimension's bound, its new size, and a fixed number added to it, to its new bound.
    bound_after_growth: Callable[[int, int, int], int]
    labels: dict[int, Labels] = dataclasses.field(default_factory=dict)
    fills: dict[int, tuple[Scalar, Labels]] = dataclasses.field(default_factory=dict)
    indexings: dict[int, Indexing] = dataclasses.field(default_factory=dict)
    # For each result, flattened. The last entry stands for those after it too.
    results: Sequence[Labels] = ((),)
    # The dimensions by which the lowering counts, masks, checks and draws through its context.
    work_dims: Labels | None = None
    # Labels whose real elements must come first, since their positions matter.
    compact: set[Label] = dataclasses.field(default_factory=set)
    # The sizes of labels that only results have, and layouts that follow from the others'.
    sizes: dict[Label, int] = dataclasses.field(default_factory=dict)
    derived: dict[Label, Callable[[Layouts], Dim]] = dataclasses.field(default_factory=dict)
    # New values for the arguments that state a size.
    replaced: dict[str, Callable[[Layouts], Any]] = dataclasses.field(default_factory=dict)

    def label(self, tensor: Any, labels: Labels, fill: Scalar = None, over: Any = None) -> None:
        """The padding of the labels `over`, by default of all, reads as `fill`."""
        if isinstance(tensor, torch.Tensor):
            self.labels[id(tensor)] = labels
            if fill is not None:
                self.fills[id(tensor)] = fill, list(labels if over is None else over)

    def index(self, index: torch.Tensor, into: torch.Tensor, dim: int, wraps: bool = False) -> None:
        """`index` is checked against the true size, and its own padding selects nothing."""
        self.indexings[id(index)] = Indexing(into, dim, wraps)
        self.compact.add(aligned(self.labels.get(id(into), ()), into.dim())[dim])


def aligned(labels: Labels, rank: int) -> list[Label]:
    """One for each of `rank` dimensions."""
    return [*[None] * rank, *labels][len(labels) :]


def axes(tensor: torch.Tensor, without: Iterable[int] = ()) -> list[Label]:
    """Each dimension's number as its label."""
    left_out = {dim % max(tensor.dim(), 1) for dim in without}
    return [None if dim in left_out else dim for dim in range(tensor.dim())]


def covered_axes(x: torch.Tensor, dim: Any) -> list[int]:
    """Those that a reduction over `dim` covers."""
    dims = [dim] if isinstance(dim, int) else dim
    return [d % x.dim() for d in dims] if dims and x.dim() else [*range(x.dim())]


def first_axis(tensor: torch.Tensor) -> list[Label]:
    return axes(tensor, range(1, tensor.dim()))


def batch_length(size: int, layouts: Layouts) -> int:
    return extents.length_of(layouts[0]) if size > 1 else size


def lowest_of(x: torch.Tensor) -> Scalar:
    if x.dtype == torch.bool:
        return False
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def highest_of(x: torch.Tensor) -> Scalar:
    if x.dtype == torch.bool:
        return True
    return math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max


_RULES: dict[OpOverload, Callable[..., None]] = {}


def padding_rule(*ops: table.Op) -> Callable[[F], F]:
    """Register a function of a blank `Form` and the op's arguments. It may raise `Unsupported`."""

    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(table.overloads(ops), function))
        return function

    return register


def padding_rule_for(op: OpOverload) -> Callable[..., None] | None:
    is_tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return _RULES.get(op, pad_elementwise if is_tagged else None)


def pad_elementwise(form: Form, *args: Any, **kwargs: Any) -> None:
    """For ops whose elements do not meet, and the losses that only sum such elements."""
    tensors = tensors_in([args, [*kwargs.values()]])
    form.work_dims = range(max((tensor.dim() for tensor in tensors), default=0))
    form.results = [form.work_dims]
    for tensor in tensors:
        form.label(tensor, form.work_dims)


def pad_along(form: Form, dim: int, neutral: Scalar, *tensors: torch.Tensor) -> None:
    """For ops that keep the shape, and whose elements meet along `dim`."""
    for tensor in tensors:
        form.label(tensor, axes(tensor), neutral, over=covered_axes(tensor, dim))
    form.results = [axes(tensors[0])]


def pad_per_image(form: Form, x: torch.Tensor, *rest: Any) -> None:
    """Only the batch."""
    for tensor in tensors_in([x, rest]):
        form.label(tensor, first_axis(tensor), 0)
    form.results = [first_axis(x)]


def _slid(label: Label, size: int, stride: int, margin: int, layouts: Layouts) -> Dim:
    bound = (extents.length_of(layouts[label]) + margin) // stride + 1
    return extents.padded((size + margin) // stride + 1, bound * extents.is_padded(layouts[label]))


def labels_of_windows(
    form: Form, sizes: Sequence[int], strides: Sequence[int], margins: Sequence[int]
) -> tuple[list[Label], list[Label]]:
    """Of dimensions that windows slide along, and of the (size + margin) // stride + 1 windows."""
    inputs: list[Label] = []
    outputs: list[Label] = []
    for axis, (size, stride, margin) in enumerate(zip(sizes, strides, margins, strict=True)):
        is_short = size == 1 or size + margin < stride
        inputs.append(None if is_short else ("in", axis))
        outputs.append(None if is_short else ("out", axis))
        if not is_short:
            form.derived[outputs[-1]] = functools.partial(_slid, inputs[-1], size, stride, margin)
            form.compact.add(inputs[-1])
    return inputs, outputs
