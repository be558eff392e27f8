"""Arithmetic, comparisons and logic."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torchtpu.ops.kit import context
from torchtpu.ops.kit.elementwise import Function, divide, divide_exactly, pointwise, predicate
from torchtpu.ops.kit.numerics import Scalar, cast, is_complex, is_exact, math_dtype
from torchtpu.ops.kit.padding import (
    pad_elementwise,
    padding_rule,
)
from torchtpu.ops.kit.table import Op, aten, lowering, precondition, require

_UNIT_ALPHA = {"special_values": {"alpha": [1]}}
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed"
# A square's gradient has an exponent of 1.
_CHEAP_EXPONENTS = (-2, -1, -0.5, 0.5, 1, 2, 3)

_POINTWISE: dict[Op, Function] = {
    aten.atan2: jnp.arctan2,
    aten.bitwise_and: jnp.bitwise_and,
    aten.bitwise_not: jnp.bitwise_not,
    aten.bitwise_or: jnp.bitwise_or,
    aten.bitwise_xor: jnp.bitwise_xor,
    aten.copysign: jnp.copysign,
    aten.fmax: jnp.fmax,
    aten.fmin: jnp.fmin,
    aten.gcd: jnp.gcd,
    aten.hypot: jnp.hypot,
    aten.lcm: jnp.lcm,
    aten.logaddexp2: jnp.logaddexp2,
    aten.maximum: jnp.maximum,
    aten.minimum: jnp.minimum,
    aten.mul: jnp.multiply,
    aten.neg: jnp.negative,
}
for _op, _function in _POINTWISE.items():
    pointwise(_op)(_function)

_PREDICATES: dict[Op, Function] = {
    aten.eq: jnp.equal,
    aten.ge: jnp.greater_equal,
    aten.gt: jnp.greater,
    aten.le: jnp.less_equal,
    aten.lt: jnp.less,
    aten.ne: jnp.not_equal,
    aten.isinf: jnp.isinf,
    aten.isnan: jnp.isnan,
    aten.isneginf: jnp.isneginf,
    aten.isposinf: jnp.isposinf,
    aten.logical_and: jnp.logical_and,
    aten.logical_not: jnp.logical_not,
    aten.logical_or: jnp.logical_or,
    aten.logical_xor: jnp.logical_xor,
    aten.nextafter: jnp.nextafter,
    aten.signbit: jnp.signbit,
}
for _op, _function in _PREDICATES.items():
    predicate(_op, _function)


def scaled(x: Array, factor: Scalar) -> Array:
    return x if not isinstance(factor, Array) and factor == 1 else x * cast(factor, x.dtype)


@pointwise(aten.add, **_UNIT_ALPHA)
def add(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return x + scaled(y, alpha)


@pointwise(aten.sub, **_UNIT_ALPHA)
def sub(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return x - scaled(y, alpha)


@pointwise(aten.rsub, **_UNIT_ALPHA)
def rsub(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return y - scaled(x, alpha)


@precondition(aten.add, aten.sub, aten.rsub)
def _check_sum(x: torch.Tensor, y: torch.Tensor | float, *_: object, **__: object) -> None:
    """CUDA refuses these too, which is all that stops PEFT from merging into quantized codes."""
    dtype = torch.result_type(x, y)
    require(
        not (dtype.is_floating_point and dtype.itemsize == 1),
        f"Sums are not implemented for {dtype}. Convert to a wider type first.",
    )


@pointwise(aten.addcmul)
def addcmul(x: Array, first: Array, second: Array, value: Scalar = 1) -> Array:
    return x + scaled(first, value) * second


@pointwise(aten.addcdiv)
def addcdiv(x: Array, first: Array, second: Array, value: Scalar = 1) -> Array:
    return x + divide(scaled(first, value), second)


@pointwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    gap = end - start
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@pointwise(aten.logaddexp)
def logaddexp(x: Array, y: Array) -> Array:
    if not is_complex(x.dtype):
        return jnp.logaddexp(x, y)
    # JAX would wrap the phase, where PyTorch stays near that of the larger term.
    low, high = jnp.where(x.real < y.real, x, y), jnp.where(x.real < y.real, y, x)
    are_infinite = jnp.isinf(low.real) & (low.real == high.real)
    return jnp.where(are_infinite, low, high + lax.log1p(lax.exp(low - high)))


def _check_divisor(dtype: np.dtype) -> None:
    def is_nonzero(y: Scalar) -> Scalar:
        return (cast(y, dtype) if isinstance(y, Array) else y % 256**dtype.itemsize) != 0

    if is_exact(dtype):
        context.check_arguments(is_nonzero, "ZeroDivisionError: expects a nonzero divisor", 1)


@pointwise(aten.floor_divide)
def floor_divide(x: Array, y: Array) -> Array:
    _check_divisor(y.dtype)
    if is_exact(x.dtype):
        return jnp.floor_divide(x, y)
    rest = jnp.fmod(x, y)
    quotient = jnp.round(divide_exactly(x - rest, y)) - ((rest != 0) & ((y < 0) != (rest < 0)))
    return jnp.where(y == 0, x / y, jnp.where(quotient == 0, x / y * 0, quotient))


@pointwise(aten.div)
def div(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    _check_divisor(y.dtype)
    is_narrowed = context.result_dtype() != x.dtype and not rounding_mode
    quotient = divide(x, y) if is_narrowed else divide_exactly(x, y)
    if not rounding_mode:
        return quotient
    # PyTorch rounds a narrow quotient first, unless the divisor is one number.
    return jnp.trunc(quotient if y.size == 1 else cast(quotient, context.result_dtype()))


def _rounded(x: Array) -> Array:
    """For the few ops that round a number to a narrow tensor's dtype before they use it."""
    return cast(cast(x, context.result_dtype()), x.dtype)


