"""Plans an op on padded buffers. One plan serves all sizes within the bounds."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jax import Array

from torchtpu.graph import saved_plans, tracing, views
from torchtpu.graph.rules import split_arguments
from torchtpu.graph.signature import Signature
from torchtpu.graph.views import Access, Geometry, abstract, reinterpret, retyped_shape
from torchtpu.native import core
from torchtpu.native.protocol import (
    BufferType,
    Pad,
    Padding,
    PlanRequest,
    Precision,
    Record,
    Shape,
    TensorNumber,
)
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.padding import Form, padding_rule_for
from torchtpu.ops.kit.table import Unsupported
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.shapes import buckets, calls, choosing, recipe
from torchtpu.shapes.calls import Sized, TrackedCall, one_of
from torchtpu.shapes.choosing import Argument, Choice, ChooseBound
from torchtpu.shapes.formulas import Notes, pinned, value_of
from torchtpu.shapes.places import Place, is_parameter
from torchtpu.shapes.recipe import Recipe

# Sizes and indices are int32. Several short dimensions, all padded, can multiply a tensor's size.
_MOST_ELEMENTS, _MOST_WASTE, _NEGLIGIBLE_ELEMENTS = 2**31 - 1, 64, 2**24


def has_padding(signature: Signature) -> bool:
    return any(tensor.access.bounds for tensor in signature.tensors)


def plan(signature: Signature, request: PlanRequest, place: Place | None) -> Record | Pad | None:
    """None when nothing is padded. Raises when the op must run at its exact shapes."""
    if request.padding is Padding.DROP or not (place or has_padding(signature)):
        return None
    if padding_rule_for(signature.rule.op) is None:
        raise Unsupported("it has no rule for padding")
    choose_bound = place.bound_of if place else lambda _: 0

    def with_bounds(accesses: Sequence[Access]) -> list[Sequence[int]]:
        return [
            place.bounds_of_buffer(number, given.tensor, access)
            if place
            else access.bounds or [0] * len(access.buffer.shape)
            for number, (given, access) in enumerate(zip(signature.tensors, accesses, strict=True))
        ]

    accesses = [tensor.access for tensor in signature.tensors]
    bounds = with_bounds(accesses)
    if uploads := _uploads_to_pad(signature, bounds):
        return _padding_of(uploads, TrackedCall(request), with_bounds)
    laid_out = lay_out(signature, signature.arguments, accesses, bounds, choose_bound)
    if laid_out is None:
        return None
    if laid_out.choice.crops:
        record = record_for(signature, laid_out, request.precision)
        return dataclasses.replace(record, exact_because="it has no rule for one of its dimensions")

    call = TrackedCall(request)
    call.keep_overlaps(signature)
    located = [*map(calls.locate, call.views)]
    accesses = [each.access for each in located]
    given = call.arguments(signature, laid_out.form.replaced)
    tracked = lay_out(signature, given, accesses, with_bounds(accesses), choose_bound)
    assert tracked
    record = record_for(signature, tracked, request.precision)
    starts = [start for each in located for start in each.starts]
    return with_formula(dataclasses.replace(record, words=[*starts, *record.words]), call.notes)


def _uploads_to_pad(signature: Signature, bounds: Sequence[Sequence[int]]) -> list[int]:
    """Padding them on the host needs no program for their exact shapes."""
    return [
        number
        for number, (given, own) in enumerate(zip(signature.tensors, bounds, strict=True))
        if given.alias == number
        and any(own)
        and (*own,) != given.access.bounds
        and core().is_upload(given.tensor)
    ]


def _padding_of(
    uploads: Sequence[int],
    call: TrackedCall,
    with_bounds: Callable[[Sequence[Access]], list[Sequence[int]]],
) -> Pad:
    accesses = [views.describe(view).access for view in call.views]
    bounds = with_bounds(accesses)
    map_leaves(pinned, [call.are_uploads[number] for number in uploads])
    return padding_to({number: bounds[number] for number in uploads}, call)


def padding_to(bounds: Mapping[int, Sequence[int]], call: TrackedCall) -> Pad:
    """By the number of each tensor. It holds while the other axes keep their sizes."""
    for number, own in bounds.items():
        for size, bound in zip(call.views[number].buffer.shape, own, strict=True):
            if size > (bound or int(size)):
                raise Unsupported("a size is above its bound")
    return Pad([(n, (*map(int, own),)) for n, own in bounds.items()], call.notes.formula())


def with_formula(record: Record, notes: Notes) -> Record:
    """From a plan that has tracked numbers."""
    created = typing.cast(Sequence[Geometry], record.created)
    shapes = [(g.sizes, g.strides) for g in created], [t.shape for t in record.output_types]
    words = record.words if record.step else []
    return dataclasses.replace(
        record,
        formula=notes.formula(leaves([words, shapes])),
        words=map_leaves(value_of, words),
        created=[Geometry(*map_leaves(value_of, (*g,))) for g in created],
        output_types=[BufferType(*map_leaves(value_of, (*t,))) for t in record.output_types],
    )


class LaidOut(NamedTuple):
    form: Form
    choice: Choice


def lay_out(
    signature: Signature,
    given: Sequence[Any],
    accesses: Sequence[Access],
    bounds: Sequence[Sequence[int]],
    choose_bound: ChooseBound,
    is_in_graph: bool = False,
) -> LaidOut | None:
    """`given` and `accesses` are the signature's, but may have tracked numbers."""
    rule, tensors = signature.rule, signature.tensors
    fill_in = padding_rule_for(rule.op)
    if fill_in is None:
        raise Unsupported("it has no rule for padding")
    _ = signature.inferred  # Rules take the call to be a valid one.
    written = [id(tensor) for tensor in tensors_in(signature.written())]
    targets = [tensor.alias for tensor in tensors if id(tensor.meta) in written]
    if len(set(targets)) < len(targets):
        raise Unsupported("it writes one storage through two views")
    arguments = {
        id(meta): Argument(
            Sized(meta, access.view.sizes),
            access,
            own,
            is_written=id(meta) in written,
            is_parameter=is_parameter(tensor),
            may_be_ids=not (is_in_graph or meta.is_floating_point() or meta.is_complex()),
        )
        for (meta, _, _, tensor), access, own in zip(tensors, accesses, bounds, strict=True)
    }
    given = map_leaves(lambda x: arguments[id(x)].meta if id(x) in arguments else x, given)
    form = Form(buckets.after_growth)
    args, kwargs = split_arguments(rule.op, rule.arguments(given))
    fill_in(form, *args, **kwargs)
    if rule.is_out:
        for position, out in enumerate(tensors_in([given[i] for i in rule.targets])):
            form.label(out, form.results[min(position, len(form.results) - 1)])
    choice = choosing.choose(form, [*arguments.values()], choose_bound)
    if choice is None:
        return None
    for access in accesses:  # An exact axis is in the program's types, even if the op pads it.
        axes = itertools.zip_longest(() if access.is_blank else access.buffer.shape, access.bounds)
        map_leaves(pinned, [size for size, bound in axes if not bound])
    sizes = [size for access in accesses for size in access.view.sizes]
    _keep_order([x for x in leaves(given) if isinstance(x, int)], sizes + choice.recipe.sizes())
    return LaidOut(form, choice)


