"""Each collective against what the CPU computes from every rank's inputs."""

import datetime
import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import P2POp, ReduceOp

from tests.distributed.ranks.launcher import scenario
from tests.helpers import assert_same

REDUCTIONS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def of_rank(rank, *shape, dtype=torch.float32):
    values = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(rank))
    return values + 2**40 if dtype == torch.int64 else values.to(dtype)


def of_all(size, *shape, **options):
    return [of_rank(rank, *shape, **options) for rank in range(size)]


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="tpu")


@scenario("strict")
def every_reduce_op(rank, size, folder):
    for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.float64):
        inputs = of_all(size, size, 3, dtype=dtype)
        if dtype.is_floating_point:
            inputs[1][0, 0] = torch.nan
        for name, combine in list(REDUCTIONS.items())[: 4 if dtype.is_floating_point else None]:
            expected, op = functools.reduce(combine, inputs), getattr(ReduceOp, name)
            x, part = inputs[rank].to("tpu"), blank(3, dtype=dtype)
            if name in ("SUM", "MAX"):
                dist.reduce_scatter_tensor(part, x, op)
                assert_same(part, expected[rank])
            dist.all_reduce(x, op)
            assert_same(x, expected)
    x, y = (of_rank(rank, 5).to("tpu") for _ in range(2))
    dist.all_reduce(x, ReduceOp.AVG)
    dist.all_reduce(y, dist._make_nccl_premul_sum(0.5))
    assert_same([x * size, y * 2], [sum(of_all(size, 5))] * 2)


@scenario()
def reductions_of_any_layout(rank, size, folder):
    views = (lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2, 3], lambda x: x[:0], torch.flatten)
    for view in views:
        x, expected = of_rank(rank, 3, 4).to("tpu"), of_rank(rank, 3, 4)
        dist.all_reduce(view(x), async_op=True).wait()
        view(expected).copy_(view(sum(of_all(size, 3, 4))))
        assert_same(x, expected)
    x = of_rank(rank, 3, 4).to("tpu")
    kept, pending = x.clone() if rank else of_rank(rank, 3, 4), x + 1
    dist.all_reduce(x)
    assert_same([kept, pending - 1], [of_rank(rank, 3, 4)] * 2)
    x = of_rank(rank, 3, 4).to("tpu")
    dist.reduce(x := x.T.contiguous().T if rank == 1 else x, dst=1)
    assert_same(x, sum(of_all(size, 3, 4)) if rank == 1 else of_rank(rank, 3, 4))
    dist.all_reduce(z := of_rank(rank, 2, dtype=torch.complex64).to("tpu") * 1j)
    assert_same(z, sum(of_all(size, 2)) * 1j)


@scenario()
def broadcast_keeps_every_bit(rank, size, folder):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        expected = torch.tensor([-0.0, torch.nan, 1e-40, -torch.inf], dtype=dtype)
        dist.broadcast(x := expected.to("tpu") if rank == 1 else blank(4, dtype=dtype), src=1)
        assert torch.equal(x.cpu().view(torch.uint8), expected.view(torch.uint8))


@scenario()
def gathers_and_scatters(rank, size, folder):
    for shape in ((2, 3), ()):
        inputs = of_all(size, *shape)
        x, parts = inputs[rank].to("tpu"), [blank(*shape) for _ in range(size)]
        dist.all_gather(parts, x)
        assert_same(parts, inputs)
        dist.gather(x + 1, parts if rank == 1 else None, dst=1)
        assert_same(parts, [part + (rank == 1) for part in inputs])
        dist.scatter(x, parts if rank == 1 else None, src=1)
        assert_same(x, inputs[rank] + 1)
        dist.reduce_scatter(x, parts)
        assert_same(x, inputs[rank] * size + 1)
    whole = blank(2 * size, 3)
    dist.all_gather_into_tensor(whole, whole[2 * rank : 2 * rank + 2].copy_(of_rank(rank, 2, 3)))
    assert_same(whole, torch.cat(of_all(size, 2, 3)))
    uneven = [blank(other + 1) for other in range(size)]
    dist.all_gather(uneven, of_rank(rank, rank + 1).to("tpu"))
    assert_same(uneven, [of_rank(other, other + 1) for other in range(size)])
    dist.reduce_scatter(x := blank(rank + 1), uneven)
    assert_same(x, of_rank(rank, rank + 1) * size)


