"""Each kind of parallel training against one process on the CPU."""

import contextlib
import copy
import functools
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from benchmarks.models import mlp
from tests.distributed.ranks.launcher import scenario
from tests.helpers import assert_same, bounds

STEPS, ROWS, WIDTH = 3, 8, 12


def new_model(device="tpu"):
    torch.manual_seed(1)
    return mlp(WIDTH, 4).to(device)


def batch(step, part=0, parts=1):
    data = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    return data.chunk(parts, 1)[part]


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(model, part=0, parts=1, steps=range(STEPS), optimizer=None):
    optimizer = optimizer or new_optimizer(model)
    for step in steps:
        x, y = batch(step, part, parts).to(next(model.parameters()).device)
        F.mse_loss(model(x).float(), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_trained(parameters, steps=STEPS, tolerance=1e-5):
    expected = train(new_model("cpu"), steps=range(steps)).parameters()
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in parameters]
    assert_same(whole, list(expected), rtol=tolerance, atol=tolerance)


def sharded(model, **options):
    for layer in (*model[::2], model):
        fully_shard(layer, **options)
    return model


def split_by_features(model, mesh):
    styles = zip("0246", itertools.cycle((ColwiseParallel, RowwiseParallel)))
    return parallelize_module(model, mesh, {name: style() for name, style in styles})


@scenario()
def ddp(rank, size, folder):
    model = new_model()
    model[0].bias.data += rank  # Rank 0's is broadcast.
    assert_trained(train(DistributedDataParallel(model), rank, size).parameters())


@scenario("fused")
def ddp_compiled_with_a_hook_and_bucket_views(rank, size, folder):
    model = DistributedDataParallel(new_model(), [rank], gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_trained(train(torch.compile(model), rank, size).parameters(), tolerance=2e-3)


@scenario("strict", "fused")
def ddp_with_no_sync_and_an_unused_parameter(rank, size, folder):
    model = new_model()
    model.unused = unused = nn.Parameter(torch.ones(3).to("tpu"))
    model = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = new_optimizer(model)
    for step, half in itertools.product(range(STEPS), range(2)):
        x, y = batch(step, 2 * rank + half, 2 * size).to("tpu")
        with contextlib.nullcontext() if half else model.no_sync():
            (F.mse_loss(model(x), y) / 2).backward()
        if half:
            optimizer.step()
            optimizer.zero_grad()
    assert_trained(p for p in model.parameters() if p is not unused)


@scenario("strict", "fused")
def ddp_replicas_stay_identical_while_ranks_diverge(rank, size, folder):
    for kind in ("optimizer", "by hand"):
        model = DistributedDataParallel(new_model())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for step in range(6):
            loss = model(torch.randn(3 + rank % 2, WIDTH).to("tpu")).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            if rank == 0 and step % 2:
                loss.item(), norm.item()
            if kind == "optimizer":
                optimizer.step()
            for parameter in model.parameters() if kind == "by hand" else ():
                change = parameter.grad * 0.37
                if rank == 0:
                    change.cpu()
                parameter.data -= change
            optimizer.zero_grad()
            if rank == 0 and step == 2:
                with torch.no_grad():
                    model.module(torch.ones(5, WIDTH).to("tpu")).cpu()
                torch.save(model.state_dict(), folder / "model.pt")
        weights = torch.cat([p.detach().cpu().flatten() for p in model.parameters()])
        dist.all_gather_object(replicas := [None] * size, weights)
        assert all(torch.equal(replica, weights) for replica in replicas)


@scenario()
def fsdp1(rank, size, folder):
    model = FullyShardedDataParallel(new_model("cpu"), device_id=torch.device("tpu"))
    with FullyShardedDataParallel.summon_full_params(train(model, rank, size)):
        assert_trained(model.parameters())


@scenario()
def fsdp2(rank, size, folder):
    assert_trained(train(sharded(new_model()), rank, size).parameters())


@scenario("fused")
def fsdp2_compiled_in_mixed_precision_on_two_dimensions(rank, size, folder):
    mesh = dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = new_model()
    model[2].compile()
    model = sharded(model, mesh=mesh, mp_policy=policy)
    assert_trained(train(model, rank, size).parameters(), tolerance=5e-3)


@scenario("fused")
def fsdp2_frees_what_it_reshards_and_stops_compiling(rank, size, folder):
    def active_bytes():
        torch.tpu.synchronize()
        return torch.tpu.memory_stats()["active_bytes.all.current"]

    before, model = active_bytes(), sharded(mlp(256, 4).to("tpu"))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(2, 256).to("tpu")
    for _ in range(5):
        torch.tpu.reset_stats()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.tpu.stats().compiles == 0
    assert active_bytes() - before <= 0.3 * 3 * sum(4 * p.numel() for p in model.parameters())


@scenario()
def tensor_parallel(rank, size, folder):
    model = split_by_features(new_model(), dist.init_device_mesh("tpu", (size,)))
    run = torch.compile(model) if torch.tpu.eager_mode == "debug" else model
    assert_trained(train(run).parameters())


@scenario("strict", "fused")
def fsdp2_with_tensor_parallel(rank, size, folder):
    mesh = dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=("data", "features"))
    model = sharded(split_by_features(new_model(), mesh["features"]), mesh=mesh["data"])
    assert_trained(train(model, mesh["data"].get_local_rank(), 2).parameters())


