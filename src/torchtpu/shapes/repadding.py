"""Gives a tensor's buffer the bounds that its user, or Dynamo, asks for."""

import functools
from collections.abc import Mapping, Sequence

import torch
from jax import Array

from torchtpu.graph.views import Geometry
from torchtpu.native import core
from torchtpu.native.own_ops import define_op
from torchtpu.native.protocol import BufferType
from torchtpu.ops.kit import extents
from torchtpu.ops.kit.padding import Form, axes, padding_rule
from torchtpu.ops.kit.table import lowering

_OP = define_op("repad(Tensor whole, int[] bounds) -> ()")


# Its schema declares no write, since no value changes and so no version may.
@lowering(_OP, mutates=["whole"], use_meta=False)
def _unchanged(whole: Array, bounds: Sequence[int]) -> Array:
    return whole


@padding_rule(_OP)
def _with_bounds(form: Form, whole: torch.Tensor, bounds: Sequence[int]) -> None:
    form.label(whole, axes(whole))
    for axis, (size, bound) in enumerate(zip(whole.shape, bounds, strict=True)):
        form.derived[axis] = functools.partial(lambda dim, _: dim, extents.padded(size, bound))


def axes_by_dim(tensor: torch.Tensor, buffer: BufferType) -> dict[int, int]:
    """For the dimensions that are whole axes of the buffer."""
    if buffer.dtype != tensor.dtype or buffer.nbytes != tensor.untyped_storage().nbytes():
        return {}
    whole = _whole(buffer)
    axes = {pair: axis for axis, pair in enumerate(zip(whole.sizes, whole.strides, strict=True))}
    pairs = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return {dim: axes[pair] for dim, pair in pairs if pair in axes}


def _whole(buffer: BufferType) -> Geometry:
    return Geometry.dense(buffer.dtype, buffer.shape, range(len(buffer.shape)))


def bounds_by_dim(tensor: torch.Tensor) -> dict[int, int]:
    buffer = core().buffer_type(tensor) if tensor.numel() else None
    if not (buffer and buffer.bounds):
        return {}
    return {dim: buffer.bounds[axis] for dim, axis in axes_by_dim(tensor, buffer).items()}


def repad(tensor: torch.Tensor, bounds: Mapping[int, int], keeps_padding: bool = False) -> None:
    """By dimension. One that is not a whole axis of the buffer is padded when it is read."""
    if tensor.numel() == 0:
        return
    buffer = core().buffer_type(tensor)
    old = list(buffer.bounds or [0] * len(buffer.shape))
    new = old.copy()
    for dim, axis in axes_by_dim(tensor, buffer).items():
        if dim in bounds:
            new[axis] = (keeps_padding and old[axis]) or bounds[dim]
    if new != old and not core().pad_on_host(tensor, new, False):
        pad_buffer(tensor, new)


def pad_buffer(tensor: torch.Tensor, bounds: Sequence[int]) -> None:
    """By axis of its buffer, which must have its dtype."""
    buffer = core().buffer_type(tensor)
    _OP(tensor.detach().as_strided(buffer.shape, _whole(buffer).strides, 0), bounds)
