"""The options that the user has given XLA. They apply to what is launched while they are set."""

from typing import Any

from torchtpu.native import core
from torchtpu.runtime.digest import digest

Options = tuple[tuple[str, Any], ...]

_current: Options = ()


def current() -> Options:
    return _current


def name_with(program: int) -> int:
    """The name of a program that is compiled with the current options."""
    return digest(program, _current) if _current else program


def switch(options: dict[str, Any]) -> None:
    global _current
    core().flush()
    _current = (*sorted(options.items()),)
    core().set_compiler_options(name_with(0))
