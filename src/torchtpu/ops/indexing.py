"""Reads and writes by index tensors. XLA would clamp a bad index, so each is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops import context
from torchtpu.ops.arithmetic import scaled
from torchtpu.ops.numerics import Scalar, axis_of, cast, widen
from torchtpu.ops.table import aten, lowering, precondition, require, stepwise

Indices = Sequence[Array | None]


def checked(index: Array, size: int, *, wraps: bool = False, what: str = "index") -> Array:
    """The index, or one past the end everywhere if any is bad: so a bad write changes nothing."""
    is_fine = context.check(
        (index >= (-size if wraps else 0)) & (index < size),
        f"{what} out of range for a dimension of size {size}. If this line did not cause it, "
        "TORCH_TPU_MODE=debug shows which did.",
    )
    index = cast(index, np.int32 if size < 2**31 else np.int64)
    return jnp.where(is_fine, jnp.where(index < 0, index + size, index) if wraps else index, size)


def _take(x: Array, key: tuple[Any, ...]) -> Array:
    if x.size == 0:
        return jnp.zeros(context.result_shape(), x.dtype)
    taken = x.at[key].get(mode="fill", wrap_negative_indices=False)
    return taken.reshape(context.result_shape())


def _along(x: Array, dim: int, index: Array, **options: Any) -> tuple[Any, ...]:
    """The key of whole slices along `dim`."""
    axis = axis_of(x, dim)
    return (*[slice(None)] * axis, checked(index, x.shape[axis], **options))


def elements(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The key of single elements, as `gather` and `scatter` address them."""
    axis = axis_of(x, dim)
    key = list(jnp.indices(index.shape, np.int32, sparse=True))
    key[axis] = checked(index, x.shape[axis])
    return tuple(key)


@lowering(aten.index_select)
def index_select(x: Array, dim: int, index: Array) -> Array:
    return _take(jnp.atleast_1d(x), _along(jnp.atleast_1d(x), dim, index.ravel()))


@lowering(aten.embedding)
def embedding(weight: Array, index: Array, *backward_options: object) -> Array:
    return _take(weight, _along(weight, 0, index))


@lowering(aten.embedding_dense_backward)
def embedding_backward(
    grad: Array, index: Array, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    index, grad = index.ravel(), widen(grad).reshape(index.size, grad.shape[-1])
    if scale_grad_by_freq:
        grad = grad / jnp.zeros(rows, grad.dtype).at[index].add(1)[index, None]
    index = cast(jnp.where(index == padding_idx, rows, index), np.int32)
    return jnp.zeros((rows, grad.shape[1]), grad.dtype).at[index].add(grad, mode="drop")


@lowering(aten.gather)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return _take(x, elements(x, dim, index))


def _scattered(x: Array, dim: int, index: Array, source: Scalar, method: str) -> Array:
    if index.size == 0:
        return x
    target, index, source = jnp.atleast_1d(x, index, cast(source, x.dtype))
    source = source[tuple(slice(length) for length in index.shape)]
    updated: Array = getattr(target.at[elements(target, dim, index)], method)(source, mode="drop")
    return updated.reshape(x.shape)


@lowering(aten.scatter, in_range=["value"])
def scatter(x: Array, dim: int, index: Array, source: Scalar, reduce: str = "set") -> Array:
    if reduce != "set":
        x = cast(x, np.int32) if x.dtype == np.bool_ else widen(x)
    return _scattered(x, dim, index, source, reduce)


@lowering(aten.scatter_add)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, "add")


def _slices(x: Array, dim: int, index: Array, **options: Any) -> Any:
    target = jnp.atleast_1d(x)
    return target.at[_along(target, dim, index.ravel(), **options)]


@lowering(aten.index_copy)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    updated: Array = _slices(x, dim, index).set(source, mode="drop")
    return updated.reshape(x.shape)


@lowering(aten.index_add, special_values={"alpha": [1]})
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array:
    method = "max" if x.dtype == np.bool_ else "add"
    updated: Array = getattr(_slices(widen(x), dim, index), method)(
        scaled(widen(source), alpha), mode="drop"
    )
    return updated.reshape(x.shape)


