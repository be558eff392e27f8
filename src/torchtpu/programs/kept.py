"""The programs that stay in memory, bounded by their size."""

import os
import random

from torchtpu.native import core
from torchtpu.programs.variants import Variant
from torchtpu.runtime import environment
from torchtpu.runtime.lru import Lru
from torchtpu.runtime.notices import warn_once
from torchtpu.runtime.platform import platform

# A loaded program takes about this much, and a multiple of its size on disk.
_BYTES_OF_ANY_PROGRAM, _GROWTH, _GROWTH_ON_CPU = 128 << 10, 2, 16
_SHARE_OF_HOST_MEMORY = 1 / 16
# The CPU client maps pages for each kernel. More would come near Linux's limit on mappings.
_MOST_BYTES_ON_CPU = 2 << 30
# Adding up the sizes is slow, so it waits for this many new programs.
_ADDED_BETWEEN_COUNTS = 32
_SHARE_DROPPED = 1 / 16
_RETURNS_OF_A_LOOP = 128


def _limit() -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = int(host * _SHARE_OF_HOST_MEMORY / environment.ranks_on_host())
    default = min(share, _MOST_BYTES_ON_CPU) if platform() == "cpu" else share
    return environment.program_memory() or default


def _bytes_of(variants: list[Variant]) -> int:
    growth = _GROWTH_ON_CPU if platform() == "cpu" else _GROWTH
    return sum(_BYTES_OF_ANY_PROGRAM + growth * variant.nbytes for variant in variants)


class Kept:
    """Drops programs at random. By age, a loop that just fails to fit would lose every one."""

    def __init__(self) -> None:
        self._variants: dict[int, list[Variant]] = {}
        self._dropped: Lru[int, bool] = Lru(1 << 16)
        self._added = self._returns = 0
        self._random = random.Random(0)

    def variants_of(self, digest: int) -> list[Variant]:
        return self._variants.get(digest, [])

    def keep(self, digest: int, variants: list[Variant]) -> list[Variant]:
        self._added += 1
        if self._added % _ADDED_BETWEEN_COUNTS == 0:
            self._make_room()
        if digest not in self._variants and self._dropped.get(digest):
            self._note_return()
        self._variants[digest] = variants
        return variants

    def _make_room(self) -> None:
        total = sum(map(_bytes_of, list(self._variants.values())))
        if total <= _limit():
            return
        for digest in self._random.sample(list(self._variants), len(self._variants)):
            total -= _bytes_of(self._variants.pop(digest, []))
            self._dropped.put(digest, True)
            if total <= _limit() * (1 - _SHARE_DROPPED):
                break
        core().forget_executables()

    def _note_return(self) -> None:
        self._returns += 1
        if self._returns == _RETURNS_OF_A_LOOP:
            warn_once(
                "too many programs",
                f"This job uses more programs than fit in {_limit() >> 20} MB of host memory, so "
                "some are loaded again and again. Use fewer distinct shapes, or raise "
                "TORCH_TPU_PROGRAM_MEMORY_MB.",
            )
