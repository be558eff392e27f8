"""Sends `flex_attention` on `tpu` to our own op. This loads with PyTorch's module of that name."""

import sys
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_autograd,
    sdpa_dense,
)
from torch.amp.autocast_mode import _cast

_AUTOCAST = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_public: Any = sys.modules["torch.nn.attention.flex_attention"]
_validate_device = _public._validate_device


def _validate_unless_on_tpu(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.device.type != "tpu":
        _validate_device(query, key, value)
    elif not torch.compiler.is_compiling():
        # It says that a call outside torch.compile holds all the scores, which is not so here.
        _public._WARNINGS_SHOWN.add("flex_attention_performance")


# PyTorch checks the device's name against a fixed list.
_public._validate_device = _validate_unless_on_tpu


@flex_attention.py_impl(_AUTOCAST)
def _with_autocast(*arguments: Any) -> Any:
    narrowed = _cast(arguments[:3], "tpu", torch.get_autocast_dtype("tpu"))
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_AUTOCAST)):
        return flex_attention(*narrowed, *arguments[3:])


def _attend(otherwise: Any, *arguments: Any) -> Any:
    # PyTorch's debugging switch leaves the functions as Python, to be run on whole matrices.
    if not all(isinstance(mod, fx.GraphModule) for mod in (arguments[3], arguments[4][-1])):
        return otherwise(*arguments)
    from torchtpu.compile.flex.operator import attend  # Imports JAX.

    return attend(*arguments)


flex_attention.py_impl(DispatchKey.AutogradPrivateUse1)(
    lambda *arguments: _attend(flex_attention_autograd, *arguments)
)
flex_attention.py_impl(DispatchKey.PrivateUse1)(lambda *arguments: _attend(sdpa_dense, *arguments))
