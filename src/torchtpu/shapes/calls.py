"""A call whose integers are tracked, so that planning it writes a formula."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from torchtpu.graph import views
from torchtpu.graph.signature import Signature
from torchtpu.graph.views import Located
from torchtpu.native import core
from torchtpu.native.protocol import PlanRequest, Shape, ViewRequest
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.shapes.formulas import Notes, pinned, value_of

_WITHOUT_SIZES = {"dim", "ndim", "dtype", "device", "is_floating_point", "is_complex"}


class Sized:
    """A meta tensor with tracked sizes, for a padding rule."""

    __class__ = torch.Tensor  # type: ignore[assignment]

    def __init__(self, meta: torch.Tensor, shape: Shape) -> None:
        self._meta, self.shape = meta, shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getattr__(self, name: str) -> Any:
        if name not in _WITHOUT_SIZES:
            map_leaves(pinned, self.shape)
        return getattr(self._meta, name)


class TrackedCall:
    def __init__(self, request: PlanRequest) -> None:
        given = [located.request for located, _ in request.views]
        tensors = (t for t in tensors_in(request.arguments) if t.device.type == "tpu")
        numbers = [
            (
                view.offset,
                view.sizes,
                view.strides,
                view.buffer.shape,
                int(core().is_upload(tensor)),
            )
            for view, tensor in zip(given, tensors, strict=True)
        ]
        self.notes = Notes([*request.integers.values(), *leaves(numbers)])
        inputs = iter(self.notes.inputs)
        self.integers = dict(zip(request.integers, inputs, strict=False))
        pairs = [(_with_numbers(view, inputs), next(inputs)) for view in given]
        self.views, self.are_uploads = [view for view, _ in pairs], [flag for _, flag in pairs]

    def arguments(self, signature: Signature, free: Collection[str]) -> list[Any]:
        """The signature's, with tracked integers in those that are named. It pins all others."""
        positions = itertools.count()

        def tracked(leaf: Any, is_free: bool) -> Any:
            number = self.integers.get(next(positions))
            if number is not None and not (is_free and type(leaf) is int):
                pinned(number)
                return leaf
            return leaf if number is None else number

        names = (argument.name for argument in signature.rule.variant._schema.arguments)
        pairs = zip(names, signature.arguments, strict=True)
        return [map_leaves(lambda x, name=name: tracked(x, name in free), v) for name, v in pairs]  # type: ignore[misc]

    def keep_overlaps(self, signature: Signature) -> None:
        """Whether a write meets a read of its storage has been checked for these sizes alone."""
        written = [id(tensor) for tensor in tensors_in(signature.written())]
        pairs = [*zip(signature.tensors, self.views, strict=True)]
        for target, view in (pair for pair in pairs if id(pair[0].meta) in written):
            for other in (other for tensor, other in pairs if tensor.alias == target.alias):
                if other != view:
                    map_leaves(pinned, [each[1:4] for each in (view, other)])


def _with_numbers(view: ViewRequest, numbers: Iterator[Any]) -> ViewRequest:
    def take(like: Shape) -> Shape:
        return (*itertools.islice(numbers, len(like)),)

    offset, sizes, strides = next(numbers), take(view.sizes), take(view.strides)
    buffer = view.buffer._replace(shape=take(view.buffer.shape))
    return view._replace(offset=offset, sizes=sizes, strides=strides, buffer=buffer)


def locate(view: ViewRequest) -> Located:
    # The stride of a dimension of size 1 moves nothing, but may decide the layout of a result.
    pairs = [*zip(view.sizes, view.strides, strict=True)]
    others = [x for size, stride in pairs if size != 1 for x in (stride, size * stride)]
    for stride in (stride for size, stride in pairs if size == 1):
        if stride != one_of(others, value_of(stride)):
            raise AssertionError("a stride differs from itself")
    return views.describe(view)


def one_of(candidates: Sequence[Any], value: int) -> Any:
    """The first with this value, or else the value itself."""
    return next((each for each in candidates if value_of(each) == value), value)