def _keep_order(integers: Sequence[int], sizes: Sequence[int]) -> None:
    """The meta kernel has compared them, as it does `k` with a length, for these sizes alone."""
    for integer, size in itertools.product([n for n in integers if n > 1], sizes):
        _ = size < integer, size == integer


def record_for(signature: Signature, laid_out: LaidOut, precision: Precision) -> Record:
    """Its sizes are tracked if the layouts' are."""
    form, choice = laid_out
    chosen, inferred = choice.recipe.untracked(), signature.inferred
    results = leaves(inferred)
    shapes = [
        _padded_like(Geometry.of(result), chosen.result_dims(position, result.shape, False))
        if torch.is_tensor(result)
        else None
        for position, result in enumerate(results)
    ]
    geometries = [
        _padded_like(tensor.access.view, layout.dims)
        for tensor, layout in zip(signature.tensors, chosen.arguments, strict=True)
    ]
    replaced = {
        name: map_leaves(pinned, new(choice.layouts)) for name, new in form.replaced.items()
    }
    padded = signature.with_views(geometries, replaced)
    types = [tensor.access.stored for tensor in signature.tensors]
    blanks = [tensor.access.is_blank for tensor in signature.tensors]
    inputs = [None if is_blank else t for t, is_blank in zip(types, blanks, strict=True)]
    key = digest(padded.description, chosen, shapes, inputs)

    buffers = _PaddedBuffers(signature, chosen, key)
    padded.forget_tensors()

    def trace() -> Record:
        remaining = iter(shapes)
        outputs = map_leaves(lambda x: g.meta() if (g := next(remaining)) else x, inferred)
        return tracing.trace(padded, outputs, buffers, precision, check_finite=False)

    template = saved_plans.plan_for(digest(key, precision), trace)
    return _with_true_sizes(template, signature, choice.recipe, results)


