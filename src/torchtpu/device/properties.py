"""What the chip is. A stand-in answers for the chip that it emulates, if any."""

import dataclasses
import enum
import math
from typing import Any

from torchtpu.device.selection import Device, check_device, init
from torchtpu.runtime.platform import emulated_chip, platform

_GIB = 1 << 30


class TpuVersion(enum.Enum):
    V5E = "TPU v5e"
    V5P = "TPU v5p"
    V6E = "TPU v6e"
    V7 = "TPU v7"
    V8I = "TPU v8i"
    V8T = "TPU v8t"


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    # What programs may use, which is a little less than a chip's `hbm_bytes_per_device`.
    total_memory: int
    version: TpuVersion | None
    devices_per_chip: int
    hbm_bytes_per_chip: int
    # NaN where there is no chip, so that a utilization made from it is no number.
    bf16_flops_per_chip: float
    sparse_cores_per_device: int = 0
    sparse_core_simd_width: int | None = None
    multi_processor_count: int = 1
    # As `get_device_capability` gives them.
    major: int = 8
    minor: int = 0

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.hbm_bytes_per_chip // self.devices_per_chip

    @property
    def bf16_flops_per_device(self) -> float:
        return self.bf16_flops_per_chip // self.devices_per_chip

    def topology(self, num_devices: int) -> str:
        """The usual shape of a slice of that many devices, as in `"2,2,1"`."""
        from torchtpu.runtime import slices

        if self.version is None:
            raise RuntimeError("The stand-in is not a slice. Name a chip in TORCH_TPU_EMULATE.")
        generation = "v7x" if self.version is TpuVersion.V7 else self.version.name.lower()
        return ",".join(map(str, slices.bounds(num_devices, generation)))


def get_device_properties(device: Device = None) -> DeviceProperties:
    check_device(device)
    init()
    from torchtpu.runtime import client, jax_internals

    kind, chip, memory = client.device().device_kind, emulated_chip(), client.total_memory()
    name = kind if platform() == "tpu" else f"XLA {platform()} stand-in ({kind})"
    name += f", emulating {chip.name}" if chip else ""
    core = (
        jax_internals.tpu_core(chip.kind if chip else kind) if chip or platform() == "tpu" else None
    )
    if core is None:
        return DeviceProperties(name, platform(), memory, None, 1, memory, math.nan)
    return _of_chip(core, name, memory)


def _of_chip(core: Any, name: str, memory: int) -> DeviceProperties:
    """JAX describes one TensorCore."""
    kind = core.chip_version
    cores, sparse = kind.num_physical_tensor_cores_per_chip, core.sparse_core
    version = TpuVersion.__members__.get("V" + kind.value.upper().strip("VX"))
    return DeviceProperties(
        version.value if version and platform() == "tpu" else name,
        platform(),
        memory,
        version,
        devices_per_chip=1 if kind.supports_megacore else cores,
        hbm_bytes_per_chip=round(cores * core.hbm_capacity_bytes / _GIB) * _GIB,
        bf16_flops_per_chip=cores * core.bf16_ops_per_second,
        sparse_cores_per_device=sparse.num_cores if sparse else 0,
        sparse_core_simd_width=sparse.num_lanes if sparse else None,
    )


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name