@pointwise(aten.fmod)
def fmod(x: Array, y: Array) -> Array:
    _check_divisor(y.dtype)
    return jnp.fmod(_rounded(x), _rounded(y))


@pointwise(aten.remainder)
def remainder(x: Array, y: Array) -> Array:
    rest, y = fmod(x, y), _rounded(y)
    return jnp.where((rest != 0) & ((y < 0) != (rest < 0)), rest + y, rest)


@lowering(aten.pow, special_values={"exponent": _CHEAP_EXPONENTS})
def power(base: Scalar, exponent: Scalar) -> Array:
    dtype = math_dtype(context.result_dtype())
    base = cast(base, np.int8 if dtype == np.bool_ else dtype)
    if isinstance(exponent, int | float) and exponent in _CHEAP_EXPONENTS:
        require(exponent > 0 or not is_exact(dtype), _NEGATIVE_POWER)
        if exponent == int(exponent):
            return lax.integer_pow(base, int(exponent))
        return lax.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    if is_exact(dtype) and isinstance(context.argument(1), int):
        context.check_arguments(lambda n: n >= 0, _NEGATIVE_POWER, 1)
    exponent = cast(exponent, base.dtype)
    if not is_exact(dtype):
        result = jnp.power(base, exponent)
        if is_complex(dtype):
            result = jnp.where((base == 0) & (exponent.real > 0), 0, result)
        return jnp.where(exponent == 0, 1, result)
    return _integer_power(*jnp.broadcast_arrays(base, exponent))


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring. JAX's own reads only six bits of the exponent."""

    def next_bit(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    start = (jnp.ones_like(base), base, exponent)
    result = lax.fori_loop(0, 8 * base.dtype.itemsize, next_bit, start)[0]
    of_unit = jnp.where(exponent & 1, base, 1)
    return jnp.where(exponent < 0, jnp.where(jnp.abs(base) == 1, of_unit, 0), result)


def _bound(limit: Scalar, position: int) -> Array:
    """A number that wrapped around in a narrow integer would clamp to the wrong side."""
    dtype = math_dtype(context.result_dtype())
    if dtype.kind in "iu" and dtype.itemsize < 8 and isinstance(context.argument(position), int):
        least, most = jnp.iinfo(dtype).min or -jnp.iinfo(dtype).max, jnp.iinfo(dtype).max
        message = f"expects a value that can be converted to {dtype} without overflow"
        context.check_arguments(lambda n: least <= n <= most, message, position)
    return cast(limit, dtype)


@lowering(aten.clamp)
def clamp(x: Array, low: Scalar, high: Scalar) -> Array:
    x = cast(x, math_dtype(context.result_dtype()))
    x = x if low is None else jnp.maximum(x, _bound(low, 1))
    return x if high is None else jnp.minimum(x, _bound(high, 2))


@lowering(aten.clamp_min)
def clamp_min(x: Array, low: Scalar) -> Array:
    return clamp(x, low, None)


@lowering(aten.clamp_max)
def clamp_max(x: Array, high: Scalar) -> Array:
    high = _bound(high, 1)
    return jnp.minimum(cast(x, high.dtype), high)


@lowering(aten.where.self)
def where(condition: Array, x: Array, y: Array) -> Array:
    dtype = context.result_dtype()
    return jnp.where(cast(condition, np.bool_), cast(x, dtype), cast(y, dtype))


@lowering(aten.masked_fill, in_range=["value"])
def masked_fill(x: Array, mask: Array, value: Scalar) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


padding_rule(aten.where, aten.masked_fill)(pad_elementwise)


@pointwise(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(x: Array, bits: Array) -> Array:
    return jnp.left_shift(x, bits)


@pointwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(x: Array, bits: Array) -> Array:
    return jnp.right_shift(x, bits)


@lowering(aten.complex)
def make_complex(real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


padding_rule(aten.complex, aten.polar)(pad_elementwise)


@pointwise(aten.sign, aten.sgn)
def sign(x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.sign(x)
    return x if x.dtype == np.bool_ else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@pointwise(aten._add_relu.Tensor, aten._add_relu.Scalar, **_UNIT_ALPHA)
def add_relu(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return jnp.maximum(add(x, y, alpha), 0)


@lowering(aten._assert_async)
def assert_async(x: Array, message: str = "Expected a nonzero value, but got zero") -> None:
    require(x.size == 1, f"Boolean value of Tensor with {x.size} values is ambiguous")
    context.check(cast(x, np.bool_), message, RuntimeError)
