"""`torch.tpu.compiler`: options for XLA."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torchtpu.device.selection import init as _init
from torchtpu.runtime import user_options as _user_options
from torchtpu.runtime.notices import warn_once as _warn_once
from torchtpu.runtime.platform import platform as _platform

__all__ = ["custom_compiler_options"]

_EXCESS_PRECISION = "xla_allow_excess_precision"
# JAX has its own names for these, and takes XLA's `EffortLevel`.
_LEVELS = ("xla_optimization_level", "xla_memory_fitting_level")
_EFFORTS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, Any]) -> Iterator[None]:
    """Compile what the whole process runs within a block with these options. Blocks may nest."""
    if not isinstance(options, Mapping):
        raise TypeError(f"custom_compiler_options takes a dict, but got {options!r}.")
    _init()
    given = dict(filter(None, (_for_jax(name, str(value)) for name, value in options.items())))
    before = dict(_user_options.current())
    _user_options.switch(before | given)
    try:
        yield
    finally:
        others = {name: value for name, value in _user_options.current() if name not in given}
        _user_options.switch(others | {name: before[name] for name in given if name in before})


@functools.cache
def _for_jax(name: str, text: str) -> tuple[str, Any] | None:
    import jax

    from torchtpu.runtime import compiler

    if name in _LEVELS:
        if text not in _EFFORTS:
            raise ValueError(f"{name} must be one of {', '.join(_EFFORTS)}, but is {text!r}.")
        return name.removeprefix("xla_"), _EFFORTS[text]
    if name.startswith(("xla_tpu_", "xla_jf_", "xla_sc_")) and _platform() != "tpu":
        _warn_once(name, f"{name} is for the TPU compiler, so the stand-in leaves it out.")
        return None
    value = {"true": True, "false": False}.get(text.lower(), text)
    try:
        compiler.compile_function(lambda: 0, (), (), given=((name, value),))
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"XLA refuses {name}={text!r}: {error} Correct it or remove it.") from None
    return name, value


def _allows_excess_precision() -> bool:
    return bool(dict(_user_options.current()).get(_EXCESS_PRECISION))


def _allow_excess_precision(allows: bool) -> None:
    if not isinstance(allows, bool):
        raise TypeError(f"allow_excess_precision must be True or False, but got {allows!r}.")
    others = {name: value for name, value in _user_options.current() if name != _EXCESS_PRECISION}
    _user_options.switch(others | ({_EXCESS_PRECISION: True} if allows else {}))
