"""Ops whose result's shape depends on values. Only the size is read on the host."""

import jax.numpy as jnp
import torch
from jax import Array

from torchtpu.ops.table import aten, lowering, require, stepwise


@lowering(aten.nonzero_static)
def nonzero_static(x: Array, size: int, fill_value: int) -> Array:
    if x.size == 0:
        return jnp.full((size, x.ndim), fill_value)
    return jnp.stack(jnp.nonzero(x, size=size, fill_value=fill_value), axis=1)


@stepwise(aten.nonzero)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    return torch.nonzero_static(x, size=int((x != 0).sum()))


@stepwise(aten.masked_select)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    require(mask.dtype == torch.bool, "masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@stepwise(aten.equal)
def equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    require(
        x.device == y.device,
        f"Expected all tensors to be on the same device, but equal got {x.device} and {y.device}.",
    )
    return x.shape == y.shape and bool((x == y).all())
