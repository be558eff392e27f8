"""Collectives and parallel training, on ranks that are processes of this machine."""

import functools
import itertools
import math
import os
import re
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks.launcher import (
    ROOT,
    failures_of,
    outputs_of,
    scenarios_of,
    start_ranks,
)
from tests.helpers import assert_same, error_of_python, finish, run_python, start_python
from torchtpu.distributed import programs
from torchtpu.distributed.payloads import Payload
from torchtpu.runtime import compiler, jax_internals, job, lowered, offline, partitions, slices
from torchtpu.runtime.chips import CHIPS

on_four_ranks = functools.cache(lambda module: failures_of(module, 4))


@pytest.fixture(scope="module", autouse=True)
def _checkpoint_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKPOINT", str(tmp_path_factory.mktemp("checkpoint")))
        yield


@pytest.mark.parametrize("name", scenarios_of("collectives"))
def test_a_collective(name):
    assert on_four_ranks("collectives")[name] == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios_of("training"))
def test_parallel_training(name):
    assert on_four_ranks("training")[name] == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios_of("programs"))
def test_collectives_within_programs(name):
    assert on_four_ranks("programs")[name] == ""


@pytest.mark.slow
def test_a_checkpoint_of_four_ranks_resumes_on_two():
    name = "checkpoint_is_saved_or_resumed-fused"
    assert on_four_ranks("training")[name] == ""
    assert failures_of("training", 2, [name], backend="cpu:gloo,tpu:tpu_dist") == {name: ""}


@pytest.mark.parametrize("backend", ["tpu", "tpu_dist", None, "cpu:gloo,tpu:tpu_dist"])
def test_one_rank_needs_no_job(backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    x, model = torch.arange(4.0).to("tpu"), torch.nn.Linear(4, 1).to("tpu")
    device_id = torch.device("tpu", 0) if backend == "tpu" else None
    dist.init_process_group(backend, None, None, 1, 0, dist.HashStore(), device_id=device_id)
    try:
        dist.all_reduce(x, dist.ReduceOp.AVG)
        dist.all_gather_into_tensor(whole := torch.empty_like(x), x)
        dist.barrier()
        torch.nn.parallel.DistributedDataParallel(model)(whole).backward()
    finally:
        dist.destroy_process_group()
    assert_same(model.weight.grad[0], torch.arange(4.0))


def test_mp_spawn_with_a_device_index_for_each_rank(tmp_path):
    (script := tmp_path / "spawned.py").write_text(f"""
import torch, torchtpu, torch.distributed as dist

def work(rank):
    torch.tpu.set_device(rank)
    device = torch.device("tpu", rank)
    for attempt in range(2):
        path = f"file://{tmp_path}/store{{attempt}}"
        dist.init_process_group(init_method=path, rank=rank, world_size=2, device_id=device)
        model = torch.nn.Linear(1, 1, device=device)
        ddp = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
        ddp(torch.full((1,), 1.0 + rank, device="tpu")).backward()
        assert (model.weight.grad.item(), model.weight.device) == (1.5, device)
        dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
    print("finished")
""")
    assert "finished" in run_python(
        f"import runpy; runpy.run_path({str(script)!r}, None, '__main__')"
    )


def test_ranks_share_the_disk_cache_and_one_may_outlive_the_other(tmp_path):
    code = """
        import time
        x = torch.ones(4321).to("tpu")
        for turn in range(size):
            if turn == rank:
                torch.tpu.reset_stats()
                print("result", x.cumsum(0).cpu()[-1].item(), torch.tpu.stats().disk_hits)
            dist.barrier()
        time.sleep(2 * rank)
        assert x.neg().cpu()[0] == -1
    """
    outputs = outputs_of(start_ranks(2, code, tmp_path))
    assert [(status, text.split()[-2:]) for status, text, _ in outputs] == [
        (0, ["4321.0", "0"]),
        (0, ["4321.0", "1"]),
    ]


def test_a_job_on_one_host_listens_on_loopback_alone(tmp_path):
    """127.0.0.2 stands for the host's public address. Each rank has Gloo, and one a coordinator."""
    code = """
        import torch, torchtpu, torch.distributed as dist
        from tests.helpers import listening_at
        from torchtpu.runtime import job
        job._own_address = lambda store: "127.0.0.2"
        dist.init_process_group("tpu_dist", "file://{}/store", world_size=2, rank={})
        print("listening:", *listening_at())
    """
    ranks = [start_python(code.format(tmp_path, rank), cwd=ROOT) for rank in range(2)]
    found = [finish(rank)[0].partition("listening:")[2].split() for rank in ranks]
    assert found == [["127.0.0.1"] * 2, ["127.0.0.1"]]


def test_a_device_that_started_too_early_is_refused():
    code = """
        import torch, torchtpu, torch.distributed as dist
        torch.ones(1).to("tpu")
        dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=2)
    """
    assert "Call init_process_group before its first use" in error_of_python(code)


BODIES = [
    *(("all_reduce", op, 1, 1) for op in ("SUM", "AVG", "MAX", "PRODUCT")),
    *(("reduce_scatter", op, "all", 1) for op in ("SUM", "MIN")),
    ("all_gather", "", 1, "all"),
    ("all_to_all", "", "all", "all"),
    ("scatter", 1, "all", 1),
    ("broadcast", 1, 1, 1),
]
DTYPES = ["bfloat16", "float32", "int64", "float64", "uint8"]


def functions_for(ranks, dtypes):
    yield programs.agreement(ranks)
    bodies = BODIES + [("send", 1, 1, 1)] * (ranks == 2)
    for dtype, (kind, option, *parts) in itertools.product(map(np.dtype, dtypes), bodies):
        shapes = [(128 * (ranks if part == "all" else 1),) for part in parts]
        yield programs.guarded(Payload(kind, option, dtype, *shapes), ranks, kind == "all_reduce")


@pytest.mark.parametrize(("chip", "ranks"), [("v5e", 4), ("v5p", 2), ("v6e", 256), ("v7x", 8)])
def test_every_collective_lowers_for_a_slice(chip, ranks):
    for function in functions_for(ranks, DTYPES):
        text = lowered.lower(CHIPS[chip], *function)[0].as_text()
        assert re.search(r"stablehlo\.(all_|reduce_scatter|collective_permute)", text)
        assert not re.search("bitcast_convert.*f64", text)


@pytest.mark.parametrize("op", ["SUM", "AVG"])
def test_only_a_tpu_gets_xlas_own_reduce_scatter_for_a_small_tensor(op):
    """On the CPU client, it would leave the group's sockets with tiny buffers."""
    function = programs.guarded(Payload("reduce_scatter", op, np.dtype("float32"), (8,), (4,)), 2)
    on_cpu = compiler.lower(*function, jax.devices("cpu")[0]).program
    assert "stablehlo.reduce_scatter" not in on_cpu.as_text()
    assert "stablehlo.reduce_scatter" in lowered.lower(CHIPS["v6e"], *function)[0].as_text()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ["MAX", "MIN", "PRODUCT"])
