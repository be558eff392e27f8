"""Sizes that are known to be dynamic, so that tensors made with them are padded at once."""

from collections.abc import Hashable, Mapping

from torchtpu.native import core
from torchtpu.runtime.digest import digest

_bounds_by_owner: dict[Hashable, Mapping[int, int]] = {}
_bounds: dict[int, int] = {}


def bound_for(size: int) -> int:
    return _bounds.get(size, 0)


def add(owner: Hashable, bounds: Mapping[int, int]) -> None:
    _bounds_by_owner[owner] = bounds
    _publish()


def remove(owner: Hashable) -> None:
    del _bounds_by_owner[owner]
    _publish()


def _publish() -> None:
    global _bounds
    owned = list(_bounds_by_owner.values())
    _bounds = {size: bound for bounds in owned for size, bound in bounds.items()}
    core().set_marks(digest(sorted(_bounds.items())) if _bounds else 0)
