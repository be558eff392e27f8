"""Which devices there are. Each process drives one chip, which is always `tpu:0`."""

import dataclasses

import torch

from torchtpu.native import core
from torchtpu.runtime.platform import platform

Device = torch.device | str | int | None


def is_available() -> bool:
    """True once torchtpu is imported, since a stand-in serves where there is no chip."""
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    """Raises unless `device` is `tpu:0`."""
    if isinstance(device, str | torch.device):
        if torch.device(device).type != "tpu":
            raise ValueError(f"Expected a tpu device, but got {device}. Use 'tpu' or 'tpu:0'.")
        device = torch.device(device).index
    if device is not None and device > 0:
        raise RuntimeError(
            f"Invalid device index: tpu:{device} does not exist. "
            "Each process drives one chip, so use 'tpu' or 'tpu:0'."
        )


class device:
    """A context in which `device` is the current device."""

    def __init__(self, device: Device) -> None:
        set_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def init() -> None:
    """Start the runtime now, and not at the first use of the device."""
    core().ensure_started()


def is_initialized() -> bool:
    return bool(core().is_started()) and not is_in_bad_fork()


def is_in_bad_fork() -> bool:
    return bool(core().is_in_bad_fork())


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    total_memory: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    set_device(device)
    init()
    from torchtpu.runtime import client

    kind = client.device().device_kind
    name = kind if platform() == "tpu" else f"XLA {platform()} stand-in ({kind})"
    return DeviceProperties(name, platform(), client.total_memory())


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
