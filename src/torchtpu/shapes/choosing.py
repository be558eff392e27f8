"""Chooses a layout for each dimension of a call, from its buffers and its form."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchtpu.graph.views import Access, Axis, Geometry, retyped_shape
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.extents import Dim, Factor
from torchtpu.ops.kit.padding import Form, Label, Layouts, aligned
from torchtpu.ops.kit.table import Unsupported
from torchtpu.shapes import layouts
from torchtpu.shapes.buckets import bucket, has_batch
from torchtpu.shapes.layouts import Move
from torchtpu.shapes.recipe import ArgumentLayout, Recipe
from torchtpu.shapes.windows import AxisSlice, Window

# Starts are int32, with their padding too.
_LONGEST_AXIS = 2**30


class FreeSize(NamedTuple):
    """A size that no padded buffer decides."""

    # The same in each call from one place.
    name: Hashable
    size: int
    is_batch: bool = False
    # Whether it may be the length of a vector or a matrix.
    may_count_rows: bool = True
    # Whether it may be the length of the step's inputs, if it is equal to that.
    may_be_length: bool = True


# Gives the bound that the size should have, or 0.
ChooseBound = Callable[[FreeSize], int]


@dataclasses.dataclass
class Argument:
    meta: Any
    access: Access
    # What its buffer's axes should be padded to, which may be more than they are.
    bounds: Sequence[int]
    is_written: bool
    is_parameter: bool
    may_be_ids: bool


class Choice(NamedTuple):
    recipe: Recipe
    layouts: Layouts
    # Whether a padded dimension has to be made exact, which compiles for each of its sizes.
    crops: bool


def choose(form: Form, arguments: Sequence[Argument], choose_bound: ChooseBound) -> Choice | None:
    """None when nothing is padded."""
    if not form.indexings.keys() <= {id(argument.meta) for argument in arguments}:
        raise Unsupported("an index is on the host")
    windows = [_window(argument, number, choose_bound) for number, argument in enumerate(arguments)]
    found = [_dims_in_buffer(a.access, w) for a, w in zip(arguments, windows, strict=True)]
    labels = [_labels(form, argument.meta) for argument in arguments]
    chosen = _layouts_by_label(form, arguments, labels, found, choose_bound)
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
    argument_layouts = [
        _argument_layout(form, *parts, dims)
        for parts in zip(arguments, windows, labels, found, strict=True)
    ]
    results = [[chosen.get(label) for label in own] for own in form.results]
    work_dims = (
        None if form.work_dims is None else [chosen.get(label, ()) for label in form.work_dims]
    )
    moves = [move for layout in argument_layouts for move in layout.moves if move]
    crops = any(extents.is_padded(m.source) and not extents.is_padded(m.target) for m in moves)
    return Choice(Recipe(argument_layouts, results, work_dims), chosen, crops)


def _labels(form: Form, tensor: torch.Tensor) -> list[Label]:
    """A dimension of size 1 is broadcast, or is too short to pad."""
    labels = aligned(form.labels.get(id(tensor), ()), tensor.dim())
    return [None if size < 2 else label for label, size in zip(labels, tensor.shape, strict=True)]


def _window(argument: Argument, number: int, choose_bound: ChooseBound) -> Window | None:
    access = argument.access
    is_free = access.is_blank and not access.bounds
    if is_free and (access.is_empty or access.is_whole or not argument.is_written):
        return None
    # A pool of bytes may be viewed as another type, but then has no padding of its own.
    changes_bytes = access.is_retyped and (access.bounds or access.view.dtype == torch.bool)
    if access.box is None or changes_bytes or access.is_conj or access.is_neg:
        raise Unsupported("a view is not a plain slice of its storage")
    if any(axis.length > _LONGEST_AXIS for axis in access.box):
        raise Unsupported("its storage is too large")
    if argument.is_written and access.view.is_expanded:
        raise Unsupported("it writes through a view that has repeats")
    shape = retyped_shape(access.buffer, access.view.dtype)
    pairs = zip(shape, [0] * len(shape) if access.is_retyped else argument.bounds, strict=True)
    axes = tuple(factor for size, bound in pairs for factor in extents.padded(size, bound))
    frame = layouts.regroup(axes, [axis.length for axis in access.box])
    slices = (
        _slice(
            dim,
            axis,
            FreeSize(
                ("slice", number, at),
                axis.extent,
                may_count_rows=at == 0 and len(access.view.sizes) <= 2,
                may_be_length=extents.is_padded(dim) or not any(argument.bounds),
            ),
            choose_bound,
            argument.may_be_ids,
        )
        for at, (dim, axis) in enumerate(zip(frame, access.box, strict=True))
    )
    window = Window(axes, (*_split(list(slices), access.view, number, choose_bound),))
    if window.is_split and argument.is_written and not access.is_whole:
        raise Unsupported("it writes through a view that splits a padded dimension")
    return window


def _split(
    slices: Sequence[AxisSlice], view: Geometry, number: int, choose_bound: ChooseBound
) -> Iterator[AxisSlice]:
    """[batch * tokens] may have all its padding at the end, and be viewed as [batch, tokens]."""
    remaining = math.prod(view.buffer_type.shape)
    for at, piece in enumerate(slices):
        seen: Dim = ()
        for factor in piece.taken:
            remaining //= factor.count
            sizes = layouts.parts_of(factor, remaining, view.buffer_type.shape)
            free = (
                FreeSize(
                    ("split", number, at, len(sizes), part),
                    size,
                    is_batch=part == 0,
                    may_count_rows=False,
                )
                for part, size in enumerate(sizes)
            )
            dims = [extents.padded(part.size, choose_bound(part)) for part in free]
            is_uneven = factor.length % math.prod(sizes[1:])
            is_split = is_uneven or any(map(extents.is_padded, dims[1:]))
            seen += sum(dims, ()) if is_split else (factor,)
        yield piece if seen == piece.taken else piece._replace(split=Move(piece.taken, seen, False))


def _slice(
    dim: Dim, axis: Axis, extent: FreeSize, choose_bound: ChooseBound, may_be_ids: bool
) -> AxisSlice:
    length = extents.length_of(dim)
    if axis.extent == axis.length:
        return AxisSlice(length, dim)
    if len(dim) > 1:
        raise Unsupported("a view slices dimensions that were merged")
    # x[1:] changes bucket when x does.
    if extents.is_padded(dim) and 2 * axis.span > axis.length:
        bound = -(-length // axis.step)
        if may_be_ids:  # 129 ids give 128 and their targets.
            bound = min(bound, bucket(axis.extent, is_batch=True))
    else:
        bound = choose_bound(extent) if axis.extent > 1 else 0
    return AxisSlice(length, extents.padded(axis.extent, bound), axis.step, axis.span < axis.length)


def _dims_in_buffer(access: Access, window: Window | None) -> list[Dim | None]:
    """None for those that take no memory, or none yet."""
    view = access.view
    dims: list[Dim | None] = [None] * len(view.sizes)
    if window:
        taken = (factor for piece in window.slices for factor in piece.seen)
        ordered = layouts.regroup(taken, view.buffer_type.shape)
        for d, dim in zip(view.order, ordered, strict=True):
            dims[d] = dim
    return dims


class _OnDemand(dict[Label, Dim]):
    """A size that a rule never asks about is then no condition of the plan."""

    def __init__(self, layout_of: Callable[[Label], Dim]) -> None:
        self._layout_of = layout_of

    def __missing__(self, label: Label) -> Dim:
        return self.setdefault(label, self._layout_of(label))


def _layouts_by_label(
    form: Form,
    arguments: Sequence[Argument],
    labels: Sequence[Sequence[Label]],
    found: Sequence[Sequence[Dim | None]],
    choose_bound: ChooseBound,
) -> Layouts:
    sizes = dict(form.sizes)
    offers: dict[Label, list[Dim]] = collections.defaultdict(list)
    stay_exact = set()
    free = {label: FreeSize(("label", label), size) for label, size in sizes.items()}
    for argument, own, dims in zip(arguments, labels, found, strict=True):
        for d, (label, dim, size) in enumerate(zip(own, dims, argument.meta.shape, strict=True)):
            if label is None:
                continue
            if sizes.setdefault(label, size) != size:
                raise Unsupported("its arguments' sizes differ")
            offers[label] += [] if dim is None else [dim]
            if argument.is_parameter and argument.is_written:
                stay_exact.add(label)
            is_batch = d == 0 and has_batch(argument.meta.dtype, len(own))
            is_batch |= label in free and free[label].is_batch
            free[label] = FreeSize(("label", label), size, is_batch, d == 0 and len(own) <= 2)

    def layout_of(label: Label) -> Dim:
        size = sizes.get(label, 1)
        if label in stay_exact or size < 2:
            dim = extents.exact(size)
        elif offers[label]:
            dim = max(offers[label], key=lambda offer: (extents.is_padded(offer), len(offer)))
        else:
            dim = extents.padded(size, choose_bound(free[label]))
        is_merged = label in form.compact and len(dim) > 1
        return (Factor(extents.length_of(dim), extents.Size(size)),) if is_merged else dim

    chosen = _OnDemand(layout_of)
    used = {*itertools.chain(*labels, *form.results, form.work_dims or ())}
    chosen |= {x: layout_of(x) for x in sizes if x in used and x not in form.derived}
    for label, derive in form.derived.items():
        chosen[label] = derive(chosen)
        if sizes.get(label, size := extents.size_of(chosen[label])) != size:
            raise Unsupported("its arguments' sizes differ")
    return chosen


def _argument_layout(
    form: Form,
    argument: Argument,
    window: Window | None,
    labels: Sequence[Label],
    found: Sequence[Dim | None],
    all_dims: dict[int, list[Dim]],
) -> ArgumentLayout:
    key, access = id(argument.meta), argument.access
    dims = all_dims[key]
    pairs = list(zip(found, dims, strict=True))
    moves = [None if old is None else Move.between(old, new) for old, new in pairs]
    changes_layout = any(old and old != new for old, new in pairs) or (window and window.is_split)
    replaces_buffer = argument.is_written and access.is_whole and bool(changes_layout)
    layout = ArgumentLayout(window, access.view.order, moves, dims, replaces_buffer)
    if key in form.fills:
        value, over = form.fills[key]
        layout = layout._replace(fill=(value, [d for d, x in enumerate(labels) if x in over]))
    if key in form.indexings:
        into, dim, wraps = form.indexings[key]
        layout = layout._replace(indexes=(all_dims[id(into)][dim], wraps))
    return layout
