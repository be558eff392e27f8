"""Reads and writes by index tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu.ops.table import Unsupported, aten
from torchtpu.padding.form import Form, Label, axes, form_of

Indices = Sequence[Tensor | None]


def _own(index: Tensor) -> list[Label]:
    return [("index", d) for d in range(-index.dim(), 0)]


def _swapped(x: Tensor, dim: int, labels: Sequence[Label]) -> list[Label]:
    if x.dim() == 0:
        raise Unsupported("it indexes a number")
    return [*range(dim % x.dim()), *labels, *range(dim % x.dim() + 1, x.dim())]


def _by_slices(form: Form, x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> list[Label]:
    """The labels of the slices that are selected."""
    selected = _swapped(x, dim, _own(index) or [None])
    form.label(x, axes(x))
    form.label(index, _own(index))
    form.index(index, x, dim, wraps)
    return selected


@form_of(aten.index_select)
def index_select(form: Form, x: Tensor, dim: int, index: Tensor) -> None:
    form.results = [_by_slices(form, x, dim, index)]


@form_of(aten.embedding)
def embedding(form: Form, weight: Tensor, index: Tensor, *_: Any) -> None:
    form.results = [_by_slices(form, weight, 0, index)]


@form_of(aten.embedding_dense_backward)
def embedding_backward(form: Form, grad: Tensor, index: Tensor, rows: int, *_: Any) -> None:
    form.label(grad, [*_own(index), None], 0)
    form.label(index, _own(index), rows)


@form_of(aten.index_add, aten.index_copy, aten.index_reduce)
def index_write(
    form: Form, x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any
) -> None:
    form.label(source, _by_slices(form, x, dim, index))
    form.results = [axes(x)]


@form_of(aten.index_fill)
def index_fill(form: Form, x: Tensor, dim: int, index: Tensor, _: Any) -> None:
    _by_slices(form, x, dim, index, wraps=True)
    form.results = [axes(x)]


def _by_elements(form: Form, x: Tensor, dim: int, index: Tensor, source: Any = None) -> list[Label]:
    """The index may be smaller than the others, and then neither side is padded there."""
    if not index.dim() == x.dim() > 0:
        raise Unsupported("it indexes a number")
    dim %= x.dim()
    own, others = _swapped(x, dim, ["index"]), axes(x)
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


@form_of(aten.gather)
def gather(form: Form, x: Tensor, dim: int, index: Tensor, **_: Any) -> None:
    form.results = [_by_elements(form, x, dim, index)]


@form_of(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def scatter(
    form: Form, x: Tensor, dim: int, index: Tensor, source: Any, *_: Any, **__: Any
) -> None:
    _by_elements(form, x, dim, index, source)


def _advanced(form: Form, x: Tensor, indices: Indices) -> list[Label]:
    """The labels of what is selected. Indices that are not neighbours move to the front."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    form.label(x, axes(x))
    for dim, index in given.items():
        form.label(index, _own(index))
        form.index(index, x, dim, wraps=True)
    others = [dim for dim in range(x.dim()) if dim not in given]
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0
    return [*others[:at], *max(map(_own, given.values()), key=len), *others[at:]]


@form_of(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(form: Form, x: Tensor, indices: Indices) -> None:
    form.results = [_advanced(form, x, indices)]


@form_of(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl.default)
def index_put(form: Form, x: Tensor, indices: Indices, values: Tensor, *_: Any) -> None:
    form.results = [axes(x)]
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype == torch.bool:  # Then it is the only index.
            form.label(x, axes(x))
            form.label(mask, range(dim, dim + mask.dim()))
            return
    form.label(values, _advanced(form, x, indices))
