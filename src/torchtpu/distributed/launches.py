"""A launch that several ranks must make, and why it may never finish."""

import collections
import time
from typing import Any

import torch.distributed as dist

from torchtpu.distributed import watchdog
from torchtpu.runtime.job import Job

Ranks = tuple[int, ...]

_LONGEST_NAP = 0.001
# A peer may finish its part, and end, a little before ours is done.
_SECONDS_AFTER_END = 5.0
_SECONDS_BETWEEN_LOOKS = 0.5

_launches: collections.Counter[Ranks] = collections.Counter()


class Launch:
    def __init__(self, job: Job, ranks: Ranks, description: str, timeout: float) -> None:
        self._job, self._ranks, self._description, self._timeout = job, ranks, description, timeout
        self._has_told_peers = False
        self._stall: Exception | None = None
        self._done: Any = None

    def follow(self, done: Any) -> None:
        """Call it once launched. `done` is a result that no other launch will be given."""
        self._begin()
        self._count()
        self._done = done
        watchdog.watch(self)

    def _begin(self) -> None:
        self._launches = [*_launches.items(), (self._ranks, 1)]
        self._started = self._last_look = time.monotonic()

    def _count(self) -> None:
        _launches[self._ranks] += 1

    def is_finished(self) -> bool:
        return bool(self._done.is_ready())

    def stall(self) -> Exception | None:
        """Why the launch, which is not finished, never will be."""
        now = time.monotonic()
        if self._stall is None and now > self._last_look + _SECONDS_BETWEEN_LOOKS:
            self._last_look = now
            ends = self._job.peers.ended(self._ranks)
            if ends and now > min(ends.values()) + _SECONDS_AFTER_END:
                self._stall = self._loss()
            elif not ends:
                self._stall = self._peer_elsewhere()
        if self._stall is None and self.seconds_overdue() > 0:
            self._stall = self._error(
                f"timed out after {self._timeout:g} s. One of the other ranks has stalled or "
                "skipped it. See their logs, or give the process group a longer timeout"
            )
        return self._stall

    def seconds_overdue(self) -> float:
        return time.monotonic() - self._started - self._timeout

    def has_lost_peer(self) -> bool:
        return bool(self._job.peers.ended(self._ranks))

    def _loss(self) -> Exception | None:
        if not (ends := self._job.peers.ended(self._ranks)):
            return None
        return self._error(
            f"cannot finish: rank {min(ends, key=ends.__getitem__)} has ended. See its log. "
            "This rank may still save its own tensors, and then the job must start again"
        )

    def _peer_elsewhere(self) -> Exception | None:
        """Two ranks must make the launches that they share in one order. Headers cannot show that
        they have not, where one waits among other ranks than the other."""
        rank, peers = self._job.rank, self._job.peers
        shared = {peer: self._shared_with(peer) for peer in self._ranks if peer != rank}
        if not self._has_told_peers:
            self._has_told_peers = True
            for peer, count in shared.items():
                peers.tell(peer, [self._description, self._ranks, count])
        for peer, count in shared.items():
            for description, ranks, their_count, *_ in peers.notes_from(peer):
                if their_count == count and ranks != [*self._ranks]:
                    own = f"{self._description} with ranks {[*self._ranks]}"
                    return disagreement({rank: own, peer: f"{description} with ranks {ranks}"})
        return None

    def _shared_with(self, peer: int) -> int:
        return sum(count for ranks, count in self._launches if peer in ranks)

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


def disagreement(descriptions: dict[int, str]) -> Exception:
    first_with = {text: rank for rank, text in sorted(descriptions.items(), reverse=True)}
    sides = (f"rank {rank} made {descriptions[rank]}" for rank in sorted(first_with.values()))
    return dist.DistBackendError(
        f"The ranks disagree on a collective: {', but '.join(sides)}. All must make the same calls "
        "in the same order, and sends that cross must go through batch_isend_irecv."
    )
