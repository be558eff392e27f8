"""Builds the core once for each torch version, Python ABI and source hash, and loads it."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, cast

import ninja
import torch

from torchtpu.native.folders import build_folder, check_private
from torchtpu.native.turns import turn

if TYPE_CHECKING:
    from torchtpu.native.core import Core

_NAME = "torchtpu_core"
_SOURCES = Path(__file__).parent / "csrc"
# Only a wheel from `make wheel` has this folder. A library's name says what it was built for.
_PREBUILT = Path(__file__).parent / "prebuilt"
_SCRATCH_PREFIX = "building-"
_LOG_LINES_SHOWN = 30

# A process of its own, since we may be in the middle of `import torch`.
_BUILD_SCRIPT = f"""
import sys
from torch.utils.cpp_extension import load
load("{_NAME}", [sys.argv[1] + "/core.cpp"], extra_include_paths=[sys.argv[2]],
     extra_cflags=["-O2", "-g0", "-std=c++20", "-fvisibility=hidden", "-fno-plt"],
     build_directory=sys.argv[1])
"""


def compiler() -> str:
    return os.environ.get("CXX", "c++")


def library_path() -> Path:
    digest = hashlib.sha256(f"{_BUILD_SCRIPT}{torch.version.git_version}".encode())
    for source in sorted(_SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    abi = sysconfig.get_config_var("SOABI")
    return build_folder() / f"{torch.__version__}-{abi}-{digest.hexdigest()[:16]}.so"


def build() -> Path:
    """Return the built library's path, building it first unless some process has."""
    library = library_path()
    if (prebuilt := _PREBUILT / library.name).exists():
        return prebuilt
    if not library.exists():
        _build_in_turn(library)
    check_build_folder()
    return library


def check_build_folder() -> None:
    try:
        for path in filter(Path.exists, (build_folder(), library_path())):
            check_private(path)
    except PermissionError as error:
        raise RuntimeError(
            f"torchtpu will not keep its core in {build_folder()}, since it is code: {error}. "
            "Set TORCH_TPU_BUILD_DIR to a new folder that only you or root can write to."
        ) from None


def _build_in_turn(library: Path) -> None:
    if not shutil.which(compiler().split()[0]):
        raise RuntimeError(
            f"torchtpu needs a C++ compiler to build its core once, but found no {compiler()!r}. "
            "Install one (on Debian or Ubuntu: apt install g++), or name it in CXX."
        )
    waiting = functools.partial(_say, "waiting for another process to build the C++ core")
    with contextlib.ExitStack() as held:
        try:
            library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            check_build_folder()
            held.enter_context(turn(library.with_suffix(".lock"), waiting))
        except OSError as error:
            raise RuntimeError(
                f"torchtpu cannot build its core in {library.parent}: {error.strerror}. "
                "Set TORCH_TPU_BUILD_DIR to a folder you can write to."
            ) from error
        if not library.exists():
            _compile(library)


def _compile(library: Path) -> None:
    _say(f"building the C++ core for torch {torch.__version__}; this takes a minute, once")
    start = time.monotonic()
    prefix = _SCRATCH_PREFIX + library.stem
    environment = os.environ | {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR]),
    }
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as scratch:
        # One translation unit, because parsing PyTorch's headers is most of the work.
        sources = (source.relative_to(_SOURCES) for source in sorted(_SOURCES.rglob("*.cpp")))
        Path(scratch, "core.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
        result = subprocess.run(
            [sys.executable, "-P", "-c", _BUILD_SCRIPT, scratch, _SOURCES],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if library.exists():  # Another process built it while this one was suspended.
            return
        if result.returncode != 0:
            log = library.with_suffix(".log")
            log.write_text(result.stdout + result.stderr)
            ending = "\n".join(result.stderr.splitlines()[-_LOG_LINES_SHOWN:])
            raise RuntimeError(
                f"torchtpu could not build its core with {compiler()!r}. It needs a C++20 compiler "
                f"(set CXX to choose one) and Python's headers. The log is {log}:\n{ending}"
            )
        built = Path(scratch, f"{_NAME}.so")
        built.chmod(0o755)  # The umask may have let a group write to it.
        built.replace(library)
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    _say(f"built {library} in {time.monotonic() - start:.0f} s")


def _say(message: str) -> None:
    print(f"torchtpu: {message}", file=sys.stderr, flush=True)


@functools.cache
def core() -> "Core":
    """The extension module. Loading it registers nothing."""
    spec = importlib.util.spec_from_file_location(_NAME, build())
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast("Core", module)
