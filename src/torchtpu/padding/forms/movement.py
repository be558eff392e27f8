"""Ops that copy elements without computing on them."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchtpu.ops import extents
from torchtpu.ops.extents import Dim
from torchtpu.ops.table import aten
from torchtpu.padding.buckets import bucket, in_whole_tiles
from torchtpu.padding.form import Form, Layouts, aligned, axes, form_of


def _joined(sizes: Sequence[int], layouts: Layouts) -> Dim:
    """A cache that grows keeps its bound for as long as it fits."""
    pieces = [layouts["piece", number] for number in range(len(sizes))]
    longest = max(map(extents.length_of, filter(extents.is_padded, pieces)), default=0)
    total = sum(sizes)
    return extents.padded(total, longest if total <= longest or not longest else bucket(total))


@form_of(aten.cat)
def cat(form: Form, tensors: Sequence[Tensor], dim: int) -> None:
    pieces = [tensor for tensor in tensors if tensor.numel()]
    if not pieces:
        return
    labels = axes(pieces[0])
    for number, piece in enumerate(pieces):
        labels[dim] = ("piece", number)
        form.label(piece, labels.copy())
        form.compact.add(labels[dim])
    labels[dim] = "joined"
    form.derived["joined"] = functools.partial(_joined, [piece.shape[dim] for piece in pieces])
    form.results = [labels]


@form_of(aten.stack)
def stack(form: Form, tensors: Sequence[Tensor], dim: int) -> None:
    labels = axes(tensors[0])
    for tensor in tensors:
        form.label(tensor, labels.copy())
    labels.insert(dim % (len(labels) + 1), None)
    form.results = [labels]


def _extended(dim: int, total: int, layouts: Layouts) -> Dim:
    """Beyond a bucket it leaves room, so that the bucket's largest size is no special case."""
    if extents.is_padded(layouts["added", dim]):  # Then the total may well be fixed.
        return layouts["total", dim]
    bound = extents.length_of(layouts[dim]) * extents.is_padded(layouts[dim])
    added = total - extents.size_of(layouts[dim])
    if added > 0 and bound == bucket(bound, is_batch=True):
        bound += in_whole_tiles(added)
    return extents.padded(total, bucket(total) if 0 < bound < total else bound)


@form_of(aten.constant_pad_nd)
def constant_pad(form: Form, x: Tensor, pad: Sequence[int], _: Any) -> None:
    edges = [*zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False)]
    form.label(x, axes(x))
    form.results = [labels := axes(x)]
    for dim, low, high in edges:
        total = x.shape[dim] + low + high
        labels[dim] = ("extended", dim)
        # No tensor has these two labels. They only show whether their sizes vary.
        form.sizes.update({("added", dim): abs(high) + 2, ("total", dim): total})
        form.derived[labels[dim]] = functools.partial(_extended, dim, total)
        form.compact.add(dim)

    def up_to_bounds(layouts: Layouts) -> list[int]:
        amounts = []
        for dim, low, _ in edges:
            old = extents.length_of(layouts[dim]) if x.shape[dim] else 0
            amounts += [low, extents.length_of(layouts[labels[dim]]) - old - low]
        return amounts

    form.replaced["pad"] = up_to_bounds


@form_of(aten.flip)
def flip(form: Form, x: Tensor, dims: Sequence[int]) -> None:
    form.label(x, axes(x))
    form.compact.update(dim % max(x.dim(), 1) for dim in dims)
    form.results = [axes(x)]


@form_of(aten.tril, aten.triu)
def triangle(form: Form, x: Tensor, _: Any) -> None:
    flip(form, x, [-2, -1])


@form_of(aten.roll)
def roll(form: Form, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> None:
    form.results = [axes(x, dims or range(x.dim()))]
    form.label(x, form.results[0])


@form_of(aten.repeat)
def repeat(form: Form, x: Tensor, repeats: Sequence[int]) -> None:
    pairs = zip(aligned(axes(x), len(repeats)), repeats, strict=True)
    form.results = [[label if count == 1 else None for label, count in pairs]]
    form.label(x, form.results[0])