@scenario("strict", "fused")
def pipelines(rank, size, folder):
    expected = train(new_model("cpu"))[2 * rank : 2 * rank + 2]
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        part = copy.deepcopy(new_model()[2 * rank : 2 * rank + 2])
        stage = pipelining.PipelineStage(part, rank, size, torch.device("tpu"))
        schedule, optimizer = kind(stage, 4, F.mse_loss), new_optimizer(part)
        for step in range(STEPS):
            x, y = batch(step).to("tpu")
            schedule.step(*([x] if rank == 0 else []), target=y)
            optimizer.step()
            optimizer.zero_grad()
        assert_same([*part.parameters()], [*expected.parameters()], rtol=1e-5, atol=1e-5)


@scenario("fused")
def checkpoint_is_saved_or_resumed(rank, size, folder):
    """The first job to run this saves, and a later one of another size goes on from there."""
    path, model = Path(os.environ["CHECKPOINT"]), sharded(new_model())
    optimizer, is_saved = new_optimizer(model), (path / ".metadata").exists()
    if is_saved:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.load(state, checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, rank, size, range(STEPS, 2 * STEPS), optimizer)
        assert_trained(model.parameters(), 2 * STEPS)
    else:
        train(model, rank, size, optimizer=optimizer)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=path)


@scenario("strict", "fused")
def a_closure_pads_and_replicas_stay_identical(rank, size, folder):
    model = DistributedDataParallel(new_model())
    optimizer, is_padded = new_optimizer(model), []

    def closure(rows):
        optimizer.zero_grad()
        result = model(torch.randn(rows, WIDTH).to("tpu"))
        is_padded.append(any(bounds(result)))
        result.square().mean().backward()

    for rows in (17, 22, 19, 25):
        optimizer.step(functools.partial(closure, rows + rank))
    assert is_padded[1:] == [True] * 3
    own = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


@scenario("strict")
def attention_on_sharded_tensors(rank, size, folder):
    def attend(*inputs):
        result = F.scaled_dot_product_attention(*inputs, enable_gqa=True)
        return result, torch.autograd.grad(result, inputs, result.detach())

    line, grid = (init_device_mesh("tpu", shape) for shape in ([size], [2, size // 2]))
    compiled = torch.compile(F.scaled_dot_product_attention)
    # Six key heads do not split evenly among four ranks.
    for mesh, placements, groups in [
        (line, [Shard(0)], 2),
        (line, [Shard(1)], 4),
        (line, [Shard(1)], 6),
        (grid, [Shard(0), Shard(1)], 2),
    ]:
        shapes = (4, 2 * groups, 5, 8), (4, groups, 7, 8), (4, groups, 7, 8), (5, 7)
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        layouts = [placements] * 3 + [[Replicate()] * mesh.ndim]
        sharded = [distribute_tensor(x, mesh, p) for x, p in zip(inputs, layouts, strict=True)]
        result, grads = attend(*sharded)
        assert groups == 6 or [*result.placements] == placements
        assert_same((result.full_tensor(), (*(g.full_tensor() for g in grads),)), attend(*inputs))
    result = compiled(*sharded[:3], is_causal=True, enable_gqa=True)
    result.sum().backward()
    expected = F.scaled_dot_product_attention(*inputs[:3], is_causal=True, enable_gqa=True)
    expected.sum().backward()
    assert_same((result.full_tensor(), sharded[1].grad.full_tensor()), (expected, inputs[1].grad))


@scenario("strict")
def ddp_with_the_bfloat16_hook(rank, size, folder):
    model = DistributedDataParallel(new_model())
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    assert_trained(train(model, rank, size).parameters(), tolerance=5e-3)


@scenario("strict")
def dropout_on_a_sharded_tensor(rank, size, folder):
    def dropped(x):
        return F.dropout(F.dropout(x, 0.25), 0.25)

    mesh, draws = init_device_mesh("tpu", (2, 2)), []
    x = distribute_tensor(torch.ones(2, 64), mesh, [Replicate(), Shard(0)]).requires_grad_()
    captured = torch.tpu.capture(lambda: dropped(x.detach()).to_local())
    for run in (dropped, torch.compile(dropped, fullgraph=True), None):
        torch.manual_seed(0)
        results = [run(x) if run else captured() for _ in range(6)]
        if run:
            assert_same(
                torch.autograd.grad(results[0].sum(), x)[0].to_local(), results[0].to_local()
            )
        draws.append(torch.stack([each.to_local() if run else each for each in results]))
    assert_same(draws[1:], draws[:1] * 2)
    dist.all_gather(of_ranks := [torch.empty_like(draws[0]) for _ in range(size)], draws[1])
    assert torch.equal(of_ranks[0], of_ranks[2]) and not torch.equal(*of_ranks[:2])
    assert not torch.equal(*draws[0][:2])


@scenario("strict")
def attention_in_a_ring(rank, size, folder):
    mesh, whole = init_device_mesh("tpu", (size,)), torch.randn(4, 2, 2, 8 * size, 8)
    *inputs, grad = (x.clone().requires_grad_() for x in whole)
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
    expected = [expected, *torch.autograd.grad(expected, inputs, grad)]
    *inputs, grad = buffers = [x.to("tpu") for x in whole]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = F.scaled_dot_product_attention(*inputs, is_causal=True)
        parts = [result, *torch.autograd.grad(result, inputs, grad)]
    assert_same([*context_parallel_unshard(mesh, parts, [2] * 4)], expected, rtol=1e-4, atol=1e-5)
