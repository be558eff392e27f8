"""Tensors as JAX's arrays, and back. Each side gets a copy on the device, which it owns."""

import jax
import jax.numpy as jnp
import torch

from torchtpu import device
from torchtpu.native import core
from torchtpu.runtime import client
from torchtpu.runtime.dtypes import jax_dtype, torch_dtype


def to_jax(tensor: torch.Tensor) -> jax.Array:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type != "tpu":
        found = f"{type(tensor).__name__} on {getattr(tensor, 'device', 'no device')}"
        raise TypeError(f'to_jax takes a plain tpu tensor, but got a {found}. Call .to("tpu").')
    with client.pinned_settings():
        if tensor.numel() == 0:
            return jnp.zeros(tensor.shape, jax_dtype(tensor.dtype), device=client.device())
        buffer: jax.Array = core().export_buffer(tensor.detach())
        return buffer.reshape(tensor.shape)


def from_jax(array: jax.Array) -> torch.Tensor:
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"from_jax takes a concrete jax.Array, but got {type(array).__name__}.")
    device.init()
    try:
        tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="tpu")
    except KeyError:
        raise TypeError(f"PyTorch has no dtype like {array.dtype}. Convert it first.") from None
    if array.size:
        with client.pinned_settings():
            own = jax.device_put(jnp.squeeze(array), client.device(), may_alias=False)
        core().import_buffer(tensor, own)
    return tensor
