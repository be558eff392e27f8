"""A connection to each other rank, which shows when that rank ends.

The kernel closes it however the rank dies, and keeps it open however busy the rank is. The job's
store could tell neither, and may die with rank 0.
"""

import collections
import contextlib
import json
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

# A host that is switched off closes nothing. The kernel gives it up after 30 s without an answer.
_PROBES = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 30_000}
_SECONDS_TO_GREET = 10.0
_NOTES_KEPT = 8
_FAREWELL = b""


class Listener(NamedTuple):
    address: str
    port: int
    # A caller's proof that it is this rank of the job, and not a stray client of another's port.
    greeting: str


class Peers:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._selector = selectors.PollSelector()
        self._sockets: dict[int, socket.socket] = {}
        self._unread: dict[int, bytes] = collections.defaultdict(bytes)
        self._notes: dict[int, collections.deque[Any]] = {}
        self._ends: dict[int, float] = {}
        # A loader's worker must not keep a dead rank's connections open.
        os.register_at_fork(after_in_child=self._close)

    def connect(
        self, rank: int, server: socket.socket, listeners: Sequence[Listener], timeout: float
    ) -> None:
        """Calls the lower ranks, and answers the higher ones."""
        greeting = listeners[rank].greeting.encode()
        for peer, (address, port, _) in enumerate(listeners[:rank]):
            try:
                self._add(peer, socket.create_connection((address, port), timeout))
                self._sockets[peer].sendall(greeting)
            except OSError as error:
                raise dist.DistBackendError(
                    f"Rank {rank} cannot reach rank {peer} at {address}:{port}: {error}. See that "
                    "rank's log, and let the job's hosts reach each other on any TCP port."
                ) from error
        absent = {listeners[p].greeting.encode(): p for p in range(rank + 1, len(listeners))}
        deadline = time.monotonic() + timeout
        while absent and (remaining := deadline - time.monotonic()) > 0:
            server.settimeout(remaining)
            with contextlib.suppress(TimeoutError, ConnectionError):
                caller = server.accept()[0]
                caller.settimeout(_SECONDS_TO_GREET)
                if (heard := caller.recv(len(greeting))) in absent:
                    self._add(absent.pop(heard), caller)
                else:
                    caller.close()
        if absent:
            raise dist.DistBackendError(
                f"Rank {rank} timed out after {timeout:g} s, waiting for ranks "
                f"{[*absent.values()]} to connect. See their logs."
            )

    def receive(self) -> None:
        """Takes in what has come, without waiting. Call it often, or the senders must wait."""
        with self._lock:
            for key, _ in self._selector.select(0):
                rank, received = key.data, b""
                with contextlib.suppress(OSError):
                    received = self._sockets[rank].recv(1 << 16)
                *lines, self._unread[rank] = (self._unread[rank] + received).split(b"\n")
                self._notes[rank].extend(json.loads(line) for line in lines if line != _FAREWELL)
                if not received or _FAREWELL in lines:
                    self._ends[rank] = time.monotonic()
                    self._selector.unregister(key.fileobj)

    def ended(self, ranks: Iterable[int]) -> dict[int, float]:
        """Those of them that have left or died, each with the time at which that was first seen."""
        with self._lock:
            self.receive()
            return {rank: self._ends[rank] for rank in ranks if rank in self._ends}

    def tell(self, rank: int, note: Any) -> None:
        self._send(rank, json.dumps(note).encode())

    def notes_from(self, rank: int) -> list[Any]:
        """The last few that have been received."""
        with self._lock:
            return [*self._notes.get(rank, ())]

    def say_farewell(self) -> None:
        for rank in self._sockets:
            self._send(rank, _FAREWELL)

    def _add(self, rank: int, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for option, value in _PROBES.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._sockets[rank] = connection
        self._notes[rank] = collections.deque(maxlen=_NOTES_KEPT)
        self._selector.register(connection, selectors.EVENT_READ, rank)

    def _send(self, rank: int, line: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # Reading shows that it has ended.
            self._sockets[rank].sendall(line + b"\n")

    def _close(self) -> None:
        for connection in self._sockets.values():
            connection.close()
