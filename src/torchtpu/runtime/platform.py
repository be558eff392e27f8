"""Which PJRT client stands behind the device. Nothing here imports JAX."""

import functools
import importlib.util
import os
from pathlib import Path

from _torchtpu_early.chips import find_chips, is_tpu_vm
from torchtpu.runtime import environment
from torchtpu.runtime.chips import CHIPS, Chip
from torchtpu.runtime.notices import warn_once

PLATFORMS = ("tpu", "cuda", "cpu")
_CUDA_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")


@functools.cache
def chosen_platform() -> str:
    if forced := environment.choice("TORCH_TPU_PLATFORM", PLATFORMS):
        return forced
    if is_tpu_vm():
        return "tpu"
    return "cuda" if _jax_can_use_a_gpu() else "cpu"


@functools.cache
def emulated_chip() -> Chip | None:
    name = environment.choice("TORCH_TPU_EMULATE", [*CHIPS])
    if name and chosen_platform() == "tpu":
        raise ValueError(
            f"TORCH_TPU_EMULATE is {name!r}, but the device is a real TPU. "
            "Unset it, or set TORCH_TPU_PLATFORM=cpu."
        )
    return CHIPS[name] if name else None


def has_tpu_limits() -> bool:
    """Whether memory is made of tiles, and ops that a TPU lacks run on the host."""
    return chosen_platform() == "tpu" or emulated_chip() is not None


def is_plain_cpu() -> bool:
    """Whether to take the CPU client's short cuts. An emulation does what a TPU would."""
    return chosen_platform() == "cpu" and emulated_chip() is None


def platform() -> str:
    """Where XLA runs the device's programs: `"tpu"`, or the stand-in `"cuda"` or `"cpu"`."""
    name = chosen_platform()
    if name == "tpu":
        _check_device_files_once()
    else:
        warn_once(
            "stand-in",
            f"The tpu device is not running on a TPU: XLA's {name} client is its stand-in. "
            "Timings say nothing about a TPU.",
        )
    return name


def check_device_files() -> None:
    if is_tpu_vm() and not find_chips():
        raise RuntimeError(
            "This machine has TPU chips, but none has a device file here, in /dev/vfio or as "
            "/dev/accel*. Start the container with those devices, or with --privileged. "
            "To use the CPU stand-in, set TORCH_TPU_PLATFORM=cpu."
        )


_check_device_files_once = functools.cache(check_device_files)


def keep_libtpu_off_the_network() -> None:
    """Without a chip, libtpu would ask the cloud metadata server for one."""
    if not find_chips():
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def _jax_can_use_a_gpu() -> bool:
    allowed = os.environ.get("JAX_PLATFORMS") or "cuda"
    return (
        bool({"cuda", "gpu"} & set(allowed.split(",")))
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and Path("/dev/nvidiactl").exists()
        and any(importlib.util.find_spec(plugin) for plugin in _CUDA_PLUGINS)
    )
