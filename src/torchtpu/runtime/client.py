"""Starts JAX on the chosen platform, and pins the JAX settings that our programs depend on."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax

import _torchtpu_boot
from torchtpu.runtime.platform import platform

_INSTALL_EXTRA = 'Install it from a clone of torchtpu with: pip install ".[tpu]"'


@functools.cache
def device() -> Any:
    """This process's one JAX device."""
    name = platform()
    if name == "tpu":
        _check_tpu_can_start()
    elif name == "cuda":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not getattr(jax.config, "jax_platforms", None):  # Left to itself, JAX starts libtpu too.
        jax.config.update("jax_platforms", "cpu" if name == "cpu" else f"{name},cpu")
    try:
        found = jax.local_devices(backend=name)[0]
    except RuntimeError as error:
        raise RuntimeError(
            f"The tpu device could not start on platform {name!r}: {error}\n"
            "Check that JAX_PLATFORMS allows it and that no other process holds the hardware, "
            "or set TORCH_TPU_PLATFORM=cpu to use the CPU stand-in."
        ) from error
    # DataLoader workers fork. They are safe, since a child that uses the device gets an error.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
    return found


def _check_tpu_can_start() -> None:
    if not _torchtpu_boot.find_chips():
        raise RuntimeError(
            "TORCH_TPU_PLATFORM is 'tpu', but this machine has no TPU chip. "
            "Unset it, or set it to 'cpu' to use the CPU stand-in."
        )
    if not importlib.util.find_spec("libtpu") and "TPU_LIBRARY_PATH" not in os.environ:
        raise RuntimeError(f"This machine has a TPU chip, but libtpu is missing. {_INSTALL_EXTRA}")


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
    ):
        yield