@scenario()
def all_to_all(rank, size, folder):
    dist.all_to_all_single(y := blank(size, 2), of_rank(rank, size, 2).to("tpu"))
    assert_same(y, torch.stack([x[rank] for x in of_all(size, size, 2)]))

    def part(source, destination):  # Rank 0's happen to be even, and some are empty.
        return of_rank(size * source + destination, (source * destination + 1) % 3, 2)

    sent, expected = [part(rank, r) for r in range(size)], [part(r, rank) for r in range(size)]
    y = blank(*torch.cat(expected).shape)
    dist.all_to_all_single(y, torch.cat(sent).to("tpu"), [*map(len, expected)], [*map(len, sent)])
    assert_same(y, torch.cat(expected))
    dist.all_to_all(received := [blank(*x.shape) for x in expected], [x.to("tpu") for x in sent])
    assert_same(received, expected)


@scenario()
def sends(rank, size, folder):
    x, y, after, before = of_rank(rank, 3).to("tpu"), blank(3), (rank + 1) % size, (rank - 1) % size
    if rank % 2:
        dist.recv(y, rank - 1, tag=7)
        assert_same(y, of_rank(rank - 1, 3))
    else:
        dist.isend(x, rank + 1, tag=7).wait()
    ring = [P2POp(dist.irecv, y, before), P2POp(dist.isend, x, after)]
    ring += [P2POp(dist.isend, x, before), P2POp(dist.irecv, x, after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_same([y, x], [of_rank(before, 3), of_rank(after, 3)])


@scenario()
def objects(rank, size, folder):
    dist.all_gather_object(found := [None] * size, {"é": "x" * rank})
    assert found == [{"é": "x" * other} for other in range(size)]
    dist.broadcast_object_list(found := [rank, "text"], src=1)
    assert found == [1, "text"]
    dist.scatter_object_list(own := [None], [*range(size)], src=0)
    dist.gather_object(own, found := [None] * size if rank == 0 else None)
    assert found == (None if rank else [[other] for other in range(size)])


@scenario()
def subgroups(rank, size, folder):
    evens, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    alone = dist.new_group([3])
    dist.all_reduce(x := torch.tensor([rank, 1]).to("tpu"), group=evens)
    if rank == 3:
        dist.all_reduce(x, group=alone)
    dist.barrier(evens)
    assert x.tolist() == [4 if rank % 2 else 2, 2]


@scenario()
def functional_and_compiled(rank, size, folder):
    mesh = dist.init_device_mesh("tpu", (size,))

    def function(x):
        total = functional.all_reduce(x * 2, "sum", mesh)
        functional.all_reduce(x - 1, "sum", mesh)  # Nothing uses it.
        whole = functional.all_gather_tensor(total + x, 0, mesh)
        mixed = functional.all_to_all_single(whole, None, None, mesh)
        dist.all_reduce(x)
        return functional.reduce_scatter_tensor(whole, "sum", 0, mesh) + x, mixed

    total = sum(of_all(size, 3))
    own = 2 * total + of_rank(rank, 3)
    for run in (function, torch.compile(function, fullgraph=True)):
        assert_same(run(of_rank(rank, 3).to("tpu")), (size * own + total, own.repeat(size)))


@scenario("strict", "fused")
def launching_does_not_wait_and_an_unused_result_is_computed(rank, size, folder):
    x, flag = torch.ones(7).to("tpu"), folder / f"launched-{torch.tpu.eager_mode}"
    while rank and not flag.exists():
        time.sleep(0.01)
    work = dist.all_reduce(y := x * 2, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        del y
        flag.touch()
    else:
        assert_same(y, x * 2 * size)


@scenario()
def disagreement_names_both_sides(rank, size, folder):
    x = torch.ones(4).to("tpu")
    others = {
        r"all_reduce \(SUM\) of float32\[5\]": lambda: dist.all_reduce(x.new_ones(5)),
        r"all_reduce \(SUM\) of int32\[4\]": lambda: dist.all_reduce(x.int()),
        r"all_reduce \(MAX\)": lambda: dist.all_reduce(x.clone(), ReduceOp.MAX),
        r"broadcast from rank 0": lambda: dist.broadcast(x.clone(), 0),
        r"barrier": dist.barrier,
    }
    for text, other in others.items():
        pattern = rf"rank 0 made all_reduce \(SUM\) of float32\[4\].*rank 2 made {text}"
        with pytest.raises(dist.DistBackendError, match=pattern):
            other() if rank == 2 else dist.all_reduce(x.clone())
            assert torch.tpu.eager_mode != "debug"
            torch.tpu.synchronize()
    dist.all_reduce(x)
    assert x.tolist() == [size] * 4


@scenario("strict")
def a_collective_behind_an_unread_disagreement_fails_and_the_next_works(rank, size, folder):
    x, behind = torch.ones(6).to("tpu"), torch.ones(6).to("tpu")
    dist.all_reduce(x.new_ones(7 if rank == 2 else 6))
    work = dist.all_reduce(behind, async_op=True)
    with pytest.raises(dist.DistBackendError, match="ranks disagree"):
        torch.tpu.synchronize()
    with pytest.raises(dist.DistBackendError, match="earlier disagreement"):
        work.wait(datetime.timedelta(seconds=60))
    for each in (x, y := x.new_ones(7)):
        dist.all_reduce(each)
    assert x.tolist() + y.tolist() == [size] * 13


@scenario("strict")
def bad_calls_are_refused_before_anything_is_sent(rank, size, folder):
    x = torch.ones(size + 1).to("tpu")
    for words, call in {
        "times the elements": lambda: dist.all_gather_into_tensor(blank(3), x),
        "one dtype": lambda: dist.reduce_scatter_tensor(blank(1, dtype=torch.int32), x),
        "cannot be split": lambda: dist.all_to_all_single(x, x),
        "BAND with torch.float32": lambda: dist.all_reduce(x, ReduceOp.BAND),
        "Pass src": lambda: dist.recv(x),
        "sends to itself": lambda: dist.isend(x, rank),
        "No backend type associated with device type cpu": lambda: dist.all_reduce(x.cpu()),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            call()


@scenario("strict")
def new_split_sizes_compile_nothing(rank, size, folder):
    def part(step, source, destination):
        return of_rank(size * source + destination, 5 + (step * source + 3 * destination) % 3, 2)

    for step in range(6):
        torch.tpu.reset_stats()
        sent = [part(step, rank, peer) for peer in range(size)]
        expected = [part(step, peer, rank) for peer in range(size)]
        y, sizes = blank(*torch.cat(expected).shape), [[*map(len, z)] for z in (expected, sent)]
        dist.all_to_all_single(y, torch.cat(sent).to("tpu"), *sizes)
        assert_same(y, torch.cat(expected))
        assert step == 0 or torch.tpu.stats().compiles + torch.tpu.stats().disk_hits == 0
    sizes[1][2] += rank == 1
    x = blank(sum(sizes[1]), 2)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 sends \d+ elements to rank 2, which"):
        dist.all_to_all_single(y, x, *sizes)


@scenario("strict")
def the_extremes_of_every_dtype(rank, size, folder):
    values = torch.tensor([-torch.inf, -3.5, -0.25, 0.0, 2.0, torch.inf, torch.nan, -torch.nan])
    picks = torch.randint(8, (size, 200), generator=torch.Generator().manual_seed(0))
    integers = torch.tensor([-(2**31), 2**31 - 1, -1, 0, 1, -128, 127, 255])
    for inputs in (values, values.half(), integers.int(), integers.char(), integers.byte()):
        for op, combine in [(ReduceOp.MIN, torch.amin), (ReduceOp.MAX, torch.amax)]:
            dist.all_reduce(x := inputs[picks[rank]].to("tpu"), op)
            assert_same(x, combine(inputs[picks], 0), rtol=0, atol=0)


@scenario("strict", "fused")
def experts_compile_nothing_for_new_routing(rank, size, folder):
    """With lists, and the ops that expert parallelism runs on what arrives."""

    def count(step, source, destination):
        return 81 + (5 * step * source + 11 * destination + step) % 16  # All in one bucket.

    def worked_on(rows, counts):
        owners = torch.arange(size, device=rows.device)
        owners = owners.repeat_interleave(counts.to(rows.device), output_size=len(rows))
        return rows * owners[:, None] + torch.arange(len(rows), device=rows.device)[:, None]

    for step in range(7):
        torch.tpu.reset_stats()
        sent = [count(step, rank, peer) for peer in range(size)]
        received = [count(step, peer, rank) for peer in range(size)]
        x = torch.full((sum(sent), 3), 1.0 + rank).to("tpu")
        dist.all_to_all(parts := [blank(n, 3) for n in received], [*x.split(sent)])
        counts = torch.tensor(received)
        expected = torch.arange(1.0, size + 1).repeat_interleave(counts)[:, None].expand(-1, 3)
        assert_same(worked_on(torch.cat(parts), counts), worked_on(expected, counts))
        assert step < 4 or torch.tpu.stats().compiles + torch.tpu.stats().disk_hits == 0


@scenario("strict")
def sums_of_middling_size(rank, size, folder):
    inputs = of_all(size, size, 2049)
    dist.reduce_scatter_tensor(part := blank(2049), (x := inputs[rank].to("tpu")).flatten())
    dist.all_reduce(odd := x[1:].flatten().clone())
    assert_same([part, odd], [sum(inputs)[rank], sum(inputs)[1:].flatten()])


@scenario("strict")
def large_reduce_scatter(rank, size, folder):
    """Past 8 MiB the stand-in uses XLA's own op, as a TPU does at every size."""
    share = 2**21 // size + 1
    ramp = (torch.arange(size * share) % 1021).float()
    dist.reduce_scatter_tensor(part := blank(share), (ramp + rank).to("tpu"))
    assert_same(part, (size * ramp + sum(range(size))).view(size, -1)[rank])
