"""Learns which sizes vary, by where in the user's program an op is called."""

import dataclasses
import sys
from collections.abc import Hashable
from pathlib import Path

import torch
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu.native import core
from torchtpu.padding.buckets import bucket
from torchtpu.runtime import marks
from torchtpu.runtime.lru import Lru

# A loop over a model's layers or parameters meets many sizes, but all within one turn.
_TURNS_WITH_NEW_SIZES, _SIZES_IN_A_ROW, _SIZES = 3, 4, 32
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


@dataclasses.dataclass
class _History:
    sizes: set[int] = dataclasses.field(default_factory=set)
    turns: set[int] = dataclasses.field(default_factory=set)
    varies: bool = False

    def note(self, size: int) -> bool:
        """Whether the size is now known to vary."""
        if not self.varies and size not in self.sizes:
            self.sizes.add(size)
            self.turns.add(core().turn())
            self.varies = (
                len(self.turns) >= _TURNS_WITH_NEW_SIZES
                or len(self.sizes) >= _SIZES
                or self.sizes.issuperset(range(size - _SIZES_IN_A_ROW + 1, size))
            )
            if self.varies:  # The sizes seen so far would go on getting programs of their own.
                core().forget_unsettled_plans()
        return self.varies


_sites: Lru[Hashable, dict[Hashable, _History]] = Lru(8192)


class Site:
    """One op, called from one line, within one module."""

    def __init__(self, op: OpOverload, ranks: tuple[int, ...]) -> None:
        key = (op, ranks, _caller())
        self._histories = _sites.get(key) or _sites.put(key, {})

    def bound_if_varying(self, name: Hashable, size: int, is_batch: bool) -> int:
        return bucket(size, is_batch) * self._histories.setdefault(name, _History()).note(size)

    def bound(self, name: Hashable, size: int, is_batch: bool) -> int:
        return marks.bound_for(size) or self.bound_if_varying(name, size, is_batch)


def _caller() -> Hashable:
    if node := torch._C._current_autograd_node():
        return node.name()
    line = None
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is _MODULE_CALL:
            return line, _identity(frame.f_locals["self"])
        if line is None and not frame.f_code.co_filename.startswith(_LIBRARIES):
            line = frame.f_code, frame.f_lasti
        frame = frame.f_back
    return line


_identities = WeakIdKeyDictionary()


def _identity(module: torch.nn.Module) -> object:
    """Unlike an id, it is not passed on to the next module at that address."""
    return _identities.setdefault(module, object())
