"""An all-to-all whose parts differ in size. Each is padded to a bucket that holds the largest."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtpu.distributed.lockstep import Header
from torchtpu.runtime.digest import digest
from torchtpu.shapes import policy, repadding
from torchtpu.shapes.buckets import bucket


def checksum(rank: int, sent: Sequence[int], received: Sequence[int]) -> int:
    """Over all ranks these add up to 0, if each expects what it is sent."""
    outgoing = (digest(rank, peer, size) >> 16 for peer, size in enumerate(sent))
    return sum(outgoing) - sum(digest(peer, rank, n) >> 16 for peer, n in enumerate(received))


def disagreement(table: Tensor, ranks: Sequence[int]) -> Exception:
    """`table` has, for each rank, the sizes that it sends and those that it expects."""
    sent, expected = table[:, 0], table[:, 1].T
    source, destination = (sent != expected).nonzero()[0].tolist()
    return dist.DistBackendError(
        f"The ranks disagree on an all_to_all: rank {ranks[source]} sends "
        f"{sent[source, destination]} elements to rank {ranks[destination]}, which expects "
        f"{expected[source, destination]}. Exchange the split sizes first."
    )


def exchange(
    x: Tensor,
    sent: Sequence[int],
    received: Sequence[int],
    headers: Sequence[Header],
    swap: Callable[[Tensor], Tensor],
) -> Tensor:
    """The sizes count rows, and each header's first number is that rank's largest."""
    room = bucket(max(header.first for header in headers))
    if len(x) == 0:
        packed = x.new_zeros(len(sent) * room, *x.shape[1:])
    else:
        # Rows beyond a part's end repeat others, and are never read.
        starts = np.cumsum([0, *sent[:-1]])
        rows = np.minimum(starts[:, None] + np.arange(room), len(x) - 1).reshape(-1)
        packed = _in_bucket(x).index_select(0, torch.from_numpy(rows).int().to("tpu"))
    wanted = np.flatnonzero(np.arange(room) < np.array(received)[:, None])
    return swap(packed).index_select(0, _in_bucket(torch.from_numpy(wanted).int().to("tpu")))


def _in_bucket(x: Tensor) -> Tensor:
    if len(x) and policy.setting() is not policy.Setting.OFF:
        repadding.repad(x, {0: bucket(len(x))}, keeps_padding=True)
    return x
