"""Reads and writes along one dimension, by whole slices or by single elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.arithmetic import scaled
from torchtpu.ops.kit import context
from torchtpu.ops.kit.indices import (
    Key,
    checked,
    combined,
    pad_by_slices,
    slices,
    swapped,
    taken,
)
from torchtpu.ops.kit.numerics import (
    Scalar,
    axis_of,
    cast,
    is_complex,
    is_exact,
    math_dtype,
    widen,
)
from torchtpu.ops.kit.padding import (
    Form,
    Label,
    axes,
    padding_rule,
)
from torchtpu.ops.kit.table import Unsupported, aten, lowering, require

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


@lowering(aten.index_select)
def index_select(x: Array, dim: int, index: Array) -> Array:
    return taken(jnp.atleast_1d(x), slices(jnp.atleast_1d(x), dim, index.ravel()))


@padding_rule(aten.index_select)
def _pad_index_select(form: Form, x: torch.Tensor, dim: int, index: torch.Tensor) -> None:
    form.results = [pad_by_slices(form, x, dim, index)]


def elements(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The key of single elements, as `gather` and `scatter` address them."""
    axis, strides = axis_of(x, dim), context.argument(2).stride()
    # An index that is expanded over whole rows moves them in one piece.
    while (
        axis < (last := index.ndim - 1)
        and strides[last] == 0
        and index.shape[last] == x.shape[last]
    ):
        index = index[..., 0]
    key = list(jnp.indices(index.shape, np.int32, sparse=True))
    key[axis] = checked(index, x.shape[axis])
    return tuple(key)


def _pad_by_elements(
    form: Form, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any = None
) -> list[Label]:
    """The index may be smaller than the others, and then neither side is padded there."""
    if not index.dim() == x.dim() > 0:
        raise Unsupported("it indexes a number")
    dim %= x.dim()
    own, others = swapped(x, dim, ["index"]), axes(x)
    for d, size in enumerate(index.shape):
        differs = torch.is_tensor(source) and source.shape[d] != size
        if d == dim:
            own[d] = None if differs else own[d]
        elif differs or x.shape[d] != size:
            own[d] = others[d] = None
    form.label(x, others)
    form.label(index, own)
    form.label(source, own)
    form.index(index, x, dim)
    form.results = [others]
    return own


@lowering(aten.gather)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return taken(x, elements(x, dim, index))


@padding_rule(aten.gather)
def _pad_gather(form: Form, x: torch.Tensor, dim: int, index: torch.Tensor, **_: Any) -> None:
    form.results = [_pad_by_elements(form, x, dim, index)]


def _reduced(x: Array, key: Key, source: Array, reduce: str, include_self: bool) -> Array:
    require(
        reduce in _REDUCTIONS,
        f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}",
    )
    method = _REDUCTIONS[reduce]
    require(method in ("add", "multiply") or not is_complex(x.dtype), "Complex has no order")
    if not include_self:  # Any of an element's sources is neutral for a minimum or a maximum.
        x = combined(x, key, {"add": 0, "multiply": 1}.get(method, source), "set")
    x = combined(x, key, source, method)
    if reduce != "mean":
        return x
    counts = jnp.full(x.shape, int(include_self), np.int32).at[key].add(1, mode="drop")
    counts = jnp.maximum(counts, 1)
    return x // counts if is_exact(x.dtype) else widen(x) / cast(counts, math_dtype(x.dtype))


def _by_element(x: Array, dim: int, index: Array, source: Scalar) -> tuple[Array, Key, Array]:
    x, index, source = *jnp.atleast_1d(x, index), cast(source, x.dtype)
    source = source[tuple(slice(length) for length in index.shape[: source.ndim])]
    return x, elements(x, dim, index), source


def _by_slice(
    x: Array, dim: int, index: Array, source: Array, **options: Any
) -> tuple[Array, Key, Array]:
    x = jnp.atleast_1d(x)
    return x, slices(x, dim, index.ravel(), **options), source


@lowering(aten.scatter, in_range=["value"])
def scatter(x: Array, dim: int, index: Array, source: Scalar, reduce: str = "set") -> Array:
    if index.size == 0:
        return x
    return combined(*_by_element(x, dim, index, source), reduce).reshape(x.shape)


@lowering(aten.scatter_add)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, "add")


@lowering(aten.scatter_reduce)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    if index.size == 0:
        return x
    return _reduced(*_by_element(x, dim, index, source), reduce, include_self).reshape(x.shape)


@padding_rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def _pad_scatter(
    form: Form, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, *_: Any, **__: Any
) -> None:
    _pad_by_elements(form, x, dim, index, source)


@lowering(aten.index_reduce)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    return _reduced(*_by_slice(x, dim, index, source), reduce, include_self).reshape(x.shape)


@lowering(aten.index_copy)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return combined(*_by_slice(x, dim, index, source), "set").reshape(x.shape)


@lowering(aten.index_add, special_values={"alpha": [1]})
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array:
    source = scaled(widen(source), alpha)
    return combined(*_by_slice(x, dim, index, source), "add").reshape(x.shape)


@padding_rule(aten.index_add, aten.index_copy, aten.index_reduce)
def _pad_index_write(
    form: Form,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    form.label(source, pad_by_slices(form, x, dim, index))
    form.results = [axes(x)]


@lowering(aten.index_fill, in_range=["value"])
def index_fill(x: Array, dim: int, index: Array, value: Scalar) -> Array:
    return combined(*_by_slice(x, dim, index, value, wraps=True), "set").reshape(x.shape)


@padding_rule(aten.index_fill)
def _pad_index_fill(form: Form, x: torch.Tensor, dim: int, index: torch.Tensor, _: Any) -> None:
    pad_by_slices(form, x, dim, index, wraps=True)
    form.results = [axes(x)]
