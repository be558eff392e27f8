"""What the TPU compiler refuses, or aborts on. On a TPU such a step runs on the host."""

from collections.abc import Iterator
from typing import Any

import jax.extend.core

_ONLY_MOVE = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "jit"),
    *("reshape", "slice", "squeeze", "transpose"),
}
_PRODUCTS = {"conv_general_dilated", "dot_general"}
_REFUSED = {
    "int64": _PRODUCTS,
    "uint64": _PRODUCTS,
    "float64": {"bitcast_convert_type", "fft", "lu", "nextafter"},
}


def reason_to_refuse(jaxpr: Any) -> str | None:
    for name, dtype in _uses(jaxpr):
        if name in _REFUSED.get(dtype, ()) or (dtype == "complex128" and name not in _ONLY_MOVE):
            return f"a TPU has no {dtype} {name}"
    return None


def _uses(jaxpr: Any) -> Iterator[tuple[str, str]]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        for value in (*equation.invars, *equation.outvars):
            dtype = getattr(value.aval, "dtype", None)
            # A weak type is a Python number's, which the compiler folds.
            if dtype is not None and dtype.itemsize >= 8 and not value.aval.weak_type:
                yield name, dtype.name
        if name != "by_platform":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _uses(inner)
