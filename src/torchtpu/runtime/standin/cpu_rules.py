"""Other forms for the primitives that XLA's CPU client gets wrong, or runs slowly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from torchtpu.runtime import jax_internals
from torchtpu.runtime.standin import cpu_convolutions, cpu_products


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_widened(dtype: Any) -> bool:
    """The client may move these as float32, which changes the bits of a NaN."""
    return _is_float(dtype) and dtype.itemsize < 4 and dtype != np.float16


def _moved_as_bits(primitive: Primitive, *operands: Array, **parameters: Any) -> Array:
    dtype = next(x.dtype for x in operands if _is_float(x.dtype))
    bits = np.dtype(f"uint{8 * dtype.itemsize}")
    if parameters.get("fill_value") is not None:
        parameters["fill_value"] = np.array(parameters["fill_value"], dtype).view(bits).item()
    operands = tuple(lax.bitcast_convert_type(x, bits) if x.dtype == dtype else x for x in operands)
    return lax.bitcast_convert_type(primitive.bind(*operands, **parameters), dtype)


# The library that takes large reductions, and the ops that feed them, drops a NaN in a maximum.
# It does not recognize one that is spelled as a comparison.
def _winner(beats: Callable[..., Array], x: Array, y: Array, **_: Any) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    return lax.select(lax.bitwise_or(beats(x, y), lax.ne(x, x)), x, y)


def _reduced(beats: Callable[..., Array], start: float, x: Array, axes: Any, **_: Any) -> Array:
    return lax.reduce(x, np.array(start, x.dtype), functools.partial(_winner, beats), axes)


def _has_infinity(dtype: Any) -> bool:
    return _is_float(dtype) and dtype.itemsize > 1


def _rule(primitive: Primitive, applies: Callable[[Any], bool], form: Callable[..., Array]) -> Any:
    return _choosing(primitive, lambda result, *_, **__: form if applies(result.dtype) else None)


def _product_rule(primitive: Primitive, form_for: Callable[..., Any]) -> Any:
    def choose(result: Any, *operands: Any, **parameters: Any) -> Any:
        return form_for(*operands, **parameters) if result.size else None

    return _choosing(primitive, choose)


def _choosing(primitive: Primitive, choose: Callable[..., Any]) -> Any:
    """`choose` gets the types of the result and the operands, and gives a form or None."""

    def lower(context: Any, *operands: Any, **parameters: Any) -> Any:
        if form := choose(context.avals_out[0], *context.avals_in, **parameters):
            return mlir.lower_fun(form, multiple_results=False)(context, *operands, **parameters)
        return jax_internals.own_lowering(primitive, "cpu")(context, *operands, **parameters)

    return primitive, lower


def _as_bits(*moves: Primitive) -> tuple[Any, ...]:
    return tuple(_rule(p, _is_widened, functools.partial(_moved_as_bits, p)) for p in moves)


_PRODUCTS = (lax.conv_general_dilated_p, lax.dot_general_p)
_REARRANGEMENTS = _as_bits(lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p)
_RULES = (
    _product_rule(lax.dot_general_p, cpu_products.form_for),
    _product_rule(lax.conv_general_dilated_p, cpu_convolutions.form_for),
    *_as_bits(lax.concatenate_p, lax.pad_p, lax.rev_p, lax.select_n_p, lax.slice_p),
    *_as_bits(lax.dynamic_slice_p, lax.dynamic_update_slice_p, lax.gather_p, lax.scatter_p),
    _rule(lax.max_p, _is_float, functools.partial(_winner, lax.gt)),
    _rule(lax.min_p, _is_float, functools.partial(_winner, lax.lt)),
    _rule(lax.reduce_max_p, _has_infinity, functools.partial(_reduced, lax.gt, -np.inf)),
    _rule(lax.reduce_min_p, _has_infinity, functools.partial(_reduced, lax.lt, np.inf)),
)


def has_product(equations: Sequence[Any]) -> bool:
    return any(equation.primitive in _PRODUCTS for equation in equations)


def rules_for(equations: Sequence[Any]) -> tuple[Any, ...]:
    """XLA folds a transpose into a product, which it could not do through a change of type."""
    return _RULES if has_product(equations) else _RULES + _REARRANGEMENTS
