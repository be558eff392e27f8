"""python -m benchmarks.distributed: `tpu_dist` beside PyTorch's gloo on CPU tensors, in one job."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import torchtpu  # noqa: F401
from benchmarks import models, report

_DEVICES = ("tpu", "cpu")
_WARM_UP_STEPS, _ROUNDS, _STEPS_PER_ROUND = 6, 8, 5


def all_reduce(device):
    x = torch.zeros(16 << 20).to(device)

    def step():
        dist.all_reduce(x)
        return x[0].item()

    return step


def training(device, parallelize):
    torch.manual_seed(0)
    model = parallelize(models.transformer(64, 4).to(device), device)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    x, y = (torch.randn(4, 32, 64).to(device) for _ in range(2))

    def step():
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def replicated(model, _):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model, device):
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def compare(make_step):
    """Median milliseconds on each device, which take turns, and the compiles meanwhile."""
    steps = [make_step(device) for device in _DEVICES]
    results = [[step() for _ in range(_WARM_UP_STEPS)] for step in steps]
    torch.testing.assert_close(*results, rtol=2e-3, atol=0)
    torch.tpu.reset_stats()
    times = [[] for _ in steps]
    for _ in range(_ROUNDS):
        for step, own in zip(steps, times, strict=True):
            for _ in range(_STEPS_PER_ROUND):
                start = time.perf_counter()
                step()
                own.append(1e3 * (time.perf_counter() - start))
    return *map(statistics.median, times), torch.tpu.stats().compiles


def row(what, repeats, limit):
    """Each repeat has our figure and the baseline's."""
    ratios = [ours / theirs for ours, theirs in repeats]
    print(report.verdict(what, statistics.median(ratios), highest=limit))
    return [what, *map(report.with_spread, (*zip(*repeats, strict=True), ratios))]


def speed_rows():
    for what, make_step, limit in [
        ("64 MiB all-reduce", all_reduce, 2),
        ("DDP step", lambda device: training(device, replicated), 1.25),
        ("FSDP2 step", lambda device: training(device, sharded), 1.25),
    ]:
        repeats = [compare(make_step) for _ in range(report.REPEATS)]
        assert not any(compiles for *_, compiles in repeats), f"a steady {what} compiled"
        yield row(f"{what}, ms, 2 ranks, against gloo", [each[:2] for each in repeats], limit)


def memory_rows():
    def active_mebibytes():
        torch.tpu.synchronize()
        return torch.tpu.memory_stats()["active_bytes.all.current"] / 2**20

    held, steps = [], []
    for parallelize in (sharded, lambda model, _: model):
        before = active_mebibytes()
        steps.append(training("tpu", parallelize))
        steps[-1](), steps[-1]()
        held.append(active_mebibytes() - before)
    yield row("Device memory between FSDP2 steps, MiB, 4 ranks, against 1", [held], 0.3)


def work(rank, size, folder, rows):
    torch.tpu.set_eager_mode("fused")
    store = dist.FileStore(f"{folder}/store-{size}", size)
    dist.init_process_group("cpu:gloo,tpu:tpu_dist", store=store, rank=rank, world_size=size)
    found = list(rows())
    if rank == 0:
        torch.save(found, f"{folder}/rows-{size}")
    dist.destroy_process_group()


def main():
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")  # One thread, as in torchrun.
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size, measure in ((2, speed_rows), (4, memory_rows)):
            torch.multiprocessing.spawn(work, (size, folder, measure), size)
            rows += torch.load(f"{folder}/rows-{size}")
    table = report.table(["", "`tpu`", "Baseline", "Ratio"], rows)
    page = Path(__file__).parent.parent / "docs" / "distributed.md"
    report.fill(
        page, f"Measured at commit {report.commit()} on {report.describe_machine()}.\n\n{table}"
    )


if __name__ == "__main__":
    main()
