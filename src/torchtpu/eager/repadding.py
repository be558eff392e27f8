"""Gives a tensor's buffer the bounds that its user, or Dynamo, asks for."""

import functools
from collections.abc import Mapping, Sequence

import torch
from jax import Array

from torchtpu.graph.views import BufferType, Geometry
from torchtpu.native import core
from torchtpu.ops import extents
from torchtpu.ops.table import lowering
from torchtpu.padding.form import Form, axes, form_of

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define("repad(Tensor whole, int[] bounds) -> ()")
_library.impl("repad", torch.library.fallthrough_kernel, "Autograd")
core().claim("torchtpu", ["repad"])
_OP = torch.ops.torchtpu.repad.default


# Its schema declares no write, since no value changes and so no version may.
@lowering(_OP, mutates=["whole"], use_meta=False)
def _unchanged(whole: Array, bounds: Sequence[int]) -> Array:
    return whole


@form_of(_OP)
def _with_bounds(form: Form, whole: torch.Tensor, bounds: Sequence[int]) -> None:
    form.label(whole, axes(whole))
    for axis, (size, bound) in enumerate(zip(whole.shape, bounds, strict=True)):
        form.derived[axis] = functools.partial(lambda dim, _: dim, extents.padded(size, bound))


def repad(tensor: torch.Tensor, bounds: Mapping[int, int], keeps_padding: bool = False) -> None:
    """By dimension. One that is not a whole axis of the buffer is padded when it is read."""
    if tensor.numel() == 0:
        return
    dtype, shape, old = core().buffer_type(tensor)
    whole = Geometry.dense(dtype, tuple(shape), range(len(shape)))
    if (
        dtype != tensor.dtype
        or BufferType(dtype, shape).nbytes != tensor.untyped_storage().nbytes()
    ):
        return
    places = list(zip(whole.sizes, whole.strides, strict=True))
    old = old or [0] * len(shape)
    new = old.copy()
    for dim, bound in bounds.items():
        if (place := (tensor.shape[dim], tensor.stride(dim))) in places:
            axis = places.index(place)
            new[axis] = (keeps_padding and old[axis]) or bound
    if new != old and not core().pad_on_host(tensor, new):
        _OP(tensor.detach().as_strided(whole.sizes, whole.strides, 0), new)
