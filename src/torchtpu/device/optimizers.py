"""`torch.tpu.optimizers`, whose names all point to `torch.tpu.capture`."""

from torchtpu.device import unavailable as _unavailable

__getattr__ = _unavailable.lookup_in("torch.tpu.optimizers")
