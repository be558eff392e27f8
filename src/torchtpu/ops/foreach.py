"""`_foreach_*` ops: one node that applies the plain op's lowering to each tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax import Array

from torchtpu.ops import arithmetic, creation, movement, reductions, special, unary  # noqa: F401
from torchtpu.ops.kit import context
from torchtpu.ops.kit.rounding import left_open
from torchtpu.ops.kit.table import LOWERINGS, Lowering, aten, lowering, overloads, require, stepwise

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


def _quotient(x: Array, y: Any) -> Array:
    """Behind the usual select, XLA would store Adam's whole denominator. No product is hidden in
    this quotient, so its readers agree without one."""
    return left_open(_plain_lowering("div").function(x, y))


for _name in _POINTWISE.split():
    _plain = _plain_lowering(_name)
    _function = _quotient if _name == "div" else _plain.function
    for _op in overloads([getattr(aten, f"_foreach_{_name}")]):
        if not (_name.startswith("addc") and _op._overloadname == "Tensor"):
            lowering(_op, special_values=_plain.special_values)(_for_each(_function))


def _with_unpacked_scalars(op: Callable[..., Any], *args: Any) -> Any:
    lists: Sequence[list[torch.Tensor]] = args[:-1]
    scalars: torch.Tensor = args[-1]
    require(scalars.is_cpu, f"Expected scalars to be on CPU, got {scalars.device} instead.")
    require(
        scalars.shape == (len(lists[0]),),
        f"Expected length of scalars to match input of length {len(lists[0])} but got shape "
        f"{list(scalars.shape)} instead.",
    )
    return op(*lists, scalars.tolist())


for _name in ("addcdiv", "addcdiv_", "addcmul", "addcmul_"):
    _packet = getattr(aten, f"_foreach_{_name}")
    stepwise(_packet.Tensor)(functools.partial(_with_unpacked_scalars, _packet.ScalarList))


def _reduced(reduce: Callable[..., Array], x: Array, order: float, dtype: Any) -> Array:
    return reduce(x, order, dtype=dtype)


for _packet, _reduce in (
    (aten._foreach_norm, reductions.vector_norm),
    (aten._foreach_powsum, reductions.power_sum),
):
    lowering(_packet, static=["ord"])(_for_each(functools.partial(_reduced, _reduce)))
lowering(aten._foreach_max)(_for_each(lambda x: x.max()))
lowering(aten._foreach_clone)(list)
