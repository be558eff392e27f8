"""`_foreach_*` ops: one node that applies the plain op's lowering to each tensor."""

from collections.abc import Callable
from typing import Any

from jax import Array

from torchtpu.ops import arithmetic, context, creation, movement, reductions, unary  # noqa: F401
from torchtpu.ops.table import LOWERINGS, Lowering, aten, lowering, overloads

_POINTWISE = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc "
    "exp expm1 floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal "
    "round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"
)


def _for_each(function: Callable[..., Array]) -> Callable[..., list[Array]]:
    def lowered(*args: Any, **kwargs: Any) -> list[Array]:
        results = []
        for index in range(len(next(arg for arg in args if isinstance(arg, list)))):
            with context.element(index):
                items = (arg[index] if isinstance(arg, list) else arg for arg in args)
                results.append(function(*items, **kwargs))
        return results

    return lowered


def _plain_lowering(name: str) -> Lowering:
    return next(LOWERINGS[op] for op in overloads([getattr(aten, name)]) if op in LOWERINGS)


for _name in _POINTWISE.split():
    _plain = _plain_lowering(_name)
    for _op in overloads([getattr(aten, f"_foreach_{_name}")]):
        # Scalars that come as one CPU tensor are unpacked by PyTorch, tensor by tensor.
        if not (_name.startswith("addc") and _op._overloadname == "Tensor"):
            lowering(_op, special_values=_plain.special_values)(_for_each(_plain.function))


def _norm(x: Array, order: float, dtype: Any) -> Array:
    return reductions.vector_norm(x, order, dtype=dtype)


lowering(aten._foreach_norm, static=["ord"])(_for_each(_norm))
lowering(aten._foreach_max)(_for_each(lambda x: x.max()))
