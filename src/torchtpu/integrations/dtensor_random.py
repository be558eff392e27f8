"""Gives each shard of a DTensor its own random numbers, in compiled graphs and captures too.

For any device but CUDA, PyTorch does this by copying the generator's state through tensors.
"""

from typing import Any

import torch
from torch._prims import rng_prims
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor._random import OffsetBasedRNGTracker
from torch.utils._python_dispatch import TorchDispatchMode

from torchtpu.device.random import at_offset, default_generator

_general = OffsetBasedRNGTracker._distribute_region


class _AtOffset(TorchDispatchMode):
    def __init__(self, start: int, end: int) -> None:
        super().__init__()
        self._offsets = start, end

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return rng_prims.run_dtensor_rng_op(*self._offsets, op, *args, **(kwargs or {}))


def _region(self: Any, spec: Any, generator: torch.Generator | None = None) -> Any:
    if self._device.type != "tpu" or not self.distribute_region_enabled:
        return _general(self, spec, generator)
    offsets = self._compute_rng_offsets(spec)
    if _are_we_tracing():
        return _AtOffset(*offsets)
    return at_offset(generator or default_generator(), *offsets)


OffsetBasedRNGTracker._distribute_region = _region  # type: ignore[method-assign]
