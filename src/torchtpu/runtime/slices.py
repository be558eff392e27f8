"""libtpu's variables for a job of one process for each chip. Nothing here imports JAX."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import _torchtpu_boot
from torchtpu.runtime import tpu_host

# The shape of a slice, by its number of chips.
_FLAT = {2: (1, 2), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16)}
_FLAT[256] = (16, 16)
_SOLID = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4), 64: (4, 4, 4), 128: (4, 4, 8)}
_SOLID |= {256: (4, 8, 8), 512: (8, 8, 8)}
# With the barrier, libtpu refuses ranks that run different programs. JAX turns it on.
_NO_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"


class Member(NamedTuple):
    address: str
    # A free port, for libtpu.
    port: int


def variables_for(rank: int, members: Sequence[Member]) -> dict[str, str]:
    """The ranks of one host take its visible chips in order."""
    neighbours = [r for r, member in enumerate(members) if member.address == members[rank].address]
    visible = tpu_host.visible_chips()
    if len(neighbours) > len(visible):
        raise RuntimeError(
            f"This host runs {len(neighbours)} ranks, but has {len(visible)} visible TPU chips. "
            f"Start one rank for each chip, as with torchrun --nproc-per-node {len(visible)}."
        )
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    return tpu_host.variables_for_one_chip(neighbours.index(rank)) | {
        "TPU_PROCESS_BOUNDS": ",".join(map(str, _bounds(len(members)))),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{address}:{port}" for address, port in members),
        "TPU_PROCESS_PORT": str(members[rank].port),
        "CLOUD_TPU_TASK_ID": str(rank),
        "LIBTPU_INIT_ARGS": f"{flags} {_NO_LAUNCH_BARRIER}".strip(),
    }


def _bounds(ranks: int) -> tuple[int, ...]:
    generation = _torchtpu_boot.find_chips()[0]
    per_chip = 2 if generation == "v7x" else 1
    shapes: dict[int, tuple[int, ...]] = {**(_FLAT if generation in ("v5e", "v6e") else _SOLID)}
    parts = os.environ.get("TPU_TOPOLOGY", "").split("x")
    if all(map(str.isdecimal, parts)):
        shapes[math.prod(map(int, parts))] = tuple(map(int, parts))
    if ranks % per_chip or ranks // per_chip not in shapes:
        counts = ", ".join(str(count * per_chip) for count in sorted(shapes))
        raise RuntimeError(
            f"{ranks} ranks do not make a {generation} slice. Start {counts} of them, "
            "or give the slice's shape in TPU_TOPOLOGY, as in 4x4x12."
        )
    shape = (*shapes[ranks // per_chip], 1, 1)[:3]
    return shape if per_chip == 1 else (*shape, per_chip)
