"""python -m benchmarks.distributed: `tpu_dist` beside PyTorch's gloo on CPU tensors, in one job."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import torchtpu  # noqa: F401
from benchmarks import figures, models
from torchtpu.distributed.lockstep import Lockstep

_DEVICES = ("tpu", "cpu")
_WARM_UP_STEPS, _ROUNDS, _STEPS_PER_ROUND = 6, 8, 5


def all_reduce(device):
    x = torch.zeros(16 << 20).to(device)

    def step():
        dist.all_reduce(x)
        return x[0].item()

    return step


def training(device, parallelize, wrap=lambda step: step):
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
        return loss.detach()

    run = wrap(step) if device == "tpu" else step
    return lambda: run().item()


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


def row(what, repeats, limit=None):
    """Each repeat has our figure and the baseline's."""
    ratios = [ours / theirs for ours, theirs in repeats]
    if limit and not (dist.is_initialized() and dist.get_rank()):
        print(figures.verdict(what, statistics.median(ratios), highest=limit))
    return [what, *map(figures.with_spread, (*zip(*repeats, strict=True), ratios))]


def launches_in(step):
    """Of XLA programs. The statistics count a header and what follows it as one."""
    for _ in range(_WARM_UP_STEPS):
        step()
    torch.tpu.reset_stats()
    with mock.patch.object(
        Lockstep, "compare", autospec=True, side_effect=Lockstep.compare
    ) as headers:
        step()
    return torch.tpu.stats().launches + headers.call_count


def speed_rows():
    for what, make_step, limit in [
        ("64 MiB all-reduce", all_reduce, 2),
        ("DDP step, Fused", lambda device: training(device, replicated), 1.25),
        ("DDP step, captured", lambda device: training(device, replicated, torch.tpu.capture), 0.8),
        ("FSDP2 step, Fused", lambda device: training(device, sharded), 1.25),
        ("FSDP2 step, captured", lambda device: training(device, sharded, torch.tpu.capture), 0.6),
    ]:
        repeats = [compare(make_step) for _ in range(figures.REPEATS)]
        assert not any(compiles for *_, compiles in repeats), f"a steady {what} compiled"
        yield row(f"{what}, ms, 2 ranks, against gloo", [each[:2] for each in repeats], limit)
    for what, parallelize in (("DDP", replicated), ("FSDP2", sharded)):
        captured, fused = (
            launches_in(training("tpu", parallelize, *wrap)) for wrap in ([torch.tpu.capture], [])
        )
        if dist.get_rank() == 0:
            print(figures.verdict(f"Launches in a captured {what} step", captured, highest=3))
        yield row(f"Launches in a {what} step, captured against Fused", [(captured, fused)])


def eager_costs():
    """For each repeat, rank 0's CPU time to compile an all-reduce, and to launch one, in ms.

    The ranks share two cores, so the clock would measure the others' work too.
    """
    for repeat in range(figures.REPEATS):
        compiles, launches = [], []
        for length in range(1024 + 5 * repeat, 1029 + 5 * repeat):
            x = torch.ones(length).to("tpu")
            for times, clock in [
                (compiles, time.process_time),
                *[(launches, time.thread_time)] * 8,
            ]:
                start = clock()
                dist.all_reduce(x)
                times.append(1e3 * (clock() - start))
                torch.tpu.synchronize()
        yield statistics.median(compiles), statistics.median(launches)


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


def results_of(size, measure):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (size, folder, measure), size)
        return torch.load(f"{folder}/rows-{size}")


def main():
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")  # One thread, as in torchrun.
    rows = [*results_of(2, speed_rows), *results_of(4, memory_rows)]
    os.environ["TORCH_TPU_CACHE_MAX_MB"] = "0"  # So that rank 0 compiles, and does not load.
    costs = [results_of(size, eager_costs) for size in (8, 2)]
    for position, what in enumerate(("Compiling", "Launching")):
        repeats = [(many[position], few[position]) for many, few in zip(*costs, strict=True)]
        rows.append(row(f"{what} an eager all-reduce, CPU ms, 8 ranks against 2", repeats, 1.25))
    table = figures.table(["", "`tpu`", "Baseline", "Ratio"], rows)
    page = Path(__file__).parent.parent / "docs" / "distributed.md"
    figures.fill(
        page, f"Measured at commit {figures.commit()} on {figures.describe_machine()}.\n\n{table}"
    )


if __name__ == "__main__":
    main()
