"""A `torch.library` custom op from a JAX function's annotations."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torchtpu.pallas import donation
from torchtpu.pallas.calling import wrap
from torchtpu.pallas.padding import Padding


def define(
    name: str, function: Callable[..., Any], donated: Sequence[int], padding: Padding | None
) -> Any:
    signature = inspect.signature(function, eval_str=True)
    kernel = wrap(function, (), padding, name)
    supplied = padding and padding.sizes

    donating = donation.wrap_donating(name, function, donated) if donated and not padding else None

    def call(*args: Any, **kwargs: Any) -> Any:
        if donating and donation.is_possible(args, kwargs, donated):
            return donating(*args, **kwargs)
        return kernel(*args, **kwargs)

    def in_graph(mode: Any, _: Any, __: Any, args: Any, kwargs: Any) -> Any:
        """The graph gets the kernel, which joins its neighbours in one program."""
        with mode:
            return kernel(*args, **kwargs)

    call.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[
            p.replace(annotation=_for_torch(p.annotation))
            for p in signature.parameters.values()
            if p.name != supplied
        ],
        return_annotation=_for_torch(signature.return_annotation),
    )
    op = torch.library.custom_op(name, call, mutates_args=())
    op.register_fake(kernel)
    op.register_torch_dispatch(FunctionalTensorMode, in_graph)
    return op


def _for_torch(annotation: Any) -> Any:
    if annotation in (jax.Array, inspect.Parameter.empty):
        return torch.Tensor
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return functools.reduce(operator.or_, map(_for_torch, parts))
    if origin is tuple and parts[-1:] == (...,):
        return typing.Sequence[_for_torch(parts[0])]  # type: ignore[misc]
    return origin[tuple(map(_for_torch, parts))] if origin else annotation
