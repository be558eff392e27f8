"""Layer, RMS, group and weight normalization."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import Scalar, along, cast, widen
from torchtpu.ops.kit.padding import (
    Form,
    Label,
    axes,
    batch_length,
    padding_rule,
)
from torchtpu.ops.kit.table import Unsupported, aten, lowering, precondition, require
from torchtpu.ops.reductions import moments

Maybe = Array | None
Ints = Sequence[int]


def affine(x: Array, weight: Maybe, bias: Maybe) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def inverse_deviation(variance: Array, eps: Scalar) -> Array:
    return lax.rsqrt(variance + cast(eps, variance.dtype))


def input_gradient(grad: Array, normalized: Array, rstd: Array, axes: Sequence[int]) -> Array:
    """The gradient through statistics that were computed from the input itself."""
    count = context.count(grad, axes)
    shift = grad.sum(axes, keepdims=True) / count
    stretch = (grad * normalized).sum(axes, keepdims=True) / count
    return (grad - shift - normalized * stretch) * rstd


def masked(grads: Sequence[Array], wanted: Sequence[int]) -> tuple[Maybe, ...]:
    return tuple(grad if keep else None for grad, keep in zip(grads, wanted, strict=True))


@lowering(aten.native_layer_norm, operands=["eps"])
def layer_norm(
    x: Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: Scalar
) -> tuple[Array, ...]:
    variance, mean = moments(x, range(x.ndim - len(shape), x.ndim))
    rstd = inverse_deviation(variance, eps)
    return affine((widen(x) - mean) * rstd, weight, bias), mean, rstd


@lowering(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, normalized = widen(grad), (widen(x) - mean) * rstd
    grad_x = input_gradient(affine(grad, weight, None), normalized, rstd, inner)
    return masked((grad_x, (grad * normalized).sum(outer), grad.sum(outer)), wanted)


@lowering(aten._fused_rms_norm.default, operands=["eps"])
def rms_norm(x: Array, shape: Sequence[int], weight: Maybe, eps: Scalar) -> tuple[Array, ...]:
    x, axes = widen(x), range(x.ndim - len(shape), x.ndim)
    eps = float(jnp.finfo(x.dtype).eps) if eps is None else eps
    rstd = inverse_deviation((x * x).sum(axes, keepdims=True) / context.count(x, axes), eps)
    return affine(x * rstd, weight, None), rstd


@lowering(aten._fused_rms_norm_backward)
def rms_norm_backward(
    grad: Array, x: Array, shape: Sequence[int], rstd: Array, weight: Maybe, wanted: Sequence[bool]
) -> tuple[Maybe, ...]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normalized, weighted = widen(x) * rstd, affine(widen(grad), weight, None)
    stretch = (weighted * normalized).sum(inner, keepdims=True) / context.count(x, inner)
    grads = (weighted - normalized * stretch) * rstd, (widen(grad) * normalized).sum(outer)
    return masked(grads, (wanted[0], wanted[1] and weight is not None))


def _outer(x: torch.Tensor, shape: Ints) -> list[Label]:
    return axes(x, range(x.dim() - len(shape), x.dim()))


@padding_rule(aten.native_layer_norm, aten._fused_rms_norm.default)
def _pad_norm(form: Form, x: torch.Tensor, shape: Ints, *_: Any) -> None:
    form.label(x, _outer(x, shape))
    form.results = [_outer(x, shape)]


def _pad_backward(form: Form, shape: Ints, *tensors: torch.Tensor) -> None:
    outer = _outer(tensors[0], shape)
    for tensor in tensors:
        form.label(tensor, outer, 0)
    form.results = [outer, ()]


@padding_rule(aten.native_layer_norm_backward)
def _pad_layer_backward(
    form: Form, grad: torch.Tensor, x: torch.Tensor, shape: Ints, *rest: Any
) -> None:
    _pad_backward(form, shape, grad, x, *rest[:2])


@padding_rule(aten._fused_rms_norm_backward)
def _pad_rms_backward(
    form: Form, grad: torch.Tensor, x: torch.Tensor, shape: Ints, *rest: Any
) -> None:
    _pad_backward(form, shape, grad, x, rest[0])


def _by_group(vector: Maybe, groups: int) -> Maybe:
    return None if vector is None else vector.reshape(groups, -1, 1)


@lowering(aten.native_group_norm, operands=["eps"], layout_of=["input"])
def group_norm(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: Scalar,
) -> tuple[Array, ...]:
    grouped = widen(x).reshape(batch, groups, channels // groups, area)
    variance, mean = moments(grouped, (2, 3))
    rstd = inverse_deviation(variance, eps)
    y = affine((grouped - mean) * rstd, _by_group(weight, groups), _by_group(bias, groups))
    return y.reshape(x.shape), mean[..., 0, 0], rstd[..., 0, 0]


@lowering(aten.native_group_norm_backward, layout_of=["input"])
def group_norm_backward(
    grad: Array, x: Array, mean: Array, rstd: Array, weight: Maybe, *sizes_and_mask: Any
) -> tuple[Maybe, ...]:
    batch, channels, area, groups, wanted = sizes_and_mask
    grad, grouped = (widen(a).reshape(batch, groups, channels // groups, area) for a in (grad, x))
    mean, rstd = (widen(a).reshape(batch, groups, 1, 1) for a in (mean, rstd))
    normalized = (grouped - mean) * rstd
    grad_x = input_gradient(affine(grad, _by_group(weight, groups), None), normalized, rstd, (2, 3))
    sums = [a.sum((0, 3)).ravel() for a in (grad * normalized, grad)]
    return masked((grad_x.reshape(x.shape), *sums), wanted)


@padding_rule(aten.native_group_norm)
def _pad_groups(form: Form, x: torch.Tensor, *_: Any) -> None:
    if not x.numel():
        raise Unsupported("it has no elements")
    form.label(x, axes(x, [1]))
    form.results, form.work_dims = [axes(x, [1]), (0, None)], (0, None, None, "area")
    form.derived["area"] = lambda layouts: sum((layouts[d] for d in range(2, x.dim())), ())
    form.replaced["N"] = functools.partial(batch_length, x.size(0))
    form.replaced["HxW"] = lambda layouts: extents.length_of(layouts["area"])


@padding_rule(aten.native_group_norm_backward)
def _pad_groups_backward(form: Form, grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> None:
    _pad_groups(form, x)
    for tensor in (grad, x, *rest[:2]):
        form.label(tensor, axes(tensor, [1]), 0)
    form.results = [axes(x, [1]), ()]


def _all_but(x: Array, dim: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != dim % x.ndim]


@lowering(aten._weight_norm_interface, use_meta=False)
def weight_norm(direction: Array, length: Array, dim: int) -> tuple[Array, Array]:
    wide = widen(direction)
    norms = lax.sqrt((wide * wide).sum(_all_but(wide, dim), keepdims=True))
    weight = wide * (widen(length).reshape(norms.shape) / norms)
    return cast(weight, direction.dtype), norms.reshape(length.shape)


@lowering(aten._weight_norm_interface_backward)
def weight_norm_backward(
    grad: Array, direction: Array, length: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    norms = along(norms, dim % grad.ndim, grad.ndim)
    unit = widen(direction) / norms
    grad_length = (widen(grad) * unit).sum(_all_but(grad, dim), keepdims=True)
    gain = widen(length).reshape(norms.shape) / norms
    return gain * (widen(grad) - unit * grad_length), grad_length.reshape(length.shape)


@precondition(aten.native_layer_norm, aten.native_group_norm, aten._fused_rms_norm.default)
def _check_floats(x: torch.Tensor, *_: object) -> None:
    require(x.is_floating_point(), f"Normalization is not implemented for {x.dtype}")


@precondition(aten.native_group_norm)
def _check_groups(*arguments: Any) -> None:
    require(arguments[6] > 0, f"Expected num groups to be greater than 0, got {arguments[6]}")
