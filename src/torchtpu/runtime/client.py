"""Starts JAX on the chosen platform, and pins the JAX settings that our programs depend on."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import torch

from torchtpu.native import core
from torchtpu.runtime import jax_internals, job, tpu_host
from torchtpu.runtime.platform import platform


@functools.cache
def device() -> Any:
    """This process's one JAX device."""
    name, joined = platform(), job.current()
    if name == "tpu":
        tpu_host.check_can_start()
        if not joined:
            os.environ.update(tpu_host.variables_for_one_chip(core().device_index()))
    elif name == "cuda":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not getattr(jax.config, "jax_platforms", None):  # Left to itself, JAX starts libtpu too.
        jax.config.update("jax_platforms", "cpu" if name == "cpu" else f"{name},cpu")
    try:
        found = joined.connect(name) if joined else jax.local_devices(backend=name)[0]
    except torch.distributed.DistError:
        raise
    except RuntimeError as error:
        remedy = "Check that JAX_PLATFORMS allows it."
        raise RuntimeError(
            f"The tpu device could not start on platform {name!r}: {error}\n"
            f"{tpu_host.remedy_for_failed_start() if name == 'tpu' else remedy} "
            "To use the CPU stand-in, set TORCH_TPU_PLATFORM=cpu."
        ) from error
    # DataLoader workers fork. They are safe, since a child that uses the device gets an error.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
    return found


@functools.cache
def total_memory() -> int:
    if limit := (device().memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
