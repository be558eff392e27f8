"""Lets a lowering take another form when its program is compiled for a TPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import mlir

from torchtpu.runtime import lowered
from torchtpu.runtime.platform import emulated_chip

_variant = Primitive("by_platform")
_variant.multiple_results = True
_variant.def_abstract_eval(lambda *_, default, **__: default.out_avals)


def by_platform(
    default: Callable[..., Any],
    on_tpu: Callable[..., Any],
    *trees: Any,
    keeps_64_bits: bool = False,
) -> Any:
    """`default(*trees)`, or on a TPU `on_tpu(*trees)`, which must give the same types.

    Unlike `lax.platform_dependent`, this traces `on_tpu` only if it is needed, so it may not use
    the lowering's context. Unless it takes 64-bit arrays or `keeps_64_bits`, it is traced and
    lowered with 64-bit types off: Mosaic refuses 64-bit indices, and with them XLA's SVD aborts
    the compiler.
    """
    closed, results = jax.make_jaxpr(default, return_shape=True)(*trees)
    arrays, structure = jax.tree.flatten(trees)

    def flat(*arrays: Array) -> Any:
        return on_tpu(*jax.tree.unflatten(structure, arrays))

    bound = bind(closed, flat, True, *arrays, keeps_64_bits=keeps_64_bits)
    return jax.tree.unflatten(jax.tree.structure(results), bound)


def without_64_bits(function: Callable[..., Any], *trees: Any) -> Any:
    """For a kernel within a TPU form that keeps them."""
    with jax.enable_x64(False):
        closed, results = jax.make_jaxpr(function, return_shape=True)(*trees)
    arrays = bind(closed, jaxpr_as_fun(closed), False, *jax.tree.leaves(trees))
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


def bind(
    default: Any, on_tpu: Callable[..., Any], x64: bool, *arrays: Array, keeps_64_bits: bool = False
) -> list[Array]:
    """`by_platform` for a jaxpr as `default`, which was traced with 64-bit types on or off."""
    settings = {"x64": x64, "x64_on_tpu": keeps_64_bits or has_64_bits(arrays)}
    return list(_variant.bind(*arrays, default=default, on_tpu=on_tpu, **settings))


def has_64_bits(arrays: Sequence[Any]) -> bool:
    return any(str(x.dtype) in ("int64", "uint64", "float64", "complex128") for x in arrays)


def _lower_default(context: Any, *operands: Any, default: Any, x64: bool, **rest: Any) -> Any:
    if chip := emulated_chip():
        with lowered.posing_as(chip), _settings_on_tpu(rest["x64_on_tpu"]):
            has_kernel = _has_kernel(jax.make_jaxpr(rest["on_tpu"])(*context.avals_in).jaxpr)
        if not has_kernel:
            return _lower_for_tpu(context, *operands, **rest)
    with jax.enable_x64(x64):
        return mlir.lower_fun(jaxpr_as_fun(default))(context, *operands)


def _has_kernel(jaxpr: Any) -> bool:
    """Only a chip can run one."""
    inner = (body for each in jaxpr.eqns for body in jaxprs_in_params(each.params))
    return any(x.primitive.name == "pallas_call" for x in jaxpr.eqns) or any(
        map(_has_kernel, inner)
    )


@contextlib.contextmanager
def _settings_on_tpu(x64: bool) -> Iterator[None]:
    # Mosaic refuses the highest precision for narrow floats, so `on_tpu` names its own.
    with jax.enable_x64(x64), jax.default_matmul_precision(None), lowered.posing_again():
        yield


def _lower_for_tpu(context: Any, *operands: Any, on_tpu: Any, x64_on_tpu: bool, **_: Any) -> Any:
    with _settings_on_tpu(x64_on_tpu):
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(on_tpu(*arrays)))(context, *operands)


def jaxpr_on_tpu(equation: Any) -> Any:
    """What a `by_platform` equation stands for there."""
    arrays = [operand.aval for operand in equation.invars]
    with _settings_on_tpu(equation.params["x64_on_tpu"]):
        return jax.make_jaxpr(equation.params["on_tpu"])(*arrays).jaxpr


mlir.register_lowering(_variant, _lower_default)
mlir.register_lowering(_variant, _lower_for_tpu, platform="tpu")
