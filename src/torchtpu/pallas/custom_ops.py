"""A `torch.library` custom op from a JAX function's annotations."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import torch

from torchtpu.pallas.calling import wrap
from torchtpu.pallas.padding import Padding


def define(name: str, function: Callable[..., Any], padding: Padding | None) -> Any:
    signature = inspect.signature(function, eval_str=True)
    kernel = wrap(function, (), padding, name)
    supplied = padding and padding.sizes

    def call(*args: Any, **kwargs: Any) -> Any:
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
    op.register_fake(call)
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
