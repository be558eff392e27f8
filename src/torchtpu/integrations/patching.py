"""Two ways to put our function in the place of a library's."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function replaces this one, and gets it as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return replace


def everywhere(module: Any, name: str, new: Any) -> None:
    """Also in the modules that have imported it by name already."""
    old = getattr(module, name)
    for each in [*sys.modules.values()]:
        if getattr(each, "__dict__", {}).get(name) is old:
            setattr(each, name, new)
