"""Settings that come from environment variables."""

import os
from collections.abc import Sequence

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def choice(name: str, allowed: Sequence[str]) -> str | None:
    """The variable's value in lower case, or None when it is unset or empty."""
    value = os.environ.get(name, "").strip().lower()
    if value and value not in allowed:
        raise ValueError(
            f"Unknown value {os.environ[name]!r} for {name}. "
            f"Set it to one of {', '.join(allowed)}, or unset it."
        )
    return value or None


def flag(name: str) -> bool:
    return choice(name, _TRUE + _FALSE) in _TRUE
