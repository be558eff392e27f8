"""The `"tpu_dist"` backend of `torch.distributed`."""

from typing import Any

import torch.distributed as dist

from torchtpu.runtime import launch

_NAMES = ("tpu_dist", "tpu")  # The first becomes the device's default.


def register() -> None:
    if dist.is_available():
        launch.is_rank_of_torchrun()
        for name in _NAMES:
            dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu"])


def _create(options: Any, _: object) -> Any:
    from torchtpu.distributed.group import create_backend  # Imports JAX.

    return create_backend(options)
