"""Checks that run under `torchrun`, with a rank for each of this host's chips."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from torchtpu import device as tpu
from torchtpu.cli.selftest.checks import check
from torchtpu.cli.selftest.chip import doubled
from torchtpu.cli.selftest.timings import seconds


def _own() -> torch.Tensor:
    return torch.full((8, 128), float(dist.get_rank())).to("tpu")


def _assert_all(x: torch.Tensor, expected: float) -> None:
    torch.testing.assert_close(x.cpu(), torch.full(x.shape, float(expected)))


@check("collectives over the whole slice", needs_ranks=True)
def _whole() -> str:
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(total := _own())
    _assert_all(total, sum(range(size)))
    dist.all_gather_single(everyones := torch.empty(size * 8, 128, device="tpu"), _own())
    dist.reduce_scatter_single(share := _own(), everyones)
    _assert_all(share, rank * size)
    dist.all_to_all_single(swapped := torch.empty_like(everyones), everyones)
    _assert_all(swapped, rank)
    dist.broadcast(last := _own(), size - 1)
    _assert_all(last, size - 1)
    large = torch.zeros(1 << 22, device="tpu")
    rate = large.nbytes / seconds(lambda: dist.all_reduce(large), repeats=5) / 1e9
    return f"{size} ranks; all_reduce of 16 MiB: {rate:.3g} GB/s"


@check("a marked step with a kernel and a mesh's collectives", needs_ranks=True)
def _marked() -> None:
    size = dist.get_world_size()
    pair = init_device_mesh("tpu", (size // 2, 2)).get_group(1)

    @tpu.distributed.spmd_safe
    def step(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x := doubled(x), group=pair)
        dist.all_reduce(x)
        return x

    for _ in range(4):
        _assert_all(step(_own()), 4 * sum(range(size)))


@check("collectives over some of the chips", needs_ranks=True)
def _subsets() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    pair = init_device_mesh("tpu", (size // 2, 2)).get_group(1)
    dist.all_reduce(total := _own(), group=pair)
    _assert_all(total, rank + (rank ^ 1))
    if rank < 2:
        (dist.recv if rank else dist.send)(x := _own() + 7, 1 - rank)
        _assert_all(x, 7)
