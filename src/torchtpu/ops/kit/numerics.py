"""PyTorch's rules for dtypes and dimensions, on arrays."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# An operand: a 0-d array, or a Python number where its value is in the cache key.
Scalar = Any
DType = Any


def is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_exact(dtype: DType) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)


def math_dtype(dtype: DType) -> np.dtype:
    """PyTorch computes with narrow floats in float32, and rounds once at the end."""
    return np.dtype(np.float32 if is_float(dtype) and np.dtype(dtype).itemsize < 4 else dtype)


def cast(x: Scalar, dtype: DType) -> Array:
    """Convert an array or a Python number as `Tensor.to` does."""
    if not isinstance(x, Array):
        number = np.asarray(x)
        with np.errstate(all="ignore"):
            return jnp.asarray(
                (number if is_complex(dtype) or dtype == np.bool_ else number.real).astype(dtype)
            )
    if x.dtype == dtype:
        return x
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_ and not is_exact(dtype):
        x = lax.convert_element_type(x, np.int8)  # Or XLA makes `nan * mask` a select, giving 0.
    if is_complex(x.dtype) and not is_complex(dtype):
        x = lax.real(x)
    if is_float(x.dtype) and dtype == jnp.float8_e4m3fn:  # It has no infinity, and saturates.
        limit = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -limit, limit)
    if is_float(x.dtype) and is_exact(dtype) and np.dtype(dtype).itemsize < 4:
        x = lax.convert_element_type(x, np.int32)  # XLA saturates where PyTorch wraps.
    return lax.convert_element_type(x, dtype)


def widen(x: Array) -> Array:
    return cast(x, math_dtype(x.dtype))


def axis_of(x: Array, dim: int) -> int:
    """A 0-d tensor accepts dimension 0 or -1."""
    return dim % max(x.ndim, 1)


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction covers: all of them when `dims` is None or empty."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Reshape a vector so that it broadcasts along `axis`."""
    return vector.reshape([vector.size if position == axis else 1 for position in range(ndim)])


def lowest(dtype: DType) -> Any:
    if dtype == np.bool_:
        return False
    return jnp.iinfo(dtype).min if is_exact(dtype) else -np.inf


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """One value stands for the same along every axis."""
    return list(values) * rank if len(values) == 1 else list(values)
