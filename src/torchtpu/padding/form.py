"""How an op is kept from seeing padding. An op with no form runs at exact shapes.

A form labels dimensions. Those that share a label are padded alike, and one with no label is
made exact. The op's lowering then runs unchanged on the padded arrays.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from torchtpu.ops import table
from torchtpu.ops.extents import Dim
from torchtpu.ops.numerics import Scalar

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

    labels: dict[int, Labels] = dataclasses.field(default_factory=dict)
    fills: dict[int, tuple[Scalar, Labels]] = dataclasses.field(default_factory=dict)
    indexings: dict[int, Indexing] = dataclasses.field(default_factory=dict)
    # For each result, flattened. The last entry stands for those after it too.
    results: Sequence[Labels] = ((),)
    # The dimensions by which the lowering counts, masks, checks and draws through its context.
    frame: Labels | None = None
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


FORMS: dict[OpOverload, Callable[..., None]] = {}


def form_of(*ops: table.Op) -> Callable[[F], F]:
    """Register a function of a blank `Form` and the op's arguments. It may raise `Unsupported`."""

    def register(function: F) -> F:
        FORMS.update(dict.fromkeys(table.overloads(ops), function))
        return function

    return register
