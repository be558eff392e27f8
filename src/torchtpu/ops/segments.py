"""Reductions over consecutive runs of one dimension, and their gradients."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import Scalar, cast, is_float, widen
from torchtpu.ops.kit.padding import Form, axes, padding_rule
from torchtpu.ops.kit.table import aten, lowering, require
from torchtpu.ops.sorting import insertion_points

# The scatter that computes each reduction, and the value that it starts from.
_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("multiply", 1),
    "max": ("max", -np.inf),
    "amax": ("max", -np.inf),
    "min": ("min", np.inf),
    "amin": ("min", np.inf),
}


@dataclasses.dataclass(frozen=True)
class _Segments:
    """Addresses data of shape (batch, position, rest) by (batch, segment)."""

    key: tuple[Array, Array]
    lengths: Array

    @classmethod
    def of(
        cls, data: Array, axis: int, lengths: Array | None, offsets: Array | None
    ) -> "_Segments":
        if offsets is None:
            assert lengths is not None
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        offsets = cast(offsets, np.int32).reshape(math.prod(data.shape[:axis]), offsets.shape[-1])
        position = lax.broadcasted_iota(np.int32, (len(offsets), data.shape[axis]), 1)
        segment = insertion_points(offsets, position, right=True) - 1
        segment = jnp.where(segment < 0, offsets.shape[1], segment)
        return cls(
            (lax.iota(np.int32, len(offsets))[:, None], segment), jnp.diff(offsets)[..., None]
        )

    def reduce(self, x: Array, method: str, start: Scalar) -> Array:
        result = jnp.full((*self.lengths.shape[:2], x.shape[2]), cast(start, x.dtype))
        reduced: Array = getattr(result.at[self.key], method)(x, mode="drop")
        return reduced

    def spread(self, x: Array) -> Array:
        return x.at[self.key].get(mode="fill", fill_value=0)


def _folded(x: Array, axis: int) -> Array:
    return widen(x).reshape(
        math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    )


@lowering(aten.segment_reduce, use_meta=False)
def segment_reduce(
    data: Array,
    reduce: str,
    lengths: Array | None,
    indices: Array | None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Scalar,
) -> Array:
    bounds = lengths if offsets is None else offsets
    require(indices is None, "segment_reduce(): indices based reduction is not supported yet.")
    require(bounds is not None, "segment_reduce(): Either lengths or offsets must be defined.")
    require(reduce in _REDUCTIONS, f"segment_reduce(): unknown reduction {reduce}")
    require(is_float(data.dtype), f"segment_reduce(): not implemented for {data.dtype}")
    assert bounds is not None
    axis += data.ndim if axis < 0 else 0
    require(
        axis == bounds.ndim - 1 < data.ndim and bounds.shape[:-1] == data.shape[:axis],
        "segment_reduce(): Expected axis to be the last dimension of lengths or offsets",
    )
    if offsets is None and not unsafe:
        is_fine = (bounds >= 0).all() & (bounds.sum(-1) == context.true_size(data, axis)).all()
        message = "lengths must not be negative, and must sum to data.size(axis)"
        context.check(is_fine, message, RuntimeError)
    segments = _Segments.of(data, axis, lengths, offsets)
    method, start = _REDUCTIONS[reduce]
    result = segments.reduce(_folded(data, axis), method, start if initial is None else initial)
    if reduce == "mean":
        result /= cast(jnp.maximum(segments.lengths, int(initial is not None)), result.dtype)
    shape = (*data.shape[:axis], result.shape[1], *data.shape[axis + 1 :])
    return cast(result, data.dtype).reshape(shape)


@padding_rule(aten.segment_reduce)
def _pad_segments(form: Form, data: torch.Tensor, reduce: str, **options: Any) -> None:
    """Padded segments are empty, and so the padding of the data lies in none."""
    axis, lengths = options["axis"] % max(data.dim(), 1), options["lengths"]
    labels = axes(data, range(axis))
    form.label(data, labels)
    by_lengths = "segments" if options["offsets"] is None else None
    form.label(lengths, [by_lengths], 0)
    form.compact.add(axis)
    form.results = [[by_lengths if label == axis else label for label in labels]]


@padding_rule(aten._segment_reduce_backward)
def _pad_backward(
    form: Form, grad: Any, output: Any, data: Any, *rest: Any, **options: Any
) -> None:
    _pad_segments(form, data, *rest, **options)
    form.label(grad, form.results[0])
    form.label(output, form.results[0])
    form.results = [form.labels[id(data)]]


@lowering(aten._segment_reduce_backward)
def segment_reduce_backward(
    grad: Array,
    output: Array,
    data: Array,
    reduce: str,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Scalar,
) -> Array:
    segments = _Segments.of(data, axis % data.ndim, lengths, offsets)
    grad, output, x = (_folded(array, axis % data.ndim) for array in (grad, output, data))

    def count(is_counted: Array) -> Array:
        return segments.spread(segments.reduce(cast(is_counted, x.dtype), "add", 0))

    if reduce == "mean":
        grad /= cast(segments.lengths, grad.dtype)
    grad = segments.spread(grad)
    if reduce == "prod":
        factors = jnp.where(x == 0, 1, x)
        product = segments.reduce(factors, "multiply", 1 if initial is None else initial)
        grad *= jnp.where(count(x == 0) > (x == 0), 0, segments.spread(product) / factors)
    elif reduce not in ("sum", "mean"):
        is_chosen = jnp.isnan(x) | (x == segments.spread(output))
        # PyTorch shares only a positive gradient among ties.
        grad = jnp.where(is_chosen, jnp.where(grad > 0, grad / count(is_chosen), grad), 0)
    return grad.reshape(data.shape)
