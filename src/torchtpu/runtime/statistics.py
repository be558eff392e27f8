"""Running totals of the device's work."""

import collections
import dataclasses
from typing import Any

from torchtpu.native import core


@dataclasses.dataclass
class _Totals:
    compiles: int = 0
    compile_seconds: float = 0.0
    disk_hits: int = 0
    first_launches: int = 0
    host_fallbacks: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )


totals = _Totals()


class Stats(dict[str, Any]):
    """A snapshot, whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"No statistic is called {name!r}. They are: {', '.join(self)}.")
        return self[name]


def stats() -> Stats:
    """Totals since the process began, or since `reset_stats()`. Reading them runs nothing."""
    ops, launches, syncs = core().counters()
    return Stats(
        ops=ops,
        launches=launches,
        compiles=totals.compiles,
        compile_seconds=totals.compile_seconds,
        cache_hits=max(0, launches - totals.first_launches),
        disk_hits=totals.disk_hits,
        syncs=syncs,
        host_fallbacks=dict(totals.host_fallbacks),
    )


def reset_stats() -> None:
    """Set every total to zero."""
    core().reset_counters()
    vars(totals).update(vars(_Totals()))
