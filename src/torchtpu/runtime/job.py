"""This process's place among the ranks of a job. A process joins once, before its device starts.

JAX's coordinator serves only as a key-value store. Its liveness checks are left off, since they
abort a rank that outlives the others.
"""

import dataclasses
import datetime
import json
import math
import os
import socket
import time
import warnings
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from torchtpu.native import core
from torchtpu.runtime import jax_internals, launch, slices, tpu_host

_SECONDS_BEFORE_NOTICE = 20.0


@dataclasses.dataclass(eq=False)
class Job:
    store: Any
    rank: int
    size: int
    timeout: float
    # Each rank's JAX device, once they are connected.
    devices: list[Any] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.address = _own_address(self.store)
        # A launcher's store outlives a failed attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = dist.PrefixStore(f"torchtpu/{attempt}", self.store)

    def gather(self, topic: str, value: Any, ranks: Iterable[int], timeout: float) -> list[Any]:
        """Wait until each of `ranks` has given its value for the topic."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        self.store.set(keys[self.rank], json.dumps(value))
        self.wait_for(keys, topic, timeout)
        return [json.loads(self.store.get(key)) for key in keys.values()]

    def wait_for(self, keys: dict[int, str], topic: str, timeout: float) -> None:
        """Until each of these ranks has set its key."""
        start, absent, has_warned = time.monotonic(), list(keys), False
        while absent := [rank for rank in absent if not self.store.check([keys[rank]])]:
            waited = time.monotonic() - start
            left = self.ranks_that_left(absent) if topic != "left" else []
            if left and not self.store.check([keys[left[0]]]):
                raise dist.DistBackendError(f"Rank {left[0]} exited while rank {self.rank} waited.")
            if waited > timeout:
                raise dist.DistBackendError(
                    f"Rank {self.rank} timed out after {timeout:g} s, waiting for ranks {absent} "
                    f"({topic}). See their logs, or give init_process_group a longer timeout."
                )
            if topic == "joining" and waited > _SECONDS_BEFORE_NOTICE and not has_warned:
                has_warned = True
                warnings.warn(f"The tpu device starts once ranks {absent} use it.", stacklevel=2)
            time.sleep(min(0.001 + waited / 10, 0.2))

    def ranks_that_left(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self.store.check([f"left/{rank}"])]

    def leave(self, is_orderly: bool) -> None:
        """All wait for all. libtpu aborts a rank whose peer has gone, and JAX if it is rank 0."""
        if is_orderly:
            self._coordinator.shutdown()
        self.store.set(f"left/{self.rank}", "null")
        if is_orderly:
            self.gather("left", None, range(self.size), math.inf)

    def connect(self, platform: str) -> Any:
        """Start JAX together with the other ranks, and return this one's device."""
        everyone = range(self.size)
        chips = tpu_host.visible_addresses() if platform == "tpu" else []
        own = self.address, *_free_ports(self.address, 2), chips
        joined = self.gather("joining", own, everyone, self.timeout)
        members = [slices.Member(address, port, chips) for address, port, _, chips in joined]
        neighbours = [rank for rank in everyone if members[rank].address == self.address]
        core().raise_device_count(len(neighbours))
        if platform == "tpu":
            os.environ.update(slices.variables_for(self.rank, members))
        coordinator = f"{joined[0][0]}:{joined[0][2]}"
        if self.rank == 0:
            jax_internals.serve_coordinator(coordinator, self.size)
        self.gather("serving", None, everyone, self.timeout)
        place = self.rank, self.size, self.address, neighbours.index(self.rank)
        self._coordinator = jax_internals.connect_to_coordinator(coordinator, self.rank)
        device = jax_internals.device_in_job(platform, self._coordinator, *place)
        # The order of a TPU's devices need not be that of the ranks.
        by_id = {other.id: other for other in device.client.devices()}
        self.devices = [by_id[i] for i in self.gather("device", device.id, everyone, self.timeout)]
        return device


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


def _own_address(store: Any) -> str:
    """Ours on the route to the store's host. A UDP socket finds it without sending anything."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def _free_ports(address: str, count: int) -> list[int]:
    servers = [socket.create_server((address, 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports
