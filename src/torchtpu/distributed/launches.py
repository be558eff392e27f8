"""A launch that several ranks must make, and why it may never finish."""

import collections
import json
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from torchtpu.distributed import watchdog
from torchtpu.runtime.job import Job

Ranks = tuple[int, ...]

_LONGEST_NAP = 0.001
# A peer may finish its part, and exit, a little before ours is done.
_SECONDS_AFTER_EXIT = 5.0
_SECONDS_BETWEEN_LOOKS = 0.5

_launches: collections.Counter[Ranks] = collections.Counter()


class Launch:
    def __init__(self, job: Job, ranks: Ranks, description: str, timeout: float) -> None:
        self._job, self._ranks, self._description, self._timeout = job, ranks, description, timeout
        self._exit_seen = float("inf")
        self._stall: Exception | None = None
        self._done: Any = None

    def follow(self, done: Any) -> None:
        """Call it once launched. `done` is a result that no other launch will be given."""
        _launches[self._ranks] += 1
        self._done, self._launches = done, [*_launches.items()]
        self._started = self._last_look = time.monotonic()
        watchdog.watch(self)

    def is_finished(self) -> bool:
        return bool(self._done.is_ready())

    def stall(self) -> Exception | None:
        """Why the launch, which is not finished, never will be."""
        now = time.monotonic()
        if self._stall is None and now > self._last_look + _SECONDS_BETWEEN_LOOKS:
            self._last_look = now
            if (absent := self._absent_peer()) and now > self._exit_seen + _SECONDS_AFTER_EXIT:
                self._stall = self._error(f"cannot finish: {absent}")
            elif absent:
                self._exit_seen = min(self._exit_seen, now)
            else:
                self._stall = self._peer_elsewhere()
        if self._stall is None and now > self._started + self._timeout:
            self._stall = self._error(
                f"timed out after {self._timeout:g} s. One of the other ranks has stalled, died or "
                "skipped it. See their logs, or give the process group a longer timeout"
            )
        return self._stall

    def _absent_peer(self) -> str | None:
        try:
            left = self._job.ranks_that_left(set(self._ranks) - {self._job.rank})
        except dist.DistError:
            return "the job's store has gone" if 0 in self._ranks and self._job.rank else None
        return f"rank {left[0]} has exited" if left else None

    def _peer_elsewhere(self) -> Exception | None:
        """Two ranks must make the launches that they share in one order. Headers cannot show that
        they have not, where one waits among other ranks than the other."""
        rank, store = self._job.rank, self._job.store
        try:
            store.set(f"waits/{rank}", json.dumps([self._description, self._ranks, self._launches]))
            peers = [peer for peer in self._ranks if store.check([f"waits/{peer}"])]
            waiting = {peer: json.loads(store.get(f"waits/{peer}")) for peer in peers}
        except dist.DistError:
            return None
        for peer, (description, ranks, launches) in waiting.items():
            is_elsewhere = rank in ranks and ranks != [*self._ranks]
            if is_elsewhere and _shared(launches, rank) == _shared(self._launches, peer):
                own = f"{self._description} with ranks {[*self._ranks]}"
                return disagreement({rank: own, peer: f"{description} with ranks {ranks}"})
        return None

    def _wait(self, timeout: float = float("inf")) -> Exception | None:
        start = time.monotonic()
        while not self.is_finished():  # Nothing can interrupt a wait inside XLA.
            waited = time.monotonic() - start
            if stall := self.stall():
                watchdog.note_reported()
                return stall
            if waited > timeout:
                return self._error(f"did not finish in the {timeout:g} s given to wait()")
            time.sleep(min(waited / 20, _LONGEST_NAP))
        return None

    def _error(self, what: str) -> Exception:
        return dist.DistBackendError(
            f"On rank {self._job.rank}, {self._description} with ranks {[*self._ranks]} {what}."
        )


def _shared(launches: Sequence[tuple[Sequence[int], int]], peer: int) -> int:
    return sum(count for ranks, count in launches if peer in ranks)


def disagreement(descriptions: dict[int, str]) -> Exception:
    first_with = {text: rank for rank, text in sorted(descriptions.items(), reverse=True)}
    sides = (f"rank {rank} made {descriptions[rank]}" for rank in sorted(first_with.values()))
    return dist.DistBackendError(
        f"The ranks disagree on a collective: {', but '.join(sides)}. All must make the same calls "
        "in the same order, and sends that cross must go through batch_isend_irecv."
    )
