"""Settings that come from environment variables."""

import os
from collections.abc import Sequence
from typing import Literal

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
# Lowering holds the GIL, so more workers than this would find nothing to do.
_MOST_WORKERS = 32


def choice(name: str, allowed: Sequence[str]) -> str | None:
    """The variable's value in lower case, or None when it is unset or empty."""
    value = os.environ.get(name, "").strip().lower()
    if value and value not in allowed:
        raise ValueError(
            f"Unknown value {os.environ[name]!r} for {name}. "
            f"Set it to one of {', '.join(allowed)}, or unset it."
        )
    return value or None


def initial_mode() -> tuple[str, bool]:
    """The eager mode's name, and whether to check for NaN and Inf."""
    check_finite = flag("TORCH_TPU_CHECK_FINITE")
    if name := choice("TORCH_TPU_MODE", ("debug", "strict", "fused")):
        mode = name
    elif check_finite or flag("TORCH_TPU_LAUNCH_BLOCKING"):
        mode = "debug"
    else:
        mode = "fused" if flag("TORCH_TPU_DEFER_AND_FUSE") else "strict"
    if check_finite and mode != "debug":
        raise ValueError("TORCH_TPU_CHECK_FINITE needs TORCH_TPU_MODE to be debug, or unset.")
    return mode, check_finite


def dynamic_shapes() -> bool | Literal["always"]:
    value = choice("TORCH_TPU_DYNAMIC_SHAPES", (*_TRUE, *_FALSE, "always"))
    return "always" if value == "always" else value not in _FALSE


def refuses_host_fallback() -> bool:
    return choice("TORCH_TPU_HOST_FALLBACK", ("warn", "error")) == "error"


def shows_progress() -> bool:
    return choice("TORCH_TPU_PROGRESS", _TRUE + _FALSE) not in _FALSE


def logs_compiles() -> bool:
    return choice("TORCH_TPU_LOGS", ("compiles",)) is not None


def bridges_libraries() -> bool:
    return choice("TORCH_TPU_INTEGRATIONS", _TRUE + _FALSE) not in _FALSE


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def compile_workers() -> int:
    cores = len(os.sched_getaffinity(0)) // ranks_on_host()
    return _count("TORCH_TPU_COMPILE_WORKERS") or max(1, min(cores, _MOST_WORKERS))


def program_memory() -> int:
    """In bytes, or 0 if it is not set."""
    return _count("TORCH_TPU_PROGRAM_MEMORY_MB") << 20


def check_settings() -> None:
    """So that a bad value is reported at the start, and not at some later op."""
    refuses_host_fallback(), shows_progress(), logs_compiles(), compile_workers(), program_memory()


def _count(name: str) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"{name} is {text!r}. Set it to a whole number above 0, or unset it.")
    return int(text or 0)


def flag(name: str) -> bool:
    return choice(name, _TRUE + _FALSE) in _TRUE
