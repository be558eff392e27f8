"""Index tensors. XLA would clamp a bad index, so each is checked."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.numerics import (
    DType,
    Scalar,
    axis_of,
    cast,
    widen,
)
from torchtpu.ops.kit.padding import (
    Form,
    Label,
    axes,
)
from torchtpu.ops.kit.table import Unsupported

Key = tuple[Any, ...]

# Narrow floats accumulate in float32, unless converting the target would dwarf the write itself.
_WIDENING_LIMIT = 16


def index_dtype(size: int) -> DType:
    return np.int32 if size < 2**31 - 1 else np.int64


def skipped(dtype: DType) -> int:
    """What the padding of an index reads as. It passes the check, and selects nothing."""
    return int(np.iinfo(dtype).min)


def checked(index: Array, size: int, *, wraps: bool = False, what: str = "index") -> Array:
    """The index, or one past the end everywhere if any is bad: so a bad write changes nothing."""
    if size >= 2**31:
        index = cast(index, np.int64)
    is_inside = (index >= (-size if wraps else 0)) & (index < size)
    where = f" for a dimension of size {size}"
    if context.is_padded():
        is_skipped = index == skipped(index.dtype)
        is_inside, index, where = is_inside | is_skipped, jnp.where(is_skipped, size, index), ""
    is_fine = context.check(
        is_inside,
        f"{what} out of range{where}. If this line did not cause it, "
        "TORCH_TPU_MODE=debug shows which did.",
    )
    index = cast(index, index_dtype(size))
    return jnp.where(is_fine, jnp.where(index < 0, index + size, index) if wraps else index, size)


def taken(x: Array, key: Key) -> Array:
    if x.size == 0:
        return jnp.zeros(context.result_shape(), x.dtype)
    taken = x.at[key].get(mode="fill", wrap_negative_indices=False)
    return taken.reshape(context.result_shape())


def slices(x: Array, dim: int, index: Array, **options: Any) -> Key:
    """The key of whole slices along `dim`."""
    axis = axis_of(x, dim)
    return (*[slice(None)] * axis, checked(index, x.shape[axis], **options))


def combined(x: Array, key: Key, source: Scalar, method: str) -> Array:
    """One scatter. `method` is that of `Array.at`."""
    context.note_write_by_index()
    if x.dtype == np.bool_:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    elif method in ("add", "multiply") and x.size <= _WIDENING_LIMIT * _count(x, key):
        x = widen(x)
    x = lax.optimization_barrier(x)  # Otherwise a reshape before a one-row write costs a copy.
    updated: Array = getattr(x.at[key], method)(cast(source, x.dtype), mode="drop")
    return updated


def _count(x: Array, key: Key) -> int:
    return math.prod(jax.eval_shape(lambda: x[key]).shape)


def labels_of_index(index: torch.Tensor) -> list[Label]:
    return [("index", d) for d in range(-index.dim(), 0)]


def swapped(x: torch.Tensor, dim: int, labels: Sequence[Label]) -> list[Label]:
    if x.dim() == 0:
        raise Unsupported("it indexes a number")
    return [*range(dim % x.dim()), *labels, *range(dim % x.dim() + 1, x.dim())]


def pad_by_slices(
    form: Form, x: torch.Tensor, dim: int, index: torch.Tensor, wraps: bool = False
) -> list[Label]:
    """The labels of the slices that are selected."""
    selected = swapped(x, dim, labels_of_index(index) or [None])
    form.label(x, axes(x))
    form.label(index, labels_of_index(index))
    form.index(index, x, dim, wraps)
    return selected
