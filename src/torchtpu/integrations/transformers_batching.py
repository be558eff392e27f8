"""Transformers' continuous batching, which `generate_batch` and `transformers serve` use."""

import contextvars
from typing import Any

import torch

from torchtpu import device
from torchtpu.integrations.patching import around
from torchtpu.runtime.platform import platform

# The CPU stand-in's memory is the host's, which everything else needs too.
_SHARE_OF_THE_HOST = 1 / 8

_sizes_for_us = contextvars.ContextVar("sizes_for_us", default=False)


def size_the_pool(batching: Any) -> None:
    """It asks for memory without naming a device, and would get the host's."""

    @around(batching.ContinuousBatchingManager, "_run_probe_and_infer_num_sectors")
    def _size(original: Any, self: Any, *args: Any, **options: Any) -> int:
        context = contextvars.copy_context()
        context.run(_sizes_for_us.set, self.model.device.type == "tpu")
        return int(context.run(original, self, *args, **options))

    @around(batching, "get_device_and_memory_breakdown")
    def _memory(original: Any) -> Any:
        if not _sizes_for_us.get():
            return original()
        device.synchronize()
        free, total = device.mem_get_info()
        taken = total - int(free * (_SHARE_OF_THE_HOST if platform() == "cpu" else 1))
        return torch.device("tpu"), total, taken, taken
