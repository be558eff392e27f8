"""Ops whose elements do not meet, and the losses that only sum such elements."""

import math
from typing import Any

from torch import Tensor

from torchtpu.graph.rules import tensors_in
from torchtpu.ops.table import Unsupported, aten
from torchtpu.padding.form import Form, axes, form_of

_LOSSES = "mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy"


@form_of(aten.fill, aten.zero, aten.copy.default, aten._copy_from.default)
@form_of(aten.masked_fill, aten.where, aten.complex, aten.polar, aten.native_dropout_backward)
@form_of(aten.uniform, aten.normal, aten.normal_.default, aten.normal_functional.default)
@form_of(aten.log_normal, aten.exponential, aten.geometric, aten.random, aten.native_dropout)
@form_of(aten.bernoulli, aten.bernoulli_.float, aten.binary_cross_entropy_with_logits)
@form_of(*(getattr(aten, name + part) for name in _LOSSES.split() for part in ("", "_backward")))
def pointwise(form: Form, *args: Any, **kwargs: Any) -> None:
    tensors = tensors_in([args, [*kwargs.values()]])
    form.frame = range(max((tensor.dim() for tensor in tensors), default=0))
    form.results = [form.frame]
    for tensor in tensors:
        form.label(tensor, form.frame)


@form_of(aten.glu, aten.glu_backward)
def glu(form: Form, *args: Any) -> None:
    *tensors, dim = args
    form.results = [axes(tensors[0], [dim])]
    for tensor in tensors:
        form.label(tensor, form.results[0])


@form_of(aten.arange.start_step)
def arange(form: Form, start: Any, end: Any, step: Any, **_: Any) -> None:
    if not all(isinstance(number, int | float) for number in (start, end, step)):
        raise Unsupported("its bounds are not real numbers")
    form.sizes["n"], form.results = math.ceil((end - start) / step), ["n"]
    form.replaced["end"] = lambda _: start


@form_of(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.bucketize.Tensor)
def looked_up(form: Form, x: Tensor, *_: Any, **__: Any) -> None:
    pointwise(form, x)


@form_of(aten.one_hot.default)
def one_hot(form: Form, labels: Tensor, classes: int) -> None:
    form.label(labels, range(labels.dim()), fill=0)
    form.results = [[*range(labels.dim()), None]]