def _padded_like(view: Geometry, dims: Sequence[extents.Dim]) -> Geometry:
    """Dense, with the dimensions in the view's order."""
    sizes = tuple(map(extents.length_of, dims))
    count = math.prod(sizes)
    if count > min(_MOST_ELEMENTS, max(_NEGLIGIBLE_ELEMENTS, _MOST_WASTE * math.prod(view.sizes))):
        raise Unsupported("a tensor would be too large with its padding")
    return Geometry.dense(view.dtype, sizes, view.order)


def _with_true_sizes(
    template: Record, signature: Signature, chosen: Recipe, inferred: Any
) -> Record:
    count = len(signature.tensors)
    types = {
        tensor.alias: tensor.access.written_type
        if _keeps_its_type(tensor.access, layout)
        else layout.written_type(tensor.meta.dtype)
        for tensor, layout in zip(signature.tensors, chosen.arguments, strict=True)
        if any(tensor.meta is target for target in tensors_in(signature.written()))
    }
    created = []
    returns = [item if isinstance(item, list) else [item] for item in template.returns]
    for position, result in enumerate(itertools.chain.from_iterable(returns)):
        if isinstance(result, TensorNumber) and result.tensor >= count:
            padded = typing.cast(Geometry, template.created[result.tensor - count])
            dims = chosen.result_dims(position, padded.sizes, True)
            sizes = tuple(map(extents.size_of, dims))
            geometry = Geometry.dense(padded.dtype, sizes, padded.order)
            if position < len(inferred) and torch.is_tensor(inferred[position]):
                exact = Geometry.of(torch.empty_like(inferred[position]))
                if (exact.sizes, exact.order) != (map_leaves(value_of, sizes), geometry.order):
                    raise Unsupported("padding changes a result's shape")
                known = *geometry.strides, math.prod(sizes)
                geometry = geometry._replace(strides=tuple(one_of(known, s) for s in exact.strides))
            created.append(geometry)
            factors = recipe.factors_of(dims, padded.order)
            types[result.tensor] = recipe.buffer_type(padded.dtype, factors)
    return dataclasses.replace(
        template,
        created=created,
        output_types=[types[tensor] for tensor in template.outputs],
        words=chosen.sizes(),
        is_padded=True,
    )


def _keeps_its_type(access: Access, layout: recipe.ArgumentLayout) -> bool:
    """Of a buffer that is written, in part, through a view of another type."""
    return access.is_retyped and layout.window is not None and not layout.replaces_buffer


class _PaddedBuffers(tracing.Buffers):
    def __init__(self, signature: Signature, chosen: Recipe, key: int) -> None:
        super().__init__(signature)
        self.description = [key]
        self.size_count = len(chosen.sizes())
        self._recipe = chosen

    def begin(self, signature: Signature, sizes: Sequence[Array], effects: context.Effects) -> None:
        self._recipe = self._recipe.with_sizes(sizes)
        pairs = zip(signature.tensors, self._recipe.arguments, strict=True)
        effects.dims = {id(tensor.meta): layout.dims for tensor, layout in pairs}
        effects.work_dims, effects.is_padded = self._recipe.work_dims, True

    def read(self, number: int, buffer: Array | None, starts: Sequence[Array]) -> Array:
        layout = self._recipe.arguments[number]
        x = layout.read(
            self._as_viewed(number, buffer), starts, jax_dtype(self.accesses[number].view.dtype)
        )
        return layout.masked(x)

    def write(
        self, number: int, buffer: Array | None, starts: Sequence[Array], value: Array
    ) -> tuple[Array, BufferType]:
        access, layout = self.accesses[number], self._recipe.arguments[number]
        new = layout.write(self._as_viewed(number, buffer), starts, value)
        if _keeps_its_type(access, layout):
            stored = abstract(access.written_type)
            return reinterpret(new, stored.dtype, stored.shape), access.written_type
        return new, BufferType(access.view.dtype, new.shape)

    def _as_viewed(self, number: int, buffer: Array | None) -> Array | None:
        access = self.accesses[number]
        if buffer is None or not access.is_retyped or not self._recipe.arguments[number].window:
            return buffer
        shape = retyped_shape(access.buffer, access.view.dtype)
        return reinterpret(buffer, jax_dtype(access.view.dtype), shape)

    def store(self, position: int, geometry: Geometry, value: Array) -> Array:
        shape: Shape = geometry.sizes
        return recipe.stored(value, self._recipe.result_dims(position, shape, True), geometry.order)
