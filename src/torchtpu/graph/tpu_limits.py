"""What the TPU compiler refuses, or aborts on. On a TPU such a step runs on the host."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.extend.core

from torchtpu.ops.kit import tpu_variants

_PRODUCTS = {"conv_general_dilated", "dot_general", "ragged_dot_general"}
# A TPU has no complex128 at all.
_REFUSED = {
    "int64": _PRODUCTS,
    "uint64": _PRODUCTS,
    "float64": {"bitcast_convert_type", "fft", "lu", "nextafter"},
}


def common_bodies(equation: Any) -> Iterable[Any]:
    """Without the forms that depend on the platform, which would have to be traced."""
    if equation.primitive.name == "by_platform":
        return ()
    return jax.extend.core.jaxprs_in_params(equation.params)


def bodies_on_tpu(equation: Any) -> Iterable[Any]:
    if equation.primitive.name == "by_platform":
        return [tpu_variants.jaxpr_on_tpu(equation)]
    return common_bodies(equation)


Bodies = Callable[[Any], Iterable[Any]]


def reason_to_refuse(jaxpr: Any, bodies_of: Bodies = common_bodies) -> str | None:
    for name, dtype in _uses(jaxpr, bodies_of):
        if dtype == "complex128":
            return "a TPU has no complex128"
        if name in _REFUSED.get(dtype, ()):
            return f"a TPU has no {dtype} {name}"
    return None


def _uses(jaxpr: Any, bodies_of: Bodies) -> Iterator[tuple[str, str]]:
    yield from (("result", dtype) for dtype in _wide_dtypes(jaxpr.outvars))
    for equation in jaxpr.eqns:
        for dtype in _wide_dtypes([*equation.invars, *equation.outvars]):
            yield equation.primitive.name, dtype
        for body in bodies_of(equation):
            yield from _uses(body, bodies_of)


def _wide_dtypes(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        dtype = getattr(value.aval, "dtype", None)
        # A weak type is a Python number's, which the compiler folds.
        if (
            getattr(dtype, "itemsize", 0) >= 8  # A kernel's semaphore has no size.
            and not getattr(value.aval, "weak_type", False)
        ):
            yield str(dtype)
