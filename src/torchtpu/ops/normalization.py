"""Layer and batch normalization."""

from collections.abc import Sequence

import torch
from jax import Array, lax

from torchtpu.ops import context
from torchtpu.ops.numerics import along, cast, widen
from torchtpu.ops.reductions import moments
from torchtpu.ops.table import aten, lowering, precondition, require

Maybe = Array | None


def _affine(x: Array, weight: Maybe, bias: Maybe) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _input_gradient(grad: Array, normalized: Array, rstd: Array, axes: Sequence[int]) -> Array:
    """The gradient through statistics that were computed from the input itself."""
    count = context.count(grad, axes)
    shift = grad.sum(axes, keepdims=True) / count
    stretch = (grad * normalized).sum(axes, keepdims=True) / count
    return (grad - shift - normalized * stretch) * rstd


def _masked(grads: Sequence[Array], wanted: Sequence[bool]) -> tuple[Maybe, ...]:
    return tuple(grad if keep else None for grad, keep in zip(grads, wanted, strict=True))


@lowering(aten.native_layer_norm)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Array, ...]:
    variance, mean = moments(x, range(x.ndim - len(shape), x.ndim))
    rstd = lax.rsqrt(variance + eps)
    return _affine((widen(x) - mean) * rstd, weight, bias), mean, rstd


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
    grad_x = _input_gradient(_affine(grad, weight, None), normalized, rstd, inner)
    return _masked((grad_x, (grad * normalized).sum(outer), grad.sum(outer)), wanted)


def _per_channel(vector: Maybe, x: Array) -> Maybe:
    return None if vector is None else along(cast(vector, widen(x).dtype), 1, x.ndim)


@lowering(
    aten.native_batch_norm.default, mutates=["running_mean", "running_var"], operands=["momentum"]
)
@lowering(aten._native_batch_norm_legit.default, operands=["momentum"])
def batch_norm(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: Array,
    eps: float,
) -> tuple[Maybe, ...]:
    axes = (0, *range(2, x.ndim))
    old_mean, old_variance = _per_channel(running_mean, x), _per_channel(running_var, x)
    new_mean = new_variance = None
    if training:
        variance, mean = moments(x, axes)
        if old_mean is not None and old_variance is not None:
            count = context.count(x, axes)
            unbiased = variance * count / (count - 1)
            new_mean = (old_mean + momentum * (mean - old_mean)).ravel()
            new_variance = (old_variance + momentum * (unbiased - old_variance)).ravel()
    else:
        assert old_mean is not None and old_variance is not None
        variance, mean = old_variance, old_mean
    rstd = lax.rsqrt(variance + eps)
    y = _affine((widen(x) - mean) * rstd, _per_channel(weight, x), _per_channel(bias, x))
    return y, mean.ravel(), rstd.ravel(), new_mean, new_variance


@lowering(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    saved_mean: Maybe,
    saved_rstd: Maybe,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    axes = (0, *range(2, x.ndim))
    mean = _per_channel(saved_mean if training else running_mean, x)
    spread = _per_channel(saved_rstd if training else running_var, x)
    assert mean is not None and spread is not None
    rstd = spread if training else lax.rsqrt(spread + eps)
    grad, normalized = widen(grad), (widen(x) - mean) * rstd
    grad_x = _input_gradient(grad, normalized, rstd, axes) if training else grad * rstd
    grad_x = _affine(grad_x, _per_channel(weight, x), None)
    return _masked((grad_x, (grad * normalized).sum(axes), grad.sum(axes)), wanted)


@precondition(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _check_batch_norm(x: torch.Tensor, *rest: object) -> None:
    require(x.is_floating_point(), f"batch_norm is not implemented for {x.dtype}")
    require(x.dim() >= 2, f"batch_norm needs at least 2 dimensions, but got {x.dim()}")
    for vector in rest[:4]:
        if isinstance(vector, torch.Tensor):
            require(
                vector.numel() == x.size(1),
                f"batch_norm: the input has {x.size(1)} channels, but a parameter or statistic "
                f"has {vector.numel()} elements",
            )
