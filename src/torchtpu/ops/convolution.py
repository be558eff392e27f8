"""Convolutions of any rank, plain and transposed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context, extents
from torchtpu.ops.kit.numerics import along, cast, per_axis, widen
from torchtpu.ops.kit.padding import Form, labels_of_windows, padding_rule
from torchtpu.ops.kit.table import aten, lowering, precondition, require, stepwise
from torchtpu.ops.normalization import masked

Ints = Sequence[int]


def _convolve(
    x: Array,
    weight: Array,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(values, rank) for values in (stride, padding, dilation, output_padding)
    )
    if rank == 3 and dilation[0] > 1 and not transposed:
        return _by_planes(x, weight, stride, padding, dilation, groups)
    pads = [(pad, pad) for pad in padding]
    if transposed:
        kernel = weight.shape[2:]
        grouped = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).swapaxes(
            1, 2
        )
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, 2 + rank))
        edges = [d * (k - 1) - pad for d, k, pad in zip(dilation, kernel, padding, strict=True)]
        pads = [(edge, edge + extra) for edge, extra in zip(edges, output_padding, strict=True)]
    return lax.conv_general_dilated(
        x,
        weight,
        window_strides=[1] * rank if transposed else stride,
        padding=pads,
        lhs_dilation=stride if transposed else None,
        rhs_dilation=dilation,
        feature_group_count=groups,
        precision=context.precision(x.dtype),
    )


def _by_planes(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Array:
    """A sum of 2-d convolutions. A TPU's compiler takes minutes over a dilated 3-d window."""
    x = jnp.pad(widen(x), [(0, 0), (0, 0), (padding[0], padding[0]), (0, 0), (0, 0)])
    span = x.shape[2] - dilation[0] * (weight.shape[2] - 1)
    total = jnp.zeros((), x.dtype)
    for plane in range(weight.shape[2]):
        start = plane * dilation[0]
        planes = lax.slice_in_dim(x, start, start + span, stride[0], 2).swapaxes(1, 2)
        layout = stride[1:], padding[1:], dilation[1:], False, [0], groups
        y = _convolve(lax.collapse(planes, 0, 2), widen(weight[:, :, plane]), *layout)
        total += y.reshape(*planes.shape[:2], *y.shape[1:]).swapaxes(1, 2)
    return cast(total, weight.dtype)


@lowering(aten.convolution, layout_of=["input", "weight"])
def convolution(x: Array, weight: Array, bias: Array | None, *layout: object) -> Array:
    y = _convolve(x, weight, *layout)  # type: ignore[arg-type]
    return y if bias is None else widen(y) + along(widen(bias), 1, y.ndim)


@padding_rule(aten.convolution)
def _pad_convolution(
    form: Form, x: torch.Tensor, weight: torch.Tensor, bias: Any, *layout: Any
) -> None:
    """Zeros in the padding are what the convolution would put beyond the edge."""
    rank, is_transposed = x.dim() - 2, layout[3]
    stride, padding, dilation = (per_axis(values, rank) for values in layout[:3])
    edges = zip(padding, dilation, weight.shape[2:], strict=True)
    margins = [2 * pad - gap * (taps - 1) - 1 for pad, gap, taps in edges]
    inputs, outputs = (
        [[None] * rank] * 2
        if is_transposed
        else labels_of_windows(form, x.shape[2:], stride, margins)
    )
    form.label(x, ["n", None, *inputs], 0)
    form.results = [["n", None, *outputs]]


@stepwise(aten._convolution.default)
def _without_backend_options(*arguments: Any) -> Any:
    """What `torch.jit.trace` records."""
    return aten.convolution(*arguments[:9])


def _pulled_back(grad: Array, x: Array, weight: Array, layout: Sequence[Any]) -> list[Array]:
    return list(jax.vjp(lambda a, b: _convolve(a, b, *layout), x, weight)[1](grad))


def _gradients(
    grad: Array, x: Array, weight: Array, layout: Sequence[Any], wanted: Ints
) -> list[Array]:
    """Windows in the padding have a gradient of 0, but they overlap real elements, and 0 times a
    NaN or an Inf is NaN. So where there is one, those windows are masked, one tap at a time."""
    windows = [(), (), *context.dims_of(context.argument(0))[2:]]
    if not any(map(extents.is_padded, windows)):
        return _pulled_back(grad, x, weight, layout)

    def only_wanted(function: Callable[..., list[Array]], *arguments: Any) -> Callable[[], Any]:
        return lambda: masked(function(grad, x, weight, layout, *arguments), wanted)

    is_finite = jnp.isfinite(x).all() & jnp.isfinite(weight).all()
    return lax.cond(is_finite, only_wanted(_pulled_back), only_wanted(_tap_by_tap, windows))


