"""Activation functions, softmax, and their gradients."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torchtpu.ops import context
from torchtpu.ops.elementwise import pointwise
from torchtpu.ops.numerics import DType, axes_of, cast, math_dtype, widen
from torchtpu.ops.table import aten, lowering

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(aten.relu)
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise(aten.threshold_backward, special_values={"threshold": [0]})
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


def _gelu_tanh(x: Array) -> Array:
    return lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


@pointwise(aten.gelu)
def gelu(x: Array, approximate: str) -> Array:
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else lax.erf(x * math.sqrt(0.5))))


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        gate = _gelu_tanh(x)
        slope = (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        gate = lax.erf(x * math.sqrt(0.5))
        slope = _GELU_SCALE * lax.exp(-0.5 * x * x)
    return grad * 0.5 * (1 + gate + x * slope)


@pointwise(aten.silu)
def silu(x: Array) -> Array:
    return x / (1 + lax.exp(-x))


@pointwise(aten.silu_backward.default)
def silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(y * (1 - y))


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


def _shifted(x: Array, axes: tuple[int, ...]) -> Array:
    return widen(x) - widen(x).max(axes, keepdims=True)


@lowering(aten._softmax)
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = lax.exp(_shifted(x, axes_of(x, dim)))
    return weights / weights.sum(axes_of(x, dim), keepdims=True)


@lowering(aten._safe_softmax)
def safe_softmax(x: Array, dim: int, dtype: DType = None) -> Array:
    x = cast(x, context.result_dtype())
    return jnp.where(jnp.isneginf(x).all(axes_of(x, dim), keepdims=True), 0, softmax(x, dim))


@lowering(aten._log_softmax)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _shifted(x, axes_of(x, dim))
    return shifted - lax.log(lax.exp(shifted).sum(axes_of(x, dim), keepdims=True))


@lowering(aten._softmax_backward_data)
def softmax_backward(grad: Array, y: Array, dim: int, input_dtype: DType) -> Array:
    grad, y = widen(grad), cast(y, math_dtype(grad.dtype))
    return y * (grad - (grad * y).sum(axes_of(y, dim), keepdims=True))


@lowering(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Array, y: Array, dim: int, input_dtype: DType) -> Array:
    grad = widen(grad)
    return grad - lax.exp(widen(y)) * grad.sum(axes_of(y, dim), keepdims=True)
