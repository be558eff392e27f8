"""Tells state that a step only adds to, such as a count of its calls, from state that steers it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torchtpu.capture.reachable import PLAIN, Reachable

_USES = "eq ne lt le gt ge bool mod divmod floordiv truediv mul pow and rshift neg float"
_REFLECTED_USES = "rsub rmod rfloordiv rtruediv rmul rpow"


class _Count(int):
    """It notes any use but having a number added."""

    uses: list[str]

    def __add__(self, other: int) -> Any:
        return _count(int(self) + other, self.uses) if type(other) is int else NotImplemented

    def __sub__(self, other: int) -> Any:
        return self + -other

    __radd__ = __add__
    __hash__ = int.__hash__


def _count(value: int, uses: list[str]) -> _Count:
    count = _Count(value)
    count.uses = uses
    return count


def _noting(name: str) -> Callable[..., Any]:
    def method(self: _Count, *others: Any) -> Any:
        self.uses.append(name)
        return getattr(int, name)(self, *others)

    return method


for _name in f"{_USES} {_REFLECTED_USES}".split():
    setattr(_Count, f"__{_name}__", _noting(f"__{_name}__"))


class Tallies:
    def __init__(self) -> None:
        # Integers that the step changes, and lists to which it appends plain values.
        self._counts: set[tuple[int, Any]] = set()
        self.lists: dict[str, list[Any]] = {}
        # Those of the counts that the latest recording did not use.
        self.unused: dict[tuple[int, Any], str] = {}

    def learn(self, before: Reachable, after: Reachable) -> None:
        for key, place in after.places.items():
            old = before.places.get(key, place).value
            is_settable = hasattr(place.container, "__setitem__")
            if type(old) is type(place.value) is int and old != place.value and is_settable:
                self._counts.add(key)
        for items, length, name in before.lengths.values():
            added = items[length:] if type(items) is list else []
            if added and all(isinstance(item, PLAIN) for item in added):
                self.lists[name] = items

    @contextlib.contextmanager
    def watching(self, before: Reachable) -> Iterator[None]:
        counts = [key for key in before.places if key in self._counts]
        uses: dict[Any, list[str]] = {k: [] for k in counts if type(before.places[k].value) is int}
        for key, its_uses in uses.items():
            container, name, value, _ = before.places[key]
            container[name] = _count(value, its_uses)
        try:
            yield
        finally:
            for key in uses:
                container, name, *_ = before.places[key]
                if isinstance(container[name], _Count):
                    container[name] = int(container[name])
            self.unused = {key: before.places[key].name for key in uses if not uses[key]}
