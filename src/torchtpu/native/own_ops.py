"""Ops in our own namespace, which reach the recorder as ATen's do."""

import torch
from torch._ops import OpOverload

from torchtpu.native.loader import core

_library = torch.library.Library("torchtpu", "FRAGMENT")


def define_op(schema: str) -> OpOverload:
    """Autograd does not see it."""
    name = _library.define(schema)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    core().claim("torchtpu", [name])
    op: OpOverload = getattr(torch.ops.torchtpu, name).default
    return op
