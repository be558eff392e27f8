"""DLPack would hand out a `tpu` tensor's address, which names no memory. It gets a copy instead."""

from typing import Any

import torch
import torch.utils.dlpack

from torchtpu import pallas
from torchtpu.integrations.patching import around
from torchtpu.runtime.platform import platform

_HOST = torch.utils.dlpack.DLDeviceType.kDLCPU, 0


def _is_ours(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.device.type == "tpu"


def _as_jax(tensor: torch.Tensor) -> Any:
    if platform() == "tpu":
        raise BufferError("DLPack cannot describe a TPU's memory. Use torchtpu.to_jax, or .cpu().")
    return pallas.to_jax(tensor)


@around(torch.Tensor, "__dlpack_device__")
def _device(original: Any, tensor: torch.Tensor) -> Any:
    if not _is_ours(tensor):
        return original(tensor)
    return _as_jax(torch.empty(0, device="tpu")).__dlpack_device__()


@around(torch.Tensor, "__dlpack__")
def _export(original: Any, tensor: torch.Tensor, **options: Any) -> Any:
    # PyTorch refuses the last two in its own words.
    if not _is_ours(tensor) or tensor.requires_grad or tensor.is_conj():
        return original(tensor, **options)
    if options.get("copy") is False:
        raise BufferError("A tpu tensor can only be exported as a copy. Leave out copy=False.")
    if options.get("dl_device") == _HOST:
        return original(tensor.cpu(), **options | {"stream": None, "copy": None})
    return _as_jax(tensor).__dlpack__(**options | {"copy": None})


def _import(original: Any, ext_tensor: Any, **options: Any) -> Any:
    """Within PyTorch the memory can be shared after all."""
    if not _is_ours(ext_tensor):
        return original(ext_tensor, **options)
    return ext_tensor.detach().to(options.get("device") or "tpu", copy=bool(options.get("copy")))


for _module in (torch, torch.utils.dlpack):
    around(_module, "from_dlpack")(_import)
