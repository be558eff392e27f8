"""Storage methods that PyTorch runs on a raw address, which a `tpu` storage does not have."""

import torch

_byteswap_on_host = torch.UntypedStorage._byteswap


def _byteswap(storage: torch.UntypedStorage, element_size: int) -> None:
    if storage.device.type != "tpu":
        _byteswap_on_host(storage, element_size)
        return
    _byteswap_on_host(copy := storage.cpu(), element_size)
    storage.copy_(copy)


torch.UntypedStorage._byteswap = _byteswap  # type: ignore[assignment, method-assign]
