"""One rank meets a bad label. Every rank is told, skips that step, and goes on."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks.launcher import scenario
from tests.distributed.ranks.training import WIDTH, batch, new_model
from tests.helpers import assert_same

STEPS, BAD_STEP = 8, 5


def train(model, rank, size, wrap=lambda step: step, bad_step=BAD_STEP):
    """With one rank it is the reference, which leaves the bad step out."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    @wrap
    def step(x, labels):
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(STEPS):
        x, y = batch(number, rank, size)
        labels = y.argmax(1)
        if number != bad_step:
            step(*(each.to("tpu" if size > 1 else "cpu") for each in (x, labels))).item()
        elif size > 1:
            labels[0] += WIDTH * (rank == 1)
            with pytest.raises(IndexError if rank == 1 else dist.DistBackendError):
                step(x.to("tpu"), labels.to("tpu")).item()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check(model, rank, size, wrap=lambda step: step, bad_step=BAD_STEP):
    expected = train(new_model("cpu"), 0, 1, bad_step=bad_step)
    assert_same(train(model, rank, size, wrap, bad_step), expected, atol=1e-4, rtol=1e-4)


@scenario("strict", "fused")
def ddp(rank, size, folder):
    check(DistributedDataParallel(new_model(), bucket_cap_mb=0.001), rank, size)
    check(
        DistributedDataParallel(new_model(), gradient_as_bucket_view=True), rank, size, bad_step=0
    )


@scenario("strict")
def ddp_compiled(rank, size, folder):
    check(torch.compile(DistributedDataParallel(new_model())), rank, size)


@scenario("strict")
def ddp_captured(rank, size, folder):
    check(DistributedDataParallel(new_model()), rank, size, torch.tpu.capture)


@scenario("strict")
def ddp_as_one_program(rank, size, folder):
    check(DistributedDataParallel(new_model()), rank, size, torch.tpu.distributed.spmd_safe)


@scenario("strict")
def fsdp(rank, size, folder):
    for layer in (*(model := new_model())[::2], model):
        fully_shard(layer)
    check(model, rank, size)


@scenario("fused")
def fsdp1(rank, size, folder):
    model = FullyShardedDataParallel(new_model(), device_id=torch.tpu.current_device())
    train(model, rank, size)
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same([*model.parameters()], train(new_model("cpu"), 0, 1), atol=1e-4, rtol=1e-4)


@scenario("strict")
def ranks_with_other_shapes(rank, size, folder):
    weights, table = torch.zeros(2).to("tpu"), torch.ones(3).to("tpu")

    @torch.tpu.capture
    def step(index):
        dist.all_reduce(change := table[index].mean().expand(2).clone())
        weights.add_(change)

    for _ in range(5):
        step(torch.zeros(2 + rank, dtype=torch.long).to("tpu"))
    with pytest.raises(IndexError if rank == 1 else dist.DistBackendError):
        step(torch.full([2 + rank], 9 * (rank == 1)).to("tpu"))
        torch.tpu.synchronize()
    assert weights.tolist() == [5 * size] * 2
