"""Matrix products, attention, convolutions, normalization, pooling and class losses."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu.graph.rules import tensors_in
from torchtpu.ops import extents
from torchtpu.ops.extents import Dim
from torchtpu.ops.numerics import per_axis
from torchtpu.ops.table import LOWERINGS, Unsupported, aten
from torchtpu.padding.form import Form, Label, Layouts, axes, form_of

Ints = Sequence[int]


@form_of(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(form: Form, x: Tensor, y: Tensor, *_: Any) -> None:
    form.label(x, "bmk", 0, over="k")
    form.label(y, "bkn" if y.dim() > 1 else "k", 0, over="k")
    form.results = ["bmn" if y.dim() > 1 else "m"]


@form_of(aten.addmm, aten.baddbmm, aten.addmv)
def add_matmul(form: Form, bias: Tensor, x: Tensor, y: Tensor, *_: Any, **__: Any) -> None:
    matmul(form, x, y)
    form.label(bias, form.results[0])


_QUERIES, _KEYS, _SCORES = ("b", None, "q", None), ("b", None, "k", None), ("b", None, "q", "k")


@form_of(aten._scaled_dot_product_fused_attention_overrideable)
def attention(
    form: Form, query: Tensor, key: Tensor, value: Tensor, bias: Any, *_: Any, **__: Any
) -> None:
    for tensor, labels in ((query, _QUERIES), (key, _KEYS), (value, _KEYS), (bias, _SCORES)):
        form.label(tensor, labels, 0)
    form.frame, form.results = _SCORES, [_QUERIES, _QUERIES[:3], ()]
    form.compact.update("qk")


@form_of(aten._scaled_dot_product_fused_attention_overrideable_backward)
def attention_backward(form: Form, grad: Tensor, *rest: Any, **_: Any) -> None:
    attention(form, *rest)
    result, logarithms = rest[5:7]
    form.label(grad, _QUERIES, 0)
    form.label(result, _QUERIES)
    form.label(logarithms, _QUERIES[:3])
    form.results = [_QUERIES, _KEYS, _KEYS, _SCORES]
    form.replaced.update(max_q=lambda _: 0, max_k=lambda _: 0)


def _slid(axis: int, stride: int, margin: int, size: int, layouts: Layouts) -> Dim:
    """The dimension that a window leaves, of an input dimension of this size."""
    bound = (extents.length_of(layouts[axis]) + margin) // stride + 1
    return extents.padded((size + margin) // stride + 1, bound * extents.is_padded(layouts[axis]))


@form_of(aten.convolution)
def convolution(form: Form, x: Tensor, weight: Tensor, bias: Any, *layout: Any) -> None:
    """Zeros in the padding are what the convolution would put beyond the edge."""
    rank, is_transposed = x.dim() - 2, layout[3]
    stride, padding, dilation = (per_axis(values, rank) for values in layout[:3])
    inputs: list[Label] = ["n", None]
    outputs = inputs.copy()
    for axis, size in enumerate(x.shape[2:]):
        margin = 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1) - 1
        is_short = size == 1 or size + margin < stride[axis]
        inputs.append(None if is_transposed or is_short else axis)
        outputs.append(None if inputs[-1] is None else ("out", axis))
        if inputs[-1] is not None:
            form.derived[outputs[-1]] = functools.partial(_slid, axis, stride[axis], margin, size)
    form.label(x, inputs, 0)
    form.compact.update(range(rank))
    form.results = [outputs]


@form_of(aten.convolution_backward)
def convolution_backward(form: Form, grad: Tensor, x: Tensor, *rest: Any) -> None:
    convolution(form, x, *rest)
    form.label(grad, form.results[0], 0)
    form.results = [form.labels[id(x)], ()]


def _outer(x: Tensor, shape: Ints) -> list[Label]:
    return axes(x, range(x.dim() - len(shape), x.dim()))


@form_of(aten.native_layer_norm, aten._fused_rms_norm.default)
def layer_norm(form: Form, x: Tensor, shape: Ints, *_: Any) -> None:
    form.label(x, _outer(x, shape))
    form.results = [_outer(x, shape)]


def _norm_backward(form: Form, shape: Ints, *tensors: Tensor) -> None:
    outer = _outer(tensors[0], shape)
    for tensor in tensors:
        form.label(tensor, outer, 0)
    form.results = [outer, ()]


@form_of(aten.native_layer_norm_backward)
def layer_norm_backward(form: Form, grad: Tensor, x: Tensor, shape: Ints, *rest: Any) -> None:
    _norm_backward(form, shape, grad, x, *rest[:2])


@form_of(aten._fused_rms_norm_backward)
def rms_norm_backward(form: Form, grad: Tensor, x: Tensor, shape: Ints, *rest: Any) -> None:
    _norm_backward(form, shape, grad, x, rest[0])


@form_of(aten.native_batch_norm, aten._native_batch_norm_legit)
@form_of(aten._batch_norm_with_update, aten._batch_norm_no_update)
def batch_norm(form: Form, x: Tensor, *_: Any) -> None:
    form.frame = axes(x, [1])
    form.label(x, form.frame, 0)
    form.results = [form.frame, ()]


@form_of(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(form: Form, grad: Tensor, x: Tensor, *_: Any) -> None:
    batch_norm(form, x)
    form.label(grad, axes(x, [1]), 0)


def _first(tensor: Tensor) -> list[Label]:
    return axes(tensor, range(1, tensor.dim()))


def _batch_length(size: int, layouts: Layouts) -> int:
    return extents.length_of(layouts[0]) if size > 1 else size


@form_of(aten.native_group_norm)
def group_norm(form: Form, x: Tensor, *_: Any) -> None:
    form.label(x, _first(x))
    form.results = [_first(x), (0, None)]
    form.replaced["N"] = functools.partial(_batch_length, len(x))


@form_of(aten.native_group_norm_backward)
def group_norm_backward(form: Form, grad: Tensor, x: Tensor, *rest: Any) -> None:
    group_norm(form, x)
    for tensor in (grad, x, *rest[:2]):
        form.label(tensor, _first(tensor), 0)
    form.results = [_first(x), ()]


_PER_IMAGE = ("max_pool", "avg_pool", "adaptive_", "_adaptive_", "upsample_", "_upsample_")
_IMAGE_OPS = [op for op in LOWERINGS if op.overloadpacket.__name__.startswith(_PER_IMAGE)]


@form_of(*_IMAGE_OPS)
def per_image(form: Form, x: Tensor, *rest: Any) -> None:
    for tensor in tensors_in([x, rest]):
        form.label(tensor, _first(tensor), 0)
    form.results = [_first(x)]


@form_of(*(op for op in _IMAGE_OPS if any(a.name == "input_size" for a in op._schema.arguments)))
def upsample_backward(form: Form, grad: Tensor, _: Ints, input_size: Ints, *__: Any) -> None:
    per_image(form, grad)
    form.replaced["input_size"] = lambda dims: [_batch_length(len(grad), dims), *input_size[1:]]


@form_of(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    form: Form, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int
) -> None:
    if target.dtype != torch.int64:
        raise Unsupported("its targets cannot hold ignore_index")
    classes = min(1, x.dim() - 1)
    others = [d for d in range(x.dim()) if d != classes]
    form.label(x, axes(x))
    form.label(target, others, ignore_index)
    form.label(weight, [classes])
    form.compact.add(classes)
    form.results = [others, ()]


@form_of(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(form: Form, grad: Tensor, x: Tensor, *rest: Any) -> None:
    nll_loss(form, x, *rest[:-1])
    form.label(grad, form.results[0])
    form.results = [axes(x)]
