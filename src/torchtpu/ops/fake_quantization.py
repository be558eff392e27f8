"""Rounds floats to a grid of integers and back, as quantization-aware training does."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torchtpu.ops.kit import context, table
from torchtpu.ops.kit.numerics import Scalar, along, axes_of, cast, is_exact, widen
from torchtpu.ops.kit.padding import Form, axes, padding_rule
from torchtpu.ops.kit.rounding import rounded
from torchtpu.ops.kit.table import aten, lowering, precondition, require, stepwise

_BY_NUMBERS = aten.fake_quantize_per_tensor_affine_cachemask.default
_BY_TENSORS = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
_BY_CHANNEL = aten.fake_quantize_per_channel_affine_cachemask.default
_LEARNED = aten._fake_quantize_learnable_per_tensor_affine.default
_LEARNED_BY_CHANNEL = aten._fake_quantize_learnable_per_channel_affine.default
_OBSERVED = aten._fused_moving_avg_obs_fq_helper.default
_SMALLEST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1
_BAD_ZERO = "zero_point must lie between quant_min and quant_max"


def _in_steps(x: Array, scale: Array) -> Array:
    """PyTorch multiplies by the reciprocal, which decides the ties."""
    return rounded(widen(x) * rounded(1 / scale))


def _quantized(x: Array, scale: Array, zero: Array, low: int, high: int) -> tuple[Array, Array]:
    """With whether each element was in range. A NaN becomes the lowest level."""
    steps = _in_steps(x, scale := cast(scale, np.float32))
    shift = cast(zero, steps.dtype)
    level = jnp.rint(steps) + shift if is_exact(zero.dtype) else jnp.rint(steps + shift)
    clamped = jnp.fmin(jnp.fmax(level, low), high)
    return cast((clamped - shift) * scale, x.dtype), clamped == level


@lowering(_BY_NUMBERS, operands=["scale", "zero_point"])
def by_numbers(x: Array, scale: Scalar, zero: Scalar, low: int, high: int) -> Any:
    context.check_arguments(lambda zero: low <= zero <= high, _BAD_ZERO, 2)
    return _quantized(x, scale, cast(zero, np.int32), low, high)


@lowering(_BY_TENSORS)
def by_tensors(x: Array, scale: Array, zero: Array, is_on: Array, low: int, high: int) -> Any:
    zero = cast(zero.reshape(()), np.int32)
    return _if_on(is_on, x, *_quantized(x, scale.reshape(()), zero, low, high))


def _if_on(is_on: Array, x: Array, result: Array, is_inside: Array) -> tuple[Array, Array]:
    is_on = is_on.reshape(()) != 0
    return jnp.where(is_on, result, x), is_inside | ~is_on


@lowering(_BY_CHANNEL)
def by_channel(x: Array, scale: Array, zero: Array, axis: int, low: int, high: int) -> Any:
    if is_exact(zero.dtype):
        context.check((zero >= low) & (zero <= high), _BAD_ZERO, RuntimeError)
    return _quantized(x, along(scale, axis, x.ndim), along(zero, axis, x.ndim), low, high)


def _learned_grid(
    x: Array, scale: Array, zero: Array, axis: int | None, low: int, high: int
) -> tuple[Array, Array]:
    scale, zero = cast(scale, np.float32), cast(jnp.clip(jnp.rint(zero), low, high), np.int32)
    if axis is None:
        return scale.reshape(()), zero.reshape(())
    return along(scale, axis, x.ndim), along(zero, axis, x.ndim)


def _with_axis(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """The ops for a whole tensor take none."""
    return (None, *rest)[-4:]


@lowering(_LEARNED, _LEARNED_BY_CHANNEL, operands=["grad_factor"])
def learned(x: Array, scale: Array, zero: Array, *rest: Any) -> Array:
    axis, low, high, _ = _with_axis(rest)
    return _quantized(x, *_learned_grid(x, scale, zero, axis, low, high), low, high)[0]


@lowering(
    aten._fake_quantize_learnable_per_tensor_affine_backward,
    aten._fake_quantize_learnable_per_channel_affine_backward,
    operands=["grad_factor"],
    use_meta=False,
)
def learned_backward(grad: Array, x: Array, scale: Array, zero: Array, *rest: Any) -> Any:
    axis, low, high, factor = _with_axis(rest)
    step, shift = _learned_grid(x, scale, zero, axis, low, high)
    result, is_inside = _quantized(widen(x), step, shift, low, high)
    by_scale = (result - jnp.where(is_inside, widen(x), 0)) / step
    by_zero = jnp.where(is_inside, 0, -step)
    others = [other for other in range(x.ndim) if other != axis]
    totals = [(widen(grad) * z).sum(others) * cast(factor, np.float32) for z in (by_scale, by_zero)]
    return grad * cast(is_inside, grad.dtype), *(total.reshape(-1) for total in totals)


def _grid_for(
    least: Array, most: Array, low: int, high: int, is_symmetric: bool
) -> tuple[Array, Array]:
    """The scale and the zero point that cover this range, and 0."""
    least, most, levels = jnp.minimum(least, 0), jnp.maximum(most, 0), high - low
    is_centred = (least < 0) & (most > 0) & is_symmetric
    above = levels // 2
    centred = jnp.maximum(-least / (above + 1), most / above) * ((2 * above + 1) / levels)
    scale = jnp.where(is_centred, centred, (most - least) / levels)
    scale = jnp.where(jnp.isinf(1 / scale), _SCALE_OF_ZEROS, scale)
    zero = jnp.where(is_centred, (low + high) / 2, low - least / scale)
    zero = jnp.where(least == most, min(high, low, key=abs), zero)
    return jnp.maximum(scale, _SMALLEST_SCALE), cast(jnp.clip(jnp.rint(zero), low, high), np.int32)


@lowering(_OBSERVED, operands=["averaging_const"])
def observed(x: Array, observes: Array, is_on: Array, *rest: Any) -> Any:
    least, most, scale, zero, rate, low, high, axis, is_by_channel, is_symmetric = rest
    axis = axis % x.ndim if is_by_channel else None
    others = [other for other in range(x.ndim) if other != axis]

    def averaged(old: Array, seen: Array) -> Array:
        seen = cast(seen, old.dtype).reshape(old.shape)
        new = jnp.where(jnp.isinf(old), seen, old + cast(rate, old.dtype) * (seen - old))
        return jnp.where(observes.reshape(()) != 0, new, old)

    least, most = averaged(least, x.min(others)), averaged(most, x.max(others))
    grid = _grid_for(least, most, low, high, is_symmetric)
    scale, zero = (
        jnp.where(is_on.reshape(()) != 0, new.reshape(old.shape), old)
        for new, old in zip(grid, (scale, zero), strict=True)
    )
    results = _quantized(x, *_learned_grid(x, scale, zero, axis, low, high), low, high)
    return *_if_on(is_on, x, *results), least, most, scale, zero


@lowering(aten._aminmax, use_meta=False)
def extremes(x: Array, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    """The spelling of `aminmax` that older observers use."""
    return x.min(axes_of(x, dim), keepdims=keepdim), x.max(axes_of(x, dim), keepdims=keepdim)


def _has_seen_nothing(x: Any, observes: Any, is_on: Any, least: Any, *rest: Any) -> bool:
    return bool(least.numel() == 0 and len(rest) > 7 and rest[7] and x.size(rest[6]))


@stepwise(_OBSERVED, when=_has_seen_nothing)
def _first_observation(x: Any, observes: Any, is_on: Any, *rest: Any) -> Any:
    """An observer learns the number of channels from its first input."""
    for state, start in zip(rest, (np.inf, -np.inf, 1, 0), strict=False):
        state.resize_(x.size(rest[7])).fill_(start)
    return _OBSERVED(x, observes, is_on, *rest)


@padding_rule(_BY_NUMBERS, _BY_TENSORS, _LEARNED)
def _pad_all(form: Form, x: torch.Tensor, *_: Any) -> None:
    form.label(x, axes(x))
    form.results = [axes(x)]


@padding_rule(_BY_CHANNEL, _LEARNED_BY_CHANNEL)
def _pad_all_but_channels(form: Form, x: Any, scale: Any, zero: Any, axis: int, *_: Any) -> None:
    form.label(x, axes(x, [axis]))
    form.results = [axes(x, [axis])]


def _check_range(x: torch.Tensor, low: int, high: int) -> None:
    require(x.is_floating_point(), f"Fake quantization takes floats, but got {x.dtype}.")
    require(low <= high, f"quant_min, {low}, must not be greater than quant_max, {high}.")


@precondition(_BY_NUMBERS, _LEARNED)
def _check_by_tensor(x: Any, scale: Any, zero: Any, low: int, high: int, *_: Any) -> None:
    _check_range(x, low, high)
    is_one = all(z.numel() == 1 for z in (scale, zero) if torch.is_tensor(z))
    require(is_one, "Fake quantization of a whole tensor takes one scale and one zero_point.")


@precondition(_BY_TENSORS)
def _check_by_tensors(x: Any, scale: Any, zero: Any, is_on: Any, low: int, high: int) -> None:
    _check_by_tensor(x, scale, zero, low, high)


@precondition(_BY_CHANNEL, _LEARNED_BY_CHANNEL)
def _check_by_channel(x: Any, scale: Any, zero: Any, axis: int, *rest: Any) -> None:
    _check_range(x, *rest[:2])
    require(
        0 <= axis < x.dim() and scale.shape == zero.shape == (x.size(axis),),
        f"Fake quantization of shape {[*x.shape]} along axis {axis} needs a scale and a zero_point "
        f"for each channel, but got shapes {[*scale.shape]} and {[*zero.shape]}.",
    )


def _with_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


for _op in (_BY_NUMBERS, _BY_TENSORS, _BY_CHANNEL, _LEARNED, _LEARNED_BY_CHANNEL):
    if not table.has_kernel(_op, "Meta"):
        _shapes = _with_mask if len(_op._schema.returns) == 2 else lambda x, *_: torch.empty_like(x)
        torch.library.register_kernel(_op, "meta", _shapes)
