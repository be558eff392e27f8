"""An all-to-all whose parts differ in size. Each is padded to a bucket that holds the largest."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtpu.native import core
from torchtpu.runtime.digest import digest
from torchtpu.shapes import policy, repadding
from torchtpu.shapes.buckets import bucket

# The room stays as it was while the largest part fills this share, to reuse its programs.
_LEAST_FILLED = 1 / 4
# Sizes up to the first, and multiples of the second, are more likely a batch's or a layer's.
_USUAL_BATCH, _USUAL_WIDTH = 16, 128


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


def room_for(largest: int, previous: int) -> int:
    return previous if _LEAST_FILLED * previous <= largest <= previous else bucket(largest)


def announce(sent: Sequence[int], received: Sequence[int], room: int) -> None:
    """The code that follows has these sizes, which are new in each step."""
    if len({*sent, *received}) == 1:
        return
    bounds = dict.fromkeys((*sent, *received), room) | {sum(received): bucket(sum(received))}
    policy.announce(
        {n: bound for n, bound in bounds.items() if n > _USUAL_BATCH and n % _USUAL_WIDTH}
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Parts that were split from one tensor need no copy."""
    first, *others = filled = [part for part in parts if part.numel()] or parts[:1]
    starts = int(first.storage_offset()) + np.cumsum([part.numel() for part in filled])
    is_run = all(
        part.untyped_storage() is first.untyped_storage() and part.storage_offset() == start
        for part, start in zip(others, starts, strict=False)
    )
    if not (is_run and all(part.is_contiguous() for part in filled)):
        return torch.cat([*parts])
    return first.as_strided([int(starts[-1]) - first.storage_offset()], [1]).view(
        sum(map(len, parts)), *first.shape[1:]
    )


def spread(x: Tensor, sizes: Sequence[int], room: int) -> Tensor:
    """Each part at the start of `room` rows. The rows after it repeat others, and are not read."""
    if len(x) == 0:
        return x.new_zeros(len(sizes) * room, *x.shape[1:])
    starts = np.cumsum([0, *sizes[:-1]])
    rows = np.minimum(starts[:, None] + np.arange(room), len(x) - 1).reshape(-1)
    if core().is_upload(x):
        _pad(x)
    return x.index_select(0, torch.from_numpy(rows).int().to("tpu"))


def closed_up(spread: Tensor, sizes: Sequence[int]) -> Tensor:
    rows = np.flatnonzero(np.arange(len(spread) // len(sizes)) < np.array(sizes)[:, None])
    _pad(indices := torch.from_numpy(rows).int().to("tpu"))
    return spread.index_select(0, indices)


def _pad(x: Tensor) -> None:
    if len(x) and policy.setting() is not policy.Setting.OFF:
        repadding.repad(x, {0: bucket(len(x))}, keeps_padding=True)
