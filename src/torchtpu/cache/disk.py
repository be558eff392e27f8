"""Executables on disk, keyed by a program's structure so that a hit skips lowering too."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import torch

from torchtpu.cache import files
from torchtpu.runtime import client, jax_internals, libtpu_flags, tpu_host
from torchtpu.runtime.platform import emulated_chip

# JAX turns these into XLA's compile options. A program may change them at any time.
_JAX_OPTIONS = (
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_compiler_enable_remat_pass",
    "jax_use_shardy_partitioner",
    "jax_xla_profile_version",
)


@functools.cache
def installation() -> dict[str, object]:
    """The parts of the toolchain that are settled once the device has started."""
    device = client.device()
    package = Path(__file__).parent.parent
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))
    return {
        "hardware": jax_internals.cpu_fingerprint()
        if device.platform == "cpu"
        else device.device_kind,
        "runtime": f"{device.platform} {device.client.platform_version}",
        "torchtpu": sources.hexdigest(),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "jax": f"{jax.__version__} with jaxlib {jaxlib.version.__version__}",
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "LIBTPU_INIT_ARGS": libtpu_flags.affecting_programs(),
        "TORCH_TPU_EMULATE": chip.name if (chip := emulated_chip()) else "",
    }


def toolchain() -> dict[str, object]:
    """Everything besides the program that its executable depends on, each part by its name."""
    settings = jax.config.values
    return installation() | {name: str(settings.get(name)) for name in _JAX_OPTIONS}


def toolchain_prefix() -> str:
    """What the names of the entries that this process can use start with."""
    return hashlib.sha256(repr(toolchain()).encode()).hexdigest()[:16]


def _name(key: object) -> str:
    """The topology is outside the prefix, so one process can export or import a job's cache."""
    named = key, tpu_host.topology()
    return toolchain_prefix() + hashlib.sha256(repr(named).encode()).hexdigest()[:32]


def has(key: object) -> bool:
    return files.exists(_name(key))


def turn_to_compile(key: object) -> AbstractContextManager[None]:
    """Waits while another process compiles the program, which can then be loaded."""
    return files.locked(_name(key)) if _can_store() else contextlib.nullcontext()


def load(key: object, devices: Sequence[Any] = ()) -> tuple[Any, int] | None:
    """The executable that was stored under `key`, and its size."""
    serialized = files.read(_name(key))
    if serialized is None:
        return None
    try:
        executable = jax_internals.deserialize(serialized, devices or [client.device()])
    except jax.errors.JaxRuntimeError:
        return None
    is_ours = executable.local_devices() == [client.device()]
    return (executable, len(serialized)) if is_ours else None


def store(key: object, executable: Any) -> int:
    """Returns the size of the executable, or 0 if that is not known."""
    try:
        serialized = jax_internals.serialize(executable)
    except jax.errors.JaxRuntimeError:  # Some programs, such as those with callbacks, cannot be.
        return 0
    if _can_store():
        files.write(_name(key), serialized)
    return len(serialized)


def _can_store() -> bool:
    # A CPU executable that came from JAX's own cache serializes without its machine code.
    jax_has_cache = jax.config.values["jax_compilation_cache_dir"]
    is_second_hand = jax_has_cache and client.device().platform == "cpu"
    return bool(files.size_limit()) and not is_second_hand


def load_plan(key: int) -> bytes | None:
    return files.read(_name(key), files.PLAN)


def store_plan(key: int, plan: bytes) -> None:
    files.write(_name(key), plan, files.PLAN)
