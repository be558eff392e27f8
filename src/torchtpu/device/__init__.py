"""The `torch.tpu` module."""

import sys as _sys

from torch import OutOfMemoryError
from torch.accelerator import Graph as CUDAGraph

from torchtpu.device import amp, compiler, distributed, nvtx, ops, profiler
from torchtpu.device import attributes as _attributes
from torchtpu.device import random as _random
from torchtpu.device import selection as _selection
from torchtpu.device.capturing import capture, graph, is_current_stream_capturing
from torchtpu.device.distributed import topology_aware_mesh
from torchtpu.device.matmul_precision import Precision, precision
from torchtpu.device.memory import (
    empty_cache,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torchtpu.device.modes import EagerMode, get_eager_mode, set_eager_mode
from torchtpu.device.properties import TpuVersion, get_device_name, get_device_properties
from torchtpu.device.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
    set_rng_state_all,
)
from torchtpu.device.selection import (
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_capability,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
)
from torchtpu.device.shapes import mark_dynamic, set_dynamic_shapes
from torchtpu.device.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
    synchronize,
    wait_for_compiles,
)
from torchtpu.runtime.platform import platform
from torchtpu.runtime.statistics import reset_stats, stats

manual_seed_all = manual_seed
seed_all = seed
ipc_collect = empty_cache
reset_max_memory_allocated = reset_peak_memory_stats
StreamContext = stream
default_generators = (_random.default_generator(),)

# PyTorch looks these up by name.
_is_in_bad_fork = _selection.is_in_bad_fork
_lazy_init = init
_initialized = True  # Otherwise checkpointing would not replay random numbers.

_sys.modules[__name__].__class__ = _attributes.DeviceModule

__all__ = [
    "CUDAGraph",
    "EagerMode",
    "Event",
    "OutOfMemoryError",
    "Precision",
    "Stream",
    "StreamContext",
    "TpuVersion",
    "amp",
    "capture",
    "compiler",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "graph",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "manual_seed",
    "manual_seed_all",
    "mark_dynamic",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "nvtx",
    "ops",
    "platform",
    "precision",
    "profiler",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_dynamic_shapes",
    "set_eager_mode",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stats",
    "stream",
    "synchronize",
    "topology_aware_mesh",
    "wait_for_compiles",
]
