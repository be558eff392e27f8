"""Which devices there are. Each process drives one chip, whichever index names it."""

import multiprocessing
from typing import Any

import torch

from torchtpu.native import core

Device = torch.device | str | int | None


def is_available() -> bool:
    """True once torchtpu is imported, since a stand-in serves where there is no chip."""
    return True


def device_count() -> int:
    """One, or in a job the number of ranks on this host."""
    return int(core().device_count())


def current_device() -> int:
    return int(core().device_index())


def set_device(device: Device) -> None:
    """Before the first tensor, a rank may choose the index that its tensors report."""
    chosen = _parse(device)
    if multiprocessing.parent_process() and not is_initialized():  # Its job is not known yet.
        core().raise_device_count((chosen.index or 0) + 1)
    core().select_device(chosen)


def check_device(device: Device) -> None:
    core().check_device(_parse(device))


def _parse(device: Device) -> torch.device:
    if not isinstance(device, str | torch.device):
        return torch.device("tpu") if device is None or device < 0 else torch.device("tpu", device)
    if torch.device(device).type != "tpu":
        raise ValueError(f"Expected a tpu device, but got {device}. Use 'tpu' or 'tpu:0'.")
    return torch.device(device)


class device:
    """A context in which `device` is the current device."""

    def __init__(self, device: Device) -> None:
        check_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class device_of(device):
    """The same, for the device of a tensor or a storage, if that is a `tpu` one."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


def init() -> None:
    """Start the runtime now, and not at the first use of the device."""
    core().ensure_started()


def is_initialized() -> bool:
    return bool(core().is_started()) and not is_in_bad_fork()


def is_in_bad_fork() -> bool:
    return bool(core().is_in_bad_fork())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_device_capability(device: Device = None) -> tuple[int, int]:
    """That of the first GPU with bfloat16, which is what scripts ask it for."""
    check_device(device)
    return 8, 0


def is_tf32_supported() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
