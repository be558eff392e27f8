"""Chooses a layout for each dimension of a call, from its buffers and its form."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from torchtpu.graph.views import Access, Axis
from torchtpu.ops import extents
from torchtpu.ops.extents import Dim, Factor
from torchtpu.ops.table import Unsupported
from torchtpu.padding import layouts
from torchtpu.padding.form import Form, Label, Layouts, aligned
from torchtpu.padding.layouts import Move
from torchtpu.padding.recipe import Passage, Recipe
from torchtpu.padding.windows import Cut, Window

# From a name for a size that nothing else decides, the size, and whether it is a batch's, to the
# bound that it should have, or 0.
Wish = Callable[[Hashable, int, bool], int]
# Starts are int32, with their padding too.
_LONGEST_AXIS = 2**30


@dataclasses.dataclass
class Argument:
    meta: torch.Tensor
    access: Access
    # What its buffer's axes should be padded to, which may be more than they are.
    bounds: Sequence[int]
    is_written: bool
    is_parameter: bool


class Choice(NamedTuple):
    recipe: Recipe
    layouts: Layouts
    # Whether a padded dimension has to be made exact, which compiles for each of its sizes.
    crops: bool


def choose(form: Form, arguments: Sequence[Argument], wish: Wish) -> Choice | None:
    """None when nothing is padded."""
    if not form.indexings.keys() <= {id(argument.meta) for argument in arguments}:
        raise Unsupported("an index is on the host")
    windows = [_window(argument, number, wish) for number, argument in enumerate(arguments)]
    found = [_dims_in_buffer(a.access, w) for a, w in zip(arguments, windows, strict=True)]
    labels = [_labels(form, argument.meta) for argument in arguments]
    chosen = _tie(form, arguments, labels, found, wish)
    reads_padding = any(argument.access.bounds for argument in arguments)
    if not reads_padding and not any(map(extents.is_padded, chosen.values())):
        return None

    dims = {
        id(argument.meta): [
            extents.exact(size) if label is None else chosen[label]
            for label, size in zip(own, argument.meta.shape, strict=True)
        ]
        for argument, own in zip(arguments, labels, strict=True)
    }
    passages = [
        _passage(form, *parts, dims)
        for parts in zip(arguments, windows, labels, found, strict=True)
    ]
    results = [[chosen.get(label) for label in own] for own in form.results]
    frame = None if form.frame is None else [chosen.get(label, ()) for label in form.frame]
    moves = [move for passage in passages for move in passage.moves if move]
    crops = any(extents.is_padded(m.source) and not extents.is_padded(m.target) for m in moves)
    return Choice(Recipe(passages, results, frame), chosen, crops)


def _labels(form: Form, tensor: torch.Tensor) -> list[Label]:
    """A dimension of size 1 is broadcast, or is too short to pad."""
    labels = aligned(form.labels.get(id(tensor), ()), tensor.dim())
    return [None if size < 2 else label for label, size in zip(labels, tensor.shape, strict=True)]


def _window(argument: Argument, number: int, wish: Wish) -> Window | None:
    access = argument.access
    if access.is_blank and (access.is_empty or access.is_whole or not argument.is_written):
        return None
    is_plain = access.view.dtype == access.buffer.dtype and not (access.is_conj or access.is_neg)
    if access.box is None or not is_plain:
        raise Unsupported("a view is not a plain slice of its storage")
    if any(axis.length > _LONGEST_AXIS for axis in access.box):
        raise Unsupported("its storage is too large")
    if argument.is_written and (access.view.is_expanded or any(a.step > 1 for a in access.box)):
        raise Unsupported("it writes through a view that has gaps or repeats")
    pairs = zip(access.buffer.shape, argument.bounds, strict=True)
    axes = tuple(factor for size, bound in pairs for factor in extents.padded(size, bound))
    frame = layouts.regroup(axes, [axis.length for axis in access.box])
    cuts = (
        _cut(dim, axis, lambda size, at=at: wish(("cut", number, at), size, False))  # type: ignore[misc]
        for at, (dim, axis) in enumerate(zip(frame, access.box, strict=True))
    )
    return Window(axes, tuple(cuts))


def _cut(dim: Dim, axis: Axis, wish: Callable[[int], int]) -> Cut:
    length = extents.length_of(dim)
    if axis.extent == axis.length:
        return Cut(length, dim)
    if len(dim) > 1:
        raise Unsupported("a view slices dimensions that were merged")
    # x[1:] changes bucket when x does.
    if extents.is_padded(dim) and 2 * axis.span > axis.length:
        bound = -(-length // axis.step)
    else:
        bound = wish(axis.extent) if axis.extent > 1 else 0
    return Cut(length, extents.padded(axis.extent, bound), axis.step, axis.span < axis.length)


def _dims_in_buffer(access: Access, window: Window | None) -> list[Dim | None]:
    """None for those that take no memory, or none yet."""
    view = access.view
    dims: list[Dim | None] = [None] * len(view.sizes)
    if window:
        taken = (factor for cut in window.cuts for factor in cut.taken)
        ordered = layouts.regroup(taken, view.buffer_type.shape)
        for d, dim in zip(view.order, ordered, strict=True):
            dims[d] = dim
    return dims


def _tie(
    form: Form,
    arguments: Sequence[Argument],
    labels: Sequence[Sequence[Label]],
    found: Sequence[Sequence[Dim | None]],
    wish: Wish,
) -> Layouts:
    sizes = dict(form.sizes)
    offers: dict[Label, list[Dim]] = collections.defaultdict(list)
    stay_exact, batches = set(), set()
    for argument, own, dims in zip(arguments, labels, found, strict=True):
        for d, (label, dim, size) in enumerate(zip(own, dims, argument.meta.shape, strict=True)):
            if label is None:
                continue
            if sizes.setdefault(label, size) != size:
                raise Unsupported("its arguments' sizes differ")
            offers[label] += [] if dim is None else [dim]
            if argument.is_parameter and argument.is_written:
                stay_exact.add(label)
            if d == 0 and len(own) > 1:
                batches.add(label)

    chosen: dict[Label, Dim] = collections.defaultdict(tuple)
    for label, size in sizes.items():
        if label in form.derived:
            continue
        if label in stay_exact or size < 2:
            dim = extents.exact(size)
        elif offers[label]:
            dim = max(offers[label], key=lambda offer: (extents.is_padded(offer), len(offer)))
        else:
            dim = extents.padded(size, wish(("label", label), size, label in batches))
        if label in form.compact and len(dim) > 1:
            dim = (Factor(extents.length_of(dim), extents.Size(size)),)
        chosen[label] = dim
    for label, derive in form.derived.items():
        chosen[label] = derive(chosen)
        if sizes.get(label, size := extents.size_of(chosen[label])) != size:
            raise Unsupported("its arguments' sizes differ")
    return chosen


def _passage(
    form: Form,
    argument: Argument,
    window: Window | None,
    labels: Sequence[Label],
    found: Sequence[Dim | None],
    all_dims: dict[int, list[Dim]],
) -> Passage:
    key, access = id(argument.meta), argument.access
    dims = all_dims[key]
    pairs = list(zip(found, dims, strict=True))
    moves = [None if old is None else Move.between(old, new) for old, new in pairs]
    relays = argument.is_written and access.is_whole and any(old and old != n for old, n in pairs)
    passage = Passage(window, access.view.order, moves, dims, relays)
    if key in form.fills:
        value, over = form.fills[key]
        passage = passage._replace(fill=(value, [d for d, x in enumerate(labels) if x in over]))
    if key in form.indexings:
        into, dim, wraps = form.indexings[key]
        passage = passage._replace(indexes=(all_dims[id(into)][dim], wraps))
    return passage
