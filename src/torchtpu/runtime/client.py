"""Starts JAX on the chosen platform, and pins the JAX settings that our programs depend on."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch

from torchtpu.native import core
from torchtpu.runtime import jax_internals, job, tiles, tpu_host
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.runtime.platform import emulated_chip, has_tpu_limits, platform


@functools.cache
def device() -> Any:
    """This process's one JAX device."""
    name, joined = platform(), job.current()
    if name == "tpu":
        tpu_host.check_can_start()
        _check_jax_has_not_taken_chips(joined)
        if not joined:
            os.environ.update(tpu_host.variables_for_one_chip(core().device_index()))
    elif name == "cuda":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if _are_platforms_left_to_jax():  # It would start libtpu too, which claims every chip.
        jax.config.update("jax_platforms", "cpu" if name == "cpu" else f"{name},cpu")
    # DataLoader workers fork. They are safe, since a child that uses the device gets an error.
    jax_internals.skip_fork_warning()
    try:
        return joined.connect(name) if joined else jax.local_devices(backend=name)[0]
    except torch.distributed.DistError:
        raise
    except RuntimeError as error:
        remedy = "Check that JAX_PLATFORMS allows it."
        raise RuntimeError(
            f"The tpu device could not start on platform {name!r}: {error}\n"
            f"{tpu_host.remedy_for_failed_start() if name == 'tpu' else remedy} "
            "To use the CPU stand-in, set TORCH_TPU_PLATFORM=cpu."
        ) from error


def _check_jax_has_not_taken_chips(joined: job.Job | None) -> None:
    """libtpu reads our variables only once, as it starts."""
    if jax_internals.has_started("tpu") and (joined or jax.device_count("tpu") > 1):
        raise RuntimeError(
            "JAX started before the tpu device, and has taken its own choice of chips. Restart "
            "the process, and call torch.tpu.init() before JAX makes its first array."
        )


def _are_platforms_left_to_jax() -> bool:
    """On a TPU VM, importing JAX has already filled them in."""
    named = jax.config.values["jax_platforms"]
    return not named or (named == "tpu,cpu" and not os.environ.get("JAX_PLATFORMS"))


@functools.cache
def total_memory() -> int:
    limit = (device().memory_stats() or {}).get("bytes_limit")
    total = int(limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(total, chip.hbm_bytes) if (chip := emulated_chip()) else total


def bytes_on_device(dtype: torch.dtype, shape: Sequence[int]) -> int:
    if not has_tpu_limits():
        return math.prod(shape) * dtype.itemsize
    if device().platform == "tpu":
        return tiles.laid_out_bytes(device(), jax_dtype(dtype), tuple(shape))
    return tiles.modelled_bytes(jax_dtype(dtype), tuple(shape))


@contextlib.contextmanager
def pinned_settings() -> Iterator[None]:
    """Thread-local, so the user's own JAX code keeps its settings."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
        jax.core.eval_context(),
        jax_internals.constants_embedded(),
    ):
        yield