def _tap_by_tap(
    grad: Array, x: Array, weight: Array, layout: Sequence[Any], windows: Sequence[extents.Dim]
) -> list[Array]:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (per_axis(values, rank) for values in layout[:3])
    spans = [(count - 1) * step + 1 for count, step in zip(grad.shape[2:], stride, strict=True)]
    edges = [(0, 0), (0, 0), *((pad, pad) for pad in padding)]

    def part(tap: Sequence[Array], x: Array, weight: Array) -> Array:
        zero = jnp.zeros((), np.int32)
        corner = [zero, zero, *(at * gap for at, gap in zip(tap, dilation, strict=True))]
        covered = lax.dynamic_slice(jnp.pad(x, edges), corner, [*x.shape[:2], *spans])
        covered = lax.slice(covered, [0] * x.ndim, covered.shape, [1, 1, *stride])
        one_tap = lax.dynamic_slice(weight, [zero, zero, *tap], [*weight.shape[:2], *[1] * rank])
        plain = [1], [0], [1], False, [0], layout[-1]
        return _convolve(extents.masked(covered, windows, 0), one_tap, *plain)

    def add_tap(totals: list[Array], tap: Sequence[Array]) -> tuple[list[Array], None]:
        parts = jax.vjp(functools.partial(part, tap), widen(x), widen(weight))[1](widen(grad))
        return list(map(jnp.add, totals, parts)), None

    taps: Any = list(np.indices(kernel, np.int32).reshape(rank, -1))
    totals = lax.scan(add_tap, [jnp.zeros_like(widen(a)) for a in (x, weight)], taps)[0]
    return [cast(total, x.dtype) for total in totals]


@lowering(aten.convolution_backward)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Ints | None, *layout_and_mask: Ints
) -> tuple[Array | None, ...]:
    *layout, wanted = layout_and_mask
    if x.size == 0 or grad.size == 0:
        zeros = (jnp.zeros_like(x), jnp.zeros_like(weight), jnp.zeros(bias_sizes or 0, x.dtype))
        return masked(zeros, wanted)
    grad_x, grad_weight = _gradients(cast(grad, x.dtype), x, weight, layout, wanted[:2])
    grad_bias = widen(grad).sum((0, *range(2, grad.ndim)))
    return masked((grad_x, grad_weight, grad_bias), wanted)


@padding_rule(aten.convolution_backward)
def _pad_convolution_backward(form: Form, grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> None:
    _pad_convolution(form, x, *rest)
    form.label(grad, form.results[0], 0)
    form.results = [form.labels[id(x)], ()]


@precondition(aten.convolution)
def _check_convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> None:
    require(weight.dim() >= 3, "weight should have at least three dimensions")
    require(groups > 0, "non-positive groups is not supported")
    require(min(stride) > 0, "non-positive stride is not supported")
    require(min((*padding, *output_padding)) >= 0, "negative padding is not supported")
    require(min(dilation) > 0, "dilation should be greater than zero")
    require(
        x.dim() == weight.dim(),
        f"Expected {weight.dim()}-dimensional input for weight of size {list(weight.shape)}, "
        f"but got input of size {list(x.shape)} instead",
    )
    described = f"Given groups={groups}, weight of size {list(weight.shape)}"
    require(
        weight.size(0) % groups == 0,
        f"{described}, expected weight to be divisible by {groups} at dimension 0",
    )
    channels = weight.size(0) if transposed else weight.size(1) * groups
    require(
        x.size(1) == channels,
        f"{described}, expected input{list(x.shape)} to have {channels} channels, "
        f"but got {x.size(1)} channels instead",
    )
    spacings = zip(
        *(per_axis(v, x.dim() - 2) for v in (output_padding, stride, dilation)), strict=False
    )
    require(
        not transposed or all(extra < max(steps) for extra, *steps in spacings),
        "output padding must be smaller than either stride or dilation",
    )
    require(
        all(x.shape[2:]) or not all(x.shape[:2]),
        f"Only zero batch or zero channel inputs are supported, but got {list(x.shape)}",
    )
    require(x.dtype != torch.bool, "convolution is not implemented for 'Bool'")
    features = weight.size(1) * groups if transposed else weight.size(0)
    require(
        bias is None or bias.shape == (features,),
        f"{described}, expected bias to be 1-dimensional with {features} elements",
    )
    for name, other in (("weight", weight), ("bias", x if bias is None else bias)):
        require(
            other.dtype == x.dtype,
            f"Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same",
        )
