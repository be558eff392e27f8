"""The attributes of `torch.tpu` that are settings."""

import types
from typing import Any

from torchtpu.device import compiler, modes, unavailable


class RefusesGooglesSettings(types.ModuleType):
    """Assigning one would otherwise succeed, and do nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        full_name = f"{self.__name__}.{name}".replace("torchtpu.device", "torch.tpu")
        if full_name in unavailable.REMEDIES:
            unavailable.refuse(full_name)
        super().__setattr__(name, value)


class DeviceModule(RefusesGooglesSettings):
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
