"""`torch.tpu.ops.optimization_barrier`."""

from collections.abc import Sequence

import torch
from jax import Array, lax

from torchtpu.native.own_ops import barrier
from torchtpu.ops.kit.padding import Form, padding_rule
from torchtpu.ops.kit.table import lowering


@lowering(barrier())
def _barrier(inputs: Sequence[Array]) -> list[Array]:
    return lax.optimization_barrier([*inputs])


@padding_rule(barrier())
def _pad_barrier(form: Form, inputs: Sequence[torch.Tensor]) -> None:
    form.results = [[f"{i}.{axis}" for axis in range(x.dim())] for i, x in enumerate(inputs)]
    for x, labels in zip(inputs, form.results, strict=True):
        form.label(x, labels)
