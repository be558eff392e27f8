"""Warnings that a process should see only once, whatever its warning filters."""

import warnings

_given: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _given:
        _given.add(topic)
        warnings.warn(message, stacklevel=2)
