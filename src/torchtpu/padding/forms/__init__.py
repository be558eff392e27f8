"""The ops that can run on padded buffers, one file for each family."""

from collections.abc import Callable

import torch
from torch._ops import OpOverload

from torchtpu.ops.elementwise import REGISTERED
from torchtpu.padding.form import FORMS
from torchtpu.padding.forms import elementwise, indexing, layers, movement, reductions  # noqa: F401


def function_for(op: OpOverload) -> Callable[..., None] | None:
    is_tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return FORMS.get(op, elementwise.pointwise if is_tagged or op in REGISTERED else None)
