"""libtpu's variables for a job of one process for each chip. Nothing here imports JAX."""

import math
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from _torchtpu_early.chips import find_chips
from torchtpu.runtime import libtpu_flags, tpu_host

# The shape of a slice, by its number of chips.
_FLAT = {2: (1, 2), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16)}
_FLAT[256] = (16, 16)
_SOLID = {2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4), 64: (4, 4, 4)}
_SOLID |= {128: (4, 4, 8), 256: (4, 8, 8), 512: (8, 8, 8)}
_SHAPES: dict[str, dict[int, tuple[int, ...]]] = {
    **{name: {**_FLAT} for name in ("v5e", "v6e")},
    **{name: {**_SOLID} for name in ("v4", "v5p", "v7x")},
}
_PLACE_OF_HOST = ("NODE_RANK", "JOB_COMPLETION_INDEX", "TPU_WORKER_ID")


class Member(NamedTuple):
    address: str
    # A free port, for libtpu.
    port: int
    # The PCI addresses of the chips that it may take.
    chips: Sequence[str]


def variables_for(rank: int, members: Sequence[Member]) -> dict[str, str]:
    return tpu_host.variables_for_one_chip(
        _position(rank, members), bounds(len(members), find_chips()[0])
    ) | {
        "TPU_PROCESS_ADDRESSES": ",".join(f"{member.address}:{member.port}" for member in members),
        "TPU_PROCESS_PORT": str(members[rank].port),
        "CLOUD_TPU_TASK_ID": str(rank),
        libtpu_flags.VARIABLE: libtpu_flags.for_a_job(),
    }


def launch_variables(hosts: Sequence[str], ranks_per_host: int) -> dict[str, str]:
    """What a launcher needs. The ranks find libtpu's addresses by themselves."""
    ranks = max(len(hosts), 1) * ranks_per_host
    variables = {"WORLD_SIZE": str(ranks), "NNODES": str(max(len(hosts), 1)), "NODE_RANK": "0"}
    if find_chips():
        variables["TORCH_TPU_TOPOLOGY"] = ",".join(map(str, bounds(ranks, find_chips()[0])))
    if len(hosts) < 2:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        return variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    place = next(filter(None, map(os.environ.get, _PLACE_OF_HOST)), None)
    if place is None:
        raise ValueError(
            f"TPU_WORKER_HOSTNAMES names {len(hosts)} hosts. Give this one's position among them "
            f"in one of {', '.join(_PLACE_OF_HOST)}."
        )
    return variables | {"NODE_RANK": place, "MASTER_ADDR": hosts[0], "MASTER_PORT": "29500"}


def _position(rank: int, members: Sequence[Member]) -> int:
    """Each rank of a host takes the first of its visible chips that no lower rank has taken."""
    neighbours = [r for r, member in enumerate(members) if member.address == members[rank].address]
    taken: dict[int, str] = {}
    for neighbour in neighbours:
        free = [chip for chip in members[neighbour].chips if chip not in taken.values()]
        if not free:
            count = len({chip for other in neighbours for chip in members[other].chips})
            raise RuntimeError(
                f"No TPU chip is left for rank {neighbour}: this host runs {len(neighbours)} "
                f"ranks, which see {count} chips. Start one rank for each chip, as with torchrun "
                f"--nproc-per-node {count}, and give no two the same TPU_VISIBLE_CHIPS of one chip."
            )
        taken[neighbour] = free[0]
    return members[rank].chips.index(taken[rank])


def bounds(ranks: int, generation: str) -> tuple[int, ...]:
    per_chip = 2 if generation == "v7x" and ranks > 1 else 1
    shapes = {1: (1,), **_SHAPES.get(generation, {})}
    # Google's name for it has commas, and a fourth number for the ranks on each chip.
    parts = os.environ.get("TPU_TOPOLOGY", "").split("x")
    parts = parts if parts[0] else os.environ.get("TORCH_TPU_TOPOLOGY", "").split(",")[:3]
    if all(map(str.isdecimal, parts)):
        shapes[math.prod(map(int, parts))] = tuple(map(int, parts))
    if ranks % per_chip or ranks // per_chip not in shapes:
        counts = ", ".join(str(count * per_chip) for count in sorted(shapes))
        raise RuntimeError(
            f"{ranks} ranks do not make a {generation} slice. Start {counts} of them, "
            "or give the slice's shape in TPU_TOPOLOGY, as in 4x4x12."
        )
    shape = shapes[ranks // per_chip]
    shape += (1,) * (3 - len(shape))
    return shape if per_chip == 1 else (*shape[:3], per_chip)
