"""`torchtpu doctor`. It starts no runtime and claims no chip."""

import collections
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable, Iterator

import torchtpu
from _torchtpu_early.chips import find_chips
from torchtpu.cache import files
from torchtpu.native import loader
from torchtpu.native.folders import program_folder
from torchtpu.runtime import environment, tpu_host
from torchtpu.runtime.chips import CHIPS, format_bytes
from torchtpu.runtime.platform import check_device_files, chosen_platform, emulated_chip


def _versions() -> Iterator[str]:
    yield f"torchtpu {torchtpu.__version__}, Python {platform.python_version()}"
    yield platform.platform()
    packages = ("torch", "jax", "jaxlib", "libtpu")
    found = {p: next(iter(importlib.metadata.distributions(name=p)), None) for p in packages}
    yield ", ".join(f"{p} {d.version if d else 'not installed'}" for p, d in found.items())
    if missing := [package for package in packages[:3] if not found[package]]:
        raise RuntimeError(f"{missing[0]} is missing. Run `pip install .` in a clone of torchtpu.")


def _platform() -> Iterator[str]:
    name = chosen_platform()
    yield name if name == "tpu" else f"{name}, as a stand-in: nothing runs on a TPU"
    if name == "tpu":
        check_device_files()
    allowed = os.environ.get("JAX_PLATFORMS") or name
    if name not in allowed.replace("gpu", "cuda").split(","):
        raise RuntimeError(f"JAX_PLATFORMS is {allowed!r}, which leaves out {name}. Unset it.")
    if name == "tpu":
        tpu_host.check_can_start()
    elif not tpu_host.has_libtpu():
        yield "no libtpu: `torchtpu check` and `estimate` lower programs, and do not compile them"
    if chip := emulated_chip():
        yield f"emulating {chip.name}"


def _chips() -> Iterator[str]:
    found = collections.Counter(find_chips())
    for name, count in found.items():
        memory = f", each with {format_bytes(CHIPS[name].hbm_bytes)}" if name in CHIPS else ""
        yield f"{count} x {name}{memory}"
    if not found:
        yield "none"
        return
    yield f"visible: {', '.join(map(str, tpu_host.visible_chips()))}"
    if tpu_host.holders():
        raise RuntimeError(tpu_host.remedy_for_failed_start())


def _compiler() -> Iterator[str]:
    found, library = shutil.which(loader.compiler()), loader.library_path()
    yield found or f"{loader.compiler()} not found"
    yield f"core: {library}" if library.exists() else "core: not built yet; run `torchtpu build`"
    loader.check_build_folder()
    if not (found or library.exists()):
        raise RuntimeError("torchtpu needs a C++ compiler. Install g++, or set CXX.")


def _cache() -> Iterator[str]:
    entries = files.entries()
    used = format_bytes(sum(entry.nbytes for entry in entries))
    yield f"{program_folder()}: {len(entries)} programs, {used}"
    if files.size_limit():
        files.check_usable()


def _settings() -> Iterator[str]:
    prefixes = ("TORCH_TPU_", "TPU_", "LIBTPU_", "JAX_", "XLA_")
    yield from (f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(prefixes))
    yield f"initial mode: {environment.initial_mode()[0]}"
    environment.refuses_host_fallback()


_SECTIONS: dict[str, Callable[[], Iterator[str]]] = {
    "versions": _versions,
    "platform": _platform,
    "chips": _chips,
    "compiler": _compiler,
    "cache": _cache,
    "settings": _settings,
}


def doctor() -> int:
    problems = []
    for title, section in _SECTIONS.items():
        try:
            for number, line in enumerate(section()):
                print(f"{'' if number else title + ':':<10}{line}")
        except (OSError, RuntimeError, ValueError) as error:
            problems.append(f"problem:  {error}")
    print("\n".join(problems) or "Nothing is wrong.")
    return int(bool(problems))
