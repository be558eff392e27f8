"""Ops that combine elements along dimensions. Padding there reads as a neutral value."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtpu.ops.numerics import Scalar
from torchtpu.ops.table import Op, Unsupported, aten
from torchtpu.padding.form import Form, axes, form_of


def _lowest(x: Tensor) -> Scalar:
    if x.dtype == torch.bool:
        return False
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def _highest(x: Tensor) -> Scalar:
    if x.dtype == torch.bool:
        return True
    return math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max


def _covered(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim
    return [d % x.dim() for d in dims] if dims and x.dim() else [*range(x.dim())]


def _reduce(form: Form, x: Tensor, dim: Any, keepdim: bool, neutral: Scalar) -> None:
    covered = _covered(x, dim)
    form.label(x, axes(x), neutral, over=covered)
    form.frame = axes(x)
    form.results = [[label for label in axes(x, covered) if keepdim or label is not None]]


def _register(neutral: Callable[[Tensor], Scalar], *ops: Op) -> None:
    @form_of(*ops)
    def reduction(form: Form, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> None:
        _reduce(form, x, dim, keepdim, neutral(x))


def _register_logical(neutral: bool, op: Op) -> None:
    @form_of(op)
    def reduction(form: Form, x: Tensor, dim: Any = None, keepdim: bool = False) -> None:
        if dim == []:
            raise Unsupported("it reduces no dimension")
        _reduce(form, x, dim, keepdim, neutral)


def _register_position(neutral: Callable[[Tensor], Scalar], *ops: Op) -> None:
    """Of equal elements the first wins, and padding comes last."""

    @form_of(*ops)
    def position(form: Form, x: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
        _reduce(form, x, dim, keepdim, neutral(x))
        form.compact.update(_covered(x, dim))
        if dim is None:  # The result counts through all dimensions.
            form.label(x, axes(x, range(1, x.dim())), neutral(x))


_register(lambda _: 0, aten.sum, aten.mean, aten.nansum)
_register(lambda _: 1, aten.prod)
_register(_lowest, aten.amax, aten.max.default)
_register(_highest, aten.amin, aten.min.default)
_register_logical(True, aten.all)
_register_logical(False, aten.any)
_register_position(_lowest, aten.argmax, aten.max.dim)
_register_position(_highest, aten.argmin, aten.min.dim)


@form_of(aten.var.correction, aten.std.correction, aten.var_mean, aten.std_mean)
def spread(form: Form, x: Tensor, dim: Any, *, keepdim: bool, **_: Any) -> None:
    _reduce(form, x, dim, keepdim, None)


@form_of(aten.linalg_vector_norm)
def vector_norm(form: Form, x: Tensor, ord: float, dim: Any, keepdim: bool, **_: Any) -> None:
    _reduce(form, x, dim, keepdim, math.inf if ord < 0 else 0)


def _along(form: Form, dim: int, neutral: Scalar, *tensors: Tensor) -> None:
    for tensor in tensors:
        form.label(tensor, axes(tensor), neutral, over=_covered(tensor, dim))
    form.results = [axes(tensors[0])]


@form_of(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(form: Form, x: Tensor, dim: int, *_: Any) -> None:
    if not x.is_floating_point():
        raise Unsupported("integers have no infinity")
    _along(form, dim, -math.inf, x)


@form_of(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward(form: Form, grad: Tensor, y: Tensor, dim: int, _: Any) -> None:
    _along(form, dim, 0, grad, y)


@form_of(aten.cumsum, aten.cumprod, aten.logcumsumexp, aten._logcumsumexp, aten.cummax, aten.cummin)
def running(form: Form, x: Tensor, dim: int, **_: Any) -> None:
    _along(form, dim, 0, x)
    form.compact.update(_covered(x, dim))


def _across(form: Form, x: Tensor, dim: int) -> None:
    form.label(x, axes(x, [dim]))
    form.results = [axes(x, [dim])]


@form_of(aten.sort)
def sort(form: Form, x: Tensor, dim: int, *_: Any, **__: Any) -> None:
    _across(form, x, dim)


@form_of(aten.topk)
def topk(form: Form, x: Tensor, k: int, dim: int, *_: Any) -> None:
    _across(form, x, dim)
