"""The attributes of `torch.tpu` that are settings."""

import types
from typing import Any

import torch

from torchtpu.device import compiler, modes


class DeviceModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        advice = ' It is CUDA\'s own: see "Names of torch.cuda" in docs/migrating.md.'
        raise AttributeError(f"torch.tpu has no {name!r}.{advice * (name in torch.cuda.__all__)}")

    @property
    def eager_mode(self) -> modes.EagerMode:
        return modes.get_eager_mode()

    @eager_mode.setter
    def eager_mode(self, mode: modes.EagerMode | str) -> None:
        modes.set_eager_mode(mode)

    @property
    def allow_excess_precision(self) -> bool:
        return compiler._allows_excess_precision()

    @allow_excess_precision.setter
    def allow_excess_precision(self, allows: bool) -> None:
        compiler._allow_excess_precision(allows)
