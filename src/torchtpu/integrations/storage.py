"""The places where PyTorch follows a storage's raw address."""

from typing import Any

import torch

from torchtpu.integrations.patching import around
from torchtpu.native import core

_byteswap_on_host = torch.UntypedStorage._byteswap


def _byteswap(storage: torch.UntypedStorage, element_size: int) -> None:
    if storage.device.type != "tpu":
        _byteswap_on_host(storage, element_size)
        return
    _byteswap_on_host(copy := storage.cpu(), element_size)
    storage.copy_(copy)


torch.UntypedStorage._byteswap = _byteswap  # type: ignore[assignment, method-assign]


@around(torch.Tensor, "untyped_storage")
def _(original: Any, tensor: torch.Tensor) -> Any:
    """A storage is read with no op, which would have waited for a non-blocking copy."""
    core().finish_copies_to(tensor)
    return original(tensor)
