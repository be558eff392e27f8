"""This process's place among the ranks of a job. A process joins once, before its device starts."""

import contextlib
import dataclasses
import datetime
import json
import os
import secrets
import socket
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import torch.distributed as dist

from torchtpu.native import core
from torchtpu.runtime import handshake, jax_internals, launch, slices, tpu_host
from torchtpu.runtime.peers import Listener, Peers
from torchtpu.runtime.standin import sockets

_SECONDS_BEFORE_NOTICE = 20.0
_SECONDS_BETWEEN_LOOKS = 0.02
_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(eq=False)
class Job:
    store: Any
    rank: int
    size: int
    timeout: float
    # Each rank's JAX device, once they are connected.
    devices: list[Any] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.peers = Peers()
        self._address = _own_address(self.store)
        self._has_joined = False
        self._gloo: set[sockets.Endpoint] = set()
        # A launcher's store outlives a failed attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = dist.PrefixStore(f"torchtpu/{attempt}", self.store)

    def gather(self, topic: str, value: Any, ranks: Iterable[int], timeout: float) -> list[Any]:
        """Wait until each of `ranks` has given its value for the topic."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        with self._store_in_use(keys, topic):
            self.store.set(keys[self.rank], json.dumps(value))
            self.wait_for(keys, topic, timeout)
            return [json.loads(self.store.get(key)) for key in keys.values()]

    def wait_for(self, keys: dict[int, str], topic: str, timeout: float) -> None:
        """Until each of these ranks has set its key."""
        start, absent, has_warned = time.monotonic(), list(keys), False
        while True:
            with self._store_in_use(keys, topic):
                absent = [rank for rank in absent if not self.store.check([keys[rank]])]
            if not absent:
                return
            waited = time.monotonic() - start
            if waited > timeout:
                raise dist.DistBackendError(
                    f"Rank {self.rank} timed out after {timeout:g} s, waiting for ranks {absent} "
                    f"({topic}). See their logs, or give init_process_group a longer timeout."
                )
            if topic == "joining" and waited > _SECONDS_BEFORE_NOTICE and not has_warned:
                has_warned = True
                warnings.warn(f"The tpu device starts once ranks {absent} use it.", stacklevel=2)
            time.sleep(min(0.001 + waited / 10, 0.2))

    def leave(self, is_orderly: bool) -> None:
        """In order, all wait for all that live, since libtpu aborts a rank whose peer has gone."""
        self.peers.say_farewell()
        while is_orderly and len(self.peers.ended(range(self.size))) < self.size - 1:
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def abandon_collectives(self) -> None:
        """Makes those that are under way fail. Only the CPU stand-in has a way to."""
        sockets.hang_up(self._gloo)

    def connect(self, platform: str) -> Any:
        """Start JAX together with the other ranks, and return this one's device."""
        if self._has_joined:
            raise dist.DistBackendError(
                "The tpu device failed to start earlier, and a rank can join its job only once. "
                "Mend the cause of that error, and start the job again."
            )
        addresses = self._meet()
        neighbours = [rank for rank in range(self.size) if addresses[rank] == self._address]
        core().raise_device_count(len(neighbours))
        if platform == "tpu":
            device = self._start_chip(addresses)
        else:
            device = self._start_stand_in(platform, addresses[0], neighbours.index(self.rank))
        # The order of a TPU's devices need not be that of the ranks.
        by_id = {other.id: other for other in device.client.devices()}
        self.devices = [by_id[number] for number in self._from_all("device", device.id)]
        return device

    def _meet(self) -> list[str]:
        """Connects to the other ranks, and returns the address at which each listens."""
        addresses = self._from_all("joining", self._address)
        self._has_joined = True
        if len({*addresses}) == 1:
            self._address, addresses = _LOOPBACK, [_LOOPBACK] * self.size
        with socket.create_server((self._address, 0), backlog=self.size) as server:
            own = Listener(self._address, server.getsockname()[1], secrets.token_hex(16))
            listeners = [Listener(*each) for each in self._from_all("listening", own)]
            self.peers.connect(self.rank, server, listeners, self.timeout)
        return addresses

    def _start_chip(self, addresses: list[str]) -> Any:
        """libtpu connects the chips by itself. Given a coordinator, JAX would start Gloo too."""
        if self._address == _LOOPBACK:  # Some releases of libtpu listen only at the hostname's.
            addresses = [self._from_all("host", _address_of_hostname())[0]] * self.size
        with socket.create_server((addresses[self.rank], 0)) as reserved:  # Until all have chosen.
            found = self._from_all(
                "chips", (reserved.getsockname()[1], tpu_host.visible_addresses())
            )
        members = [slices.Member(at, *rest) for at, rest in zip(addresses, found, strict=True)]
        os.environ.update(slices.variables_for(self.rank, members))
        return handshake.finish(
            lambda: jax.local_devices(backend="tpu")[0],
            self.timeout,
            lambda: self.peers.ended(range(self.size)),
        )

    def _start_stand_in(self, platform: str, first_address: str, local_rank: int) -> Any:
        port = None
        if self.rank == 0:
            with socket.create_server((first_address, 0)) as reserved:
                port = reserved.getsockname()[1]
            jax_internals.serve_coordinator(f"{first_address}:{port}", self.size)
        endpoint = first_address, self._from_all("serving", port)[0]
        coordinator = sockets.coordinator_at(endpoint, self.rank)
        if platform == "cuda":
            return jax_internals.gpu_in_job(coordinator, self.rank, self.size, local_rank)
        collectives, own = sockets.gloo_at(self._address, coordinator)
        self._gloo = {(*each,) for of_rank in self._from_all("gloo", own) for each in of_rank}
        return jax_internals.cpu_in_job(coordinator, self.rank, self.size, collectives)

    def _from_all(self, topic: str, value: Any) -> list[Any]:
        return self.gather(topic, value, range(self.size), self.timeout)

    @contextlib.contextmanager
    def _store_in_use(self, ranks: Iterable[int], topic: str) -> Iterator[None]:
        """The store of a rank that has ended may never answer, so it is not asked."""
        if ended := self.peers.ended(ranks):
            raise dist.DistBackendError(
                f"Rank {min(ended)} has ended, so see its log. Rank {self.rank} needs it ({topic})."
            )
        try:
            yield
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise dist.DistBackendError(
                f"Rank {self.rank} lost the job's store ({topic}), which rank 0 or its launcher "
                f"serves. See their logs. PyTorch said: {error}"
            ) from error


_job: Job | None = None


def current() -> Job | None:
    """The job that was announced, or else the one that `torchrun` started."""
    global _job
    if _job is None and launch.is_rank_of_torchrun():
        timeout = dist.constants.default_pg_timeout
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        _job = Job(store, rank, size, timeout.total_seconds())
    return _job


def announce(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Job:
    global _job
    if core().is_in_bad_fork():
        core().ensure_started()  # It raises, with the remedy.
    if core().is_started() and _job is None:
        raise RuntimeError(
            "The tpu device started before this process knew of the other ranks. Call "
            "init_process_group before its first use, or launch the script with torchrun."
        )
    _job = current() or Job(store, rank, size, timeout.total_seconds())
    if (_job.rank, _job.size) != (rank, size):
        raise RuntimeError(
            f"This process is rank {_job.rank} of {_job.size}, and cannot become rank {rank} of "
            f"{size}. Use new_group for a subset of the ranks, or start new processes."
        )
    _job.timeout = timeout.total_seconds()
    return _job


def _address_of_hostname() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return _LOOPBACK


def _own_address(store: Any) -> str:
    """Ours on the route to the store's host. A UDP socket finds it without sending anything."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or _LOOPBACK
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])
