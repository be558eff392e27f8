"""Launches that begin with the ranks comparing headers, which say what each means to do."""

import functools

import jax
import numpy as np

from torchtpu.distributed import watchdog
from torchtpu.distributed.launches import Launch, Ranks, disagreement
from torchtpu.distributed.lockstep import Header, Lockstep
from torchtpu.distributed.programs import NamedExecutable
from torchtpu.native import core
from torchtpu.runtime.job import Job


class Announcement(Launch):
    """The hosts tell each other their headers, while the devices go on with earlier work."""

    def exchange(self, first: int, second: int) -> list[Header] | None:
        """None if some rank does something else, which the devices must then sort out."""
        self._begin()
        rank, self._heard = self._job.rank, dict[int, Header | None]()
        self._awaited = {peer: self._shared_with(peer) for peer in self._ranks if peer != rank}
        for peer, count in self._awaited.items():
            self._job.peers.tell(peer, [self._description, self._ranks, count, first, second])
        if error := self._wait():
            raise error
        self._heard[rank] = Header(self._description, first, second)
        headers = [header for header in map(self._heard.get, self._ranks) if header]
        if len(headers) < len(self._ranks):
            return None
        self._count()  # No launch need follow, and the next exchange must not take these notes.
        return headers

    def meet(self) -> None:
        """For ranks whose devices are not connected yet. Raises if one waits among other ranks."""
        if self.exchange(0, 0) is None and (error := self._peer_elsewhere()):
            watchdog.note_reported()
            raise error

    def is_finished(self) -> bool:
        """A rank that waits in a launch of another kind soon says so, in a note with no numbers."""
        self._job.peers.receive()
        own = [self._description, [*self._ranks]]
        for peer, count in [*self._awaited.items()]:
            if notes := [note for note in self._job.peers.notes_from(peer) if note[2] >= count]:
                alike = (note[3:] for note in notes if note[:3] == [*own, count] and note[3:])
                numbers = next(alike, None)
                self._heard[peer] = Header(self._description, *numbers) if numbers else None
                del self._awaited[peer]
        return not self._awaited or None in self._heard.values()


class Comparison(Launch):
    """The headers alone. The host waits for them."""

    def __init__(
        self, job: Job, ranks: Ranks, description: str, timeout: float, lockstep: Lockstep
    ) -> None:
        super().__init__(job, ranks, description, timeout)
        self._lockstep = lockstep

    def exchange(self, first: int, second: int) -> list[Header]:
        """Raises unless every rank gives the same description. The numbers may differ."""
        done, self._packed = self._lockstep.compare(Header(self._description, first, second))
        self.follow(done)
        if error := self._wait() or self._lost_peer() or self._disagreement:
            raise error
        return self._headers

    def _lost_peer(self) -> Exception | None:
        try:
            self._done.block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            watchdog.note_reported()
            guess = f"failed, probably because another rank has ended: {error}"
            return self._stall or self._loss() or self._error(guess)
        return None

    @functools.cached_property
    def _headers(self) -> list[Header]:
        return [*map(Header.unpack, np.asarray(self._packed)[:, :-1].copy())]

    @functools.cached_property
    def _disagreement(self) -> Exception | None:
        by_rank = dict(zip(self._ranks, self._headers, strict=True))
        if len({header.description for header in self._headers}) == 1:
            return None
        self._lockstep.reconcile(by_rank[self._job.rank], self._headers)
        return disagreement({rank: header.description for rank, header in by_rank.items()})


class Collective(Comparison):
    """A second program moves the data only if the headers agree, so the host need not wait."""

    program: NamedExecutable
    is_fine: jax.Array | None

    def execute(self, buffer: jax.Array) -> jax.Array:
        launched = self._lockstep.launch(self._description, self.program, buffer, self.is_fine)
        self._packed, self.is_fine, done, result = launched
        self.follow(done)
        return result

    def wait(self, timeout: float = 0) -> None:
        if error := self._wait(timeout or float("inf")) or self.failure():
            if self.is_finished() or self._stall:
                core().synchronize()  # Raises it, so that the next read does not raise it again.
            raise error

    def failure(self) -> Exception | None:
        """The launcher asks this at the next host read."""
        if (error := self._wait() or self._lost_peer()) or np.asarray(self._done):
            return error
        flags = zip(self._ranks, np.asarray(self._packed)[:, -1], strict=True)
        who = " and ".join(f"rank {rank}" for rank, is_fine in flags if not is_fine) or "a rank"
        return self._disagreement or self._error(
            f"moved no data, since {who} made it before learning of an earlier disagreement or "
            "error, such as an index out of range. The writes after it were left out on every "
            "rank, so repeat or skip the step"
        )
