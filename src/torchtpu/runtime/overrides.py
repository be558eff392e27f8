"""A setting of the whole process that blocks override, on any thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Overrides(Generic[T]):
    """The latest open block decides.

    Threads leave their blocks in any order, so restoring the value that a block found could
    bring back one whose own block has ended.
    """

    def __init__(self, apply: Callable[[T], None], otherwise: T) -> None:
        self._apply, self._otherwise = apply, otherwise
        self._open: dict[object, T] = {}
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def block(self, value: T) -> Iterator[None]:
        key = object()
        try:
            with self._lock:
                self._open[key] = value
                self._apply(value)
            yield
        finally:
            with self._lock:
                self._open.pop(key, None)
                self._apply(next(reversed(self._open.values()), self._otherwise))