def test_no_reduction_gathers_whole_tensors(op, dtype):
    payload = Payload("all_reduce", op, np.dtype(dtype), (4096,), (4096,))
    text = lowered.lower(CHIPS["v6e"], *programs.guarded(payload, 256))[0].as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) == 4096


@pytest.mark.parametrize(
    ("shape", "ranks"), [((2, 2), 2), ((2, 2), 4), ((2, 4), 8), ((16, 16), 256)]
)
def test_every_collective_compiles_for_a_slice(shape, ranks):
    devices = offline.devices(CHIPS["v6e"], shape)[:ranks]
    for function in functions_for(ranks, DTYPES if shape == (2, 2) else DTYPES[:1]):
        program, options, _ = compiler.lower(*function, devices[0])
        module = partitions.over(ranks, program, "tpu")
        placed = jax_internals.placed_on(devices, options)
        text = devices[0].client.compile(module, *placed).hlo_modules()[0].to_string()
        assert re.search("all-|collective-permute", text)


def test_collectives_come_from_the_disk_cache_and_reuse_their_memory(tmp_path):
    code = """
        from torchtpu.distributed.collective import Collective
        given, execute = [], Collective.execute
        Collective.execute = lambda self, x: given.append(x) or execute(self, x)
        x, shared = torch.ones(77).to("tpu"), torch.ones(77).to("tpu")
        torch.tpu.reset_stats()
        dist.all_reduce(x)
        print("result", x.cpu()[0].item(), given[0].is_deleted(), torch.tpu.stats().compiles)
        dist.all_reduce(copy := shared.clone())
        assert (shared.cpu()[0], copy.cpu()[0]) == (1, 2)
    """
    for folder, compiles in (("first", ["0", "1"]), ("second", ["0", "0"])):
        (tmp_path / folder).mkdir()
        outputs = outputs_of(start_ranks(2, code, tmp_path / folder))
        assert [(status, text.split()[-3:-1]) for status, text, _ in outputs] == [
            (0, ["2.0", "True"])
        ] * 2
        assert sorted(text.split()[-1] for _, text, _ in outputs) == compiles


def test_the_launch_environment(monkeypatch):
    set_environment = torch.tpu.distributed.set_tpu_launch_env
    with mock.patch.dict(os.environ, {"MASTER_PORT": "7"}):
        set_environment(nproc_per_node=4)
        set_environment(nproc_per_node=2)
        assert [os.environ[name] for name in ("WORLD_SIZE", "MASTER_PORT")] == ["4", "7"]
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "first,second")
    with pytest.raises(ValueError, match="nnodes=3, but TPU_WORKER_HOSTNAMES names 2"):
        set_environment(nnodes=3)
    with pytest.raises(ValueError, match="this one's position"):
        set_environment()
    monkeypatch.setattr(slices, "find_chips", lambda: ["v7x"] * 8)
    with mock.patch.dict(os.environ, {"JOB_COMPLETION_INDEX": "1"}):
        set_environment(nnodes=2, nproc_per_node=8)
        names = "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "TORCH_TPU_TOPOLOGY"
        assert [os.environ[name] for name in names] == ["16", "1", "first", "2,2,2,2"]


def test_a_mesh_follows_the_chips(monkeypatch):
    with pytest.raises(RuntimeError, match="call init_process_group"):
        torch.tpu.topology_aware_mesh((1,))
    torch.tpu.init()
    places = [(x, y, 0) for y in range(4) for x in range(2)][::-1]
    chip = {"platform": "tpu", "device_kind": "TPU v5 lite", "core_on_chip": 0, "process_index": 0}
    chips = [mock.Mock(id=7 - n, coords=at, slice_index=0, **chip) for n, at in enumerate(places)]
    monkeypatch.setattr(job, "current", lambda: mock.Mock(devices=chips))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 8)
    ring = torch.tpu.topology_aware_mesh((8,))
    assert (ring.dtype, sorted(ring.tolist())) == (torch.int64, [*range(8)])
    hops = torch.tensor(places)[ring].diff(dim=0).abs().sum(1)
    assert hops.max() <= 2 and ring.tolist() != [*range(8)]
    with pytest.raises(ValueError, match="product is the world size, 8"):
        torch.tpu.topology_aware_mesh((2, 2))
    with pytest.raises(ValueError, match="one slice"):
        torch.tpu.topology_aware_mesh((2, 4), dcn_mesh_shape=(2, 1))
