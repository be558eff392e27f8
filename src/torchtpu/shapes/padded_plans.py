"""Plans an op on padded buffers. The plans for all sizes within the bounds share one step."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array

from torchtpu.graph import saved_plans, tracing
from torchtpu.graph.rules import split_arguments
from torchtpu.graph.signature import Signature
from torchtpu.graph.views import Access, Geometry, abstract, reinterpret, retyped_shape
from torchtpu.native import core
from torchtpu.native.protocol import (
    BufferType,
    Padding,
    Precision,
    Record,
    Retry,
    Shape,
    TensorNumber,
)
from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.padding import Form, padding_rule_for
from torchtpu.ops.kit.table import Unsupported
from torchtpu.ops.kit.trees import leaves, map_leaves, tensors_in
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.shapes import buckets, choosing, recipe
from torchtpu.shapes.choosing import Argument, Choice
from torchtpu.shapes.places import Place
from torchtpu.shapes.recipe import Recipe

# Sizes and indices are int32. Several short dimensions, all padded, can multiply a tensor's size.
_MOST_ELEMENTS, _MOST_WASTE, _NEGLIGIBLE_ELEMENTS = 2**31 - 1, 64, 2**24


def has_padding(signature: Signature) -> bool:
    return any(tensor.access.bounds for tensor in signature.tensors)


def plan(signature: Signature, precision: Precision, padding: Padding) -> Record | Retry | None:
    """None when nothing is padded. Raises when the op must run at its exact shapes."""
    if padding is Padding.DROP or (padding is Padding.KEEP and not has_padding(signature)):
        return None
    rule = signature.rule
    fill_in = padding_rule_for(rule.op)
    if fill_in is None:
        raise Unsupported("it has no rule for padding")
    inferred = signature.inferred  # Rules take the call to be a valid one.
    form = Form(buckets.after_growth)
    args, kwargs = split_arguments(rule.op, rule.arguments(signature.arguments))
    fill_in(form, *args, **kwargs)
    if rule.is_out:
        for position, out in enumerate(tensors_in([signature.arguments[i] for i in rule.targets])):
            form.label(out, form.results[min(position, len(form.results) - 1)])
    ranks = tuple(tensor.meta.dim() for tensor in signature.tensors)
    place = Place(rule.variant, ranks) if padding is Padding.SEEK else None
    arguments = _arguments(signature, place)
    if _pad_uploads(signature, arguments):
        return Retry()
    choice = choosing.choose(form, arguments, place.bound_of if place else lambda _: 0)
    if choice is None:
        return None
    if place:
        place.note_layouts([*choice.layouts.values(), *choice.recipe.stored_dims()])
    record = _plan_for(signature, inferred, form, choice, precision)
    return dataclasses.replace(record, is_provisional=bool(place and place.is_undecided))


def _arguments(signature: Signature, place: Place | None) -> list[Argument]:
    written = [id(tensor) for tensor in tensors_in(signature.written())]
    targets = [tensor.alias for tensor in signature.tensors if id(tensor.meta) in written]
    if len(set(targets)) < len(targets):
        raise Unsupported("it writes one storage through two views")
    arguments: list[Argument] = []
    for number, (meta_tensor, access, _, tensor) in enumerate(signature.tensors):
        base = tensor if tensor._base is None else tensor._base
        is_parameter = isinstance(base, torch.nn.Parameter)
        bounds = list(access.bounds or [0] * len(access.buffer.shape))
        if place and not is_parameter:
            bounds = place.bounds_of_buffer(number, tensor, access)
        is_written = id(meta_tensor) in written
        arguments.append(Argument(meta_tensor, access, bounds, is_written, is_parameter))
    return arguments


def _pad_uploads(signature: Signature, arguments: Sequence[Argument]) -> bool:
    """Padding them on the host needs no program for their exact shapes."""
    padded = [
        core().pad_on_host(given.tensor, argument.bounds, True)
        for number, (given, argument) in enumerate(zip(signature.tensors, arguments, strict=True))
        if given.alias == number
        and any(argument.bounds)
        and (*argument.bounds,) != given.access.bounds
    ]
    return any(padded)


def _plan_for(
    signature: Signature, inferred: Any, form: Form, choice: Choice, precision: Precision
) -> Record:
    chosen = choice.recipe
    results = leaves(inferred)
    shapes = [
        _padded_like(Geometry.of(result), chosen.result_dims(position, result.shape, False))
        if torch.is_tensor(result)
        else None
        for position, result in enumerate(results)
    ]
    views = [
        _padded_like(tensor.access.view, layout.dims)
        for tensor, layout in zip(signature.tensors, chosen.arguments, strict=True)
    ]
    replaced = {name: value(choice.layouts) for name, value in form.replaced.items()}
    padded = signature.with_views(views, replaced)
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
    return _with_true_sizes(template, signature, choice, results)


def _padded_like(view: Geometry, dims: Sequence[extents.Dim]) -> Geometry:
    """Dense, with the dimensions in the view's order."""
    sizes = tuple(map(extents.length_of, dims))
    count = math.prod(sizes)
    if count > min(_MOST_ELEMENTS, max(_NEGLIGIBLE_ELEMENTS, _MOST_WASTE * math.prod(view.sizes))):
        raise Unsupported("a tensor would be too large with its padding")
    return Geometry.dense(view.dtype, sizes, view.order)


def _with_true_sizes(
    template: Record, signature: Signature, choice: Choice, inferred: Any
) -> Record:
    chosen, count = choice.recipe, len(signature.tensors)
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
            sizes = tuple(int(extents.size_of(dim)) for dim in dims)
            geometry = Geometry.dense(padded.dtype, sizes, padded.order)
            if position < len(inferred) and torch.is_tensor(inferred[position]):
                exact = Geometry.of(torch.empty_like(inferred[position]))
                if (exact.sizes, exact.order) != (sizes, geometry.order):
                    raise Unsupported("padding changes a result's shape")
                geometry = exact
            created.append(geometry)
            factors = recipe.factors_of(dims, padded.order)
            types[result.tensor] = recipe.buffer_type(padded.dtype, factors)
    return dataclasses.replace(
        template,
        created=created,
        output_types=[types[tensor] for tensor in template.outputs],
        sizes=chosen.sizes(),
        is_padded=True,
        exact_because="it has no rule for one of its dimensions" if choice.crops else None,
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