@lowering(aten.index_fill, in_range=["value"])
def index_fill(x: Array, dim: int, index: Array, value: Scalar) -> Array:
    updated: Array = _slices(x, dim, index, wraps=True).set(cast(value, x.dtype), mode="drop")
    return updated.reshape(x.shape)


def _advanced(x: Array, indices: Indices) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else checked(index, size, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@lowering(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Array, indices: Indices) -> Array:
    return _take(x, _advanced(x, indices))


@lowering(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl.default)
def index_put(
    x: Array, indices: Indices, values: Array, accumulate: bool, unsafe: bool = False
) -> Array:
    values = cast(values, x.dtype)
    if any(index is not None and index.dtype == np.bool_ for index in indices):
        return _put_where(x, indices, values, accumulate)
    key = _advanced(x, indices)
    while values.ndim > 0 and values.shape[0] == 1:
        values = values[0]
    if not accumulate:
        return x.at[key].set(values, mode="drop")
    if x.dtype == np.bool_:
        return x.at[key].max(values, mode="drop")
    return widen(x).at[key].add(widen(values), mode="drop")


def _put_where(x: Array, indices: Indices, value: Array, accumulate: bool) -> Array:
    """One value under one mask needs no count of the mask."""
    ((lead, mask),) = ((i, index) for i, index in enumerate(indices) if index is not None)
    mask = lax.broadcast_in_dim(mask, x.shape, range(lead, lead + mask.ndim))
    return jnp.where(mask, x + value.reshape(()) if accumulate else value.reshape(()), x)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _needs_positions(x: torch.Tensor, indices: Sequence[torch.Tensor | None], *rest: Any) -> bool:
    given = [index for index in indices if index is not None]
    if x.device.type == "cpu" or any(index.is_cpu and index.dim() for index in given):
        return True
    if rest and len(given) == 1 and given[0].dtype == torch.bool and rest[0].numel() == 1:
        return False
    return any(map(_is_mask, given))


def _positions(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None]
) -> list[torch.Tensor | None]:
    """The indices on the device, with each mask as the positions where it is true."""
    require(
        not x.is_cpu,
        "indices should be either on cpu or on the same device as the indexed tensor (cpu). "
        "Move them with .cpu().",
    )
    _check_indices(x, indices)
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None:
            positions.append(None)
        else:
            found = index.nonzero().unbind(1) if _is_mask(index) else [index]
            positions.extend(item.to(x.device) for item in found)
    return positions


@stepwise(aten.index.Tensor, when=_needs_positions)
def _index_by_positions(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    return aten.index(x, _positions(x, indices))


@stepwise(aten.index_put.default, aten._index_put_impl.default, when=_needs_positions)
def _put_by_positions(
    x: torch.Tensor,
    indices: Sequence[torch.Tensor | None],
    values: torch.Tensor,
    accumulate: bool,
    *_: bool,
) -> Any:
    return aten.index_put(x, _positions(x, indices), values, accumulate)


def _check_indices(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> None:
    dim = 0
    for index in indices:
        if index is not None and _is_mask(index):
            if index.shape != x.shape[dim : dim + index.dim()]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the "
                    f"indexed tensor {list(x.shape)} at index {dim}"
                )
            dim += index.dim() - 1
        elif index is not None and index.dtype not in (torch.int32, torch.int64):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        dim += 1
    if dim > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()} (got {dim})")


@precondition(aten.index_put.default, aten._index_put_impl.default)
def _check_put(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor, *_: bool
) -> None:
    _check_indices(x, indices)
    require(
        x.dtype == values.dtype,
        "Index put requires the source and destination dtypes match, got "
        f"{x.dtype} for the destination and {values.dtype} for the source.",
    )
    if not any(map(_is_mask, indices)):
        selected = aten.index(x, indices).shape
        sizes = zip(
            reversed(values.shape), (*reversed(selected), *[1] * values.dim()), strict=False
        )
        require(
            all(given in (1, wanted) for given, wanted in sizes),
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(selected)}",
        )
