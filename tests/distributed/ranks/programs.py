"""Collectives inside compiled graphs, captured steps and functions that are marked `spmd_safe`."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import training
from tests.distributed.ranks.collectives import blank, of_all, of_rank
from tests.distributed.ranks.launcher import scenario
from tests.helpers import assert_same
from tests.programs.test_chains import Deep
from torchtpu.cli.selftest.chip import doubled
from torchtpu.distributed.channel import Channel
from torchtpu.runtime import jax_internals, notices

STEPS = 7
WRAPPERS = {
    "spmd_safe": lambda f: torch.tpu.distributed.spmd_safe(f),
    "capture": lambda f: torch.tpu.capture(f),
    "compile": lambda f: torch.compile(f, fullgraph=True),
}


@contextlib.contextmanager
def launches():
    """The text of each program that is launched among several ranks, with any headers."""
    texts, launch = [], jax_internals.launch_in_order

    def counting(executable, arguments):
        texts.append(executable.hlo_modules()[0].to_string())
        return launch(executable, arguments)

    with mock.patch.object(jax_internals, "launch_in_order", counting):
        yield texts


def steady(step, *inputs):
    """Its result once it is warm, and the text of each program that it then launches."""
    for _ in range(5):
        step(*(x + 0 for x in inputs))
    copies = [x + 0 for x in inputs]
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    with launches() as texts:
        result = step(*copies)
    assert (torch.tpu.stats().launches, torch.tpu.stats().compiles) == (1, 0)
    return result, texts


def counting_launches(step):
    def counted(*inputs):
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        with launches() as texts:
            result = step(*inputs)
        counted.launches = torch.tpu.stats().launches + len(texts) - 1
        return result

    return counted


@scenario("strict", "fused")
def every_collective_is_a_node(rank, size, folder):
    def function(x):
        whole, part, mixed = blank(size, size, 2), blank(2), blank(size, 2)
        dist.all_gather_into_tensor(whole.view(-1, 2), x * 2)
        dist.reduce_scatter_tensor(part, x.flatten())
        dist.all_to_all_single(mixed, x)
        first = functional.broadcast(x + 1, 1, dist.group.WORLD) + 0
        dist.all_reduce(least := x.bfloat16(), dist.ReduceOp.MIN)
        dist.all_reduce(product := x.long(), dist.ReduceOp.PRODUCT)
        dist.all_reduce(x)
        return whole, part, mixed, first, least, product, x

    inputs = torch.stack(of_all(size, size, 2))
    expected = 2 * inputs, inputs.sum(0)[rank], inputs[:, rank], inputs[1] + 1
    expected += inputs.amin(0).bfloat16(), inputs.long().prod(0), inputs.sum(0)
    for wrap in WRAPPERS.values():
        torch.compiler.reset()
        result, (program,) = steady(wrap(function), inputs[rank].to("tpu"))
        assert_same(result, expected)
        assert all(name in program for name in ("all-gather", "all-reduce", "all-to-all"))


@scenario("strict")
def both_dimensions_of_a_mesh_are_in_one_program(rank, size, folder):
    mesh = DeviceMesh("tpu", torch.tpu.topology_aware_mesh((2, 2)))

    def rows(x):
        return functional.all_reduce(x * 2, "sum", (mesh, 1)) + 0

    def both(x):
        return functional.all_gather_tensor(rows(x), 0, (mesh, 0)) + 0

    totals = 2 * torch.stack(of_all(size, 3)).view(2, 2, 3).sum(1)
    for name, wrap in WRAPPERS.items():
        result, (program,) = steady(wrap(both), of_rank(rank, 3).to("tpu"))
        assert_same(result, totals.flatten())
        assert "{{0,1},{2,3}}" in program and "{{0,2},{1,3}}" in program
        if name == "spmd_safe" or rank < 2:  # Only the mark promises that all ranks call it.
            result, (program,) = steady(wrap(rows), of_rank(rank, 3).to("tpu"))
            assert_same(result, totals[rank // 2])
            assert ("{{0,1},{2,3}}" in program) == (name == "spmd_safe")


def parallel_forms(size):
    grid = dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=("data", "features"))
    by_features = training.split_by_features(training.new_model(), grid["features"])
    yield DistributedDataParallel(training.new_model()), dist.get_rank(), size
    yield training.sharded(training.new_model()), dist.get_rank(), size
    yield training.sharded(training.new_model(), mesh=grid), dist.get_rank(), size
    yield training.sharded(by_features, mesh=grid["data"]), grid["data"].get_local_rank(), 2


def step_of(model, optimizer, zeroes_first=False):
    def step(x, y):
        if zeroes_first:
            optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        if not zeroes_first:
            optimizer.zero_grad()
        return loss.detach()

    return step


@scenario("strict")
def a_parallel_step_is_one_program(rank, size, folder):
    for name, zeroes_first in [("capture", False), ("capture", True), ("spmd_safe", False)]:
        for model, part, parts in parallel_forms(size):
            step = step_of(model, training.new_optimizer(model), zeroes_first)
            step = counting_launches(WRAPPERS[name](step))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "The captured step|In one program")
                for number in range(STEPS):
                    step(*(x.to("tpu") for x in training.batch(number, part, parts)))
                    if rank == 0 and number % 2:
                        torch.ones(number).to("tpu").sum().item()
            assert step.launches == 1, (name, model)
            training.assert_trained(model.parameters(), STEPS)


@scenario("strict")
def a_deep_step_is_a_few_programs(rank, size, folder):
    def new_model(device):
        torch.manual_seed(1)
        layers = (torch.nn.TransformerEncoderLayer(12, 2, 8, 0.0) for _ in range(16))
        return torch.nn.Sequential(*layers).to(device)

    def by_rows(model):
        return lambda x: model(x[None])[0]

    expected, model = new_model("cpu"), new_model("tpu")
    for module in (*model, model):
        fully_shard(module)
    step = torch.tpu.capture(step_of(by_rows(model), training.new_optimizer(model)))
    reference = step_of(by_rows(expected), training.new_optimizer(expected))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The captured step|In one program")
        for number in range(STEPS):
            torch.tpu.reset_stats()
            step(*training.batch(number, rank, size).to("tpu")).item()
            reference(*training.batch(number))
    stats = torch.tpu.stats()
    assert stats.ops <= 3 and 8 < stats.launches < 32, stats  # Two copy its arguments.
    whole = [p.full_tensor() for p in model.parameters()]
    assert_same(whole, [*expected.parameters()], rtol=1e-3, atol=1e-3)


@scenario("strict")
def a_deep_graph_is_a_few_programs(rank, size, folder):
    def network(device, averaged):
        torch.manual_seed(1)
        model, seen = Deep(32).to(device), torch.zeros(8, device=device)

        def run(ids):
            x = model.words(ids)
            for layer in model.layers:
                x = x + averaged(layer(x, ids.new_zeros(1))) / 8
            return seen.add_(x[0, 0]) + x + model.words(ids)

        return torch.no_grad()(run), seen

    ids, share = torch.arange(32).view(2, 16) % 20, torch.tensor(rank / sum(range(size))).to("tpu")
    run, seen = network("tpu", lambda x: functional.all_reduce(x * share, "sum", dist.group.WORLD))
    run, (reference, _) = torch.compile(run, fullgraph=True), network("cpu", lambda x: x)
    for _ in range(2):
        torch.tpu.reset_stats()
        assert_same(run(ids.to("tpu")), reference(ids), rtol=1e-3, atol=1e-3)
    stats = torch.tpu.stats()
    assert stats.ops == 1 and 6 <= stats.launches < 16, stats
    before = seen.cpu()
    with pytest.raises(IndexError if rank == 1 else dist.DistBackendError):
        run((ids + 20 * (rank == 1)).to("tpu")).cpu()
    assert_same(seen, before)


@scenario("fused")
def ranks_with_other_shapes_run_it_in_pieces(rank, size, folder):
    def new_model(device):
        torch.manual_seed(1)
        layers = torch.nn.Linear(12, 5), torch.nn.Tanh(), torch.nn.Linear(5, 12)
        return torch.nn.Sequential(*layers).to(device)

    expected, model = new_model("cpu"), training.sharded(new_model("tpu"))
    step = torch.tpu.capture(step_of(model, training.new_optimizer(model)))
    notices._given.discard("pieces")
    with pytest.warns(UserWarning, match="rank 0 and rank 2 have the same collectives"):
        for number in range(STEPS):
            step(*training.batch(number, rank, size).to("tpu"))
    training.train(expected, steps=range(STEPS))
    assert_same([p.full_tensor() for p in model.parameters()], [*expected.parameters()])

    mean = torch.compile(lambda x: functional.all_reduce(x.sum(), "avg", dist.group.WORLD) + 1)
    for rows in ([3, 3, 3, 3], [3, 5, 40, 3], [4, 3, 9, 3]):
        assert mean(torch.ones(rows[rank]).to("tpu")).item() == sum(rows) / size + 1


def summed(x):
    return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1


def largest(x):
    return functional.all_reduce(x * 2, "max", dist.group.WORLD) + 1


@scenario("strict", "fused")
def different_programs_name_both_sides(rank, size, folder):
    x = torch.ones(3).to("tpu")
    for wrap in WRAPPERS.values():
        first, second = wrap(summed), wrap(largest)
        for step in (first, second):
            steady(step, x)
        ours = r"rank 0 made a program with all_reduce \(SUM\) of float32\[3\]"
        for other, text in [(second, r"a program with all_reduce \(MAX\)"), (summed, "all_reduce")]:
            with pytest.raises(dist.DistBackendError, match=f"{ours}.*rank 2 made {text}"):
                (other if rank == 2 else first)(x).cpu()
        assert_same([first(x), summed(x)], [x * 2 * size + 1] * 2)
    with pytest.raises(dist.DistBackendError, match="spmd_safe, rank 0 and rank 1 made"):
        WRAPPERS["spmd_safe"](lambda: summed(x.sin() if rank else x.cos()))()


@scenario("strict")
def a_disagreement_leaves_the_weights(rank, size, folder):
    def updating(op):
        def step(weights):
            dist.all_reduce(change := weights * 0 + 1, op)
            weights += change

        return torch.tpu.capture(step)

    weights, steps = (
        torch.zeros(3).to("tpu"),
        [updating(dist.ReduceOp.SUM), updating(dist.ReduceOp.MAX)],
    )
    for step in steps * 5:
        step(weights)
    with pytest.raises(dist.DistBackendError, match="ranks disagree"):
        steps[rank % 2](weights)
    steps[1](weights)
    assert weights.tolist() == [5 * size + 6] * 3


@scenario("strict")
def what_needs_the_host_is_refused_in_a_capture(rank, size, folder):
    x = torch.ones(size).to("tpu")
    uneven = [2, *[1] * (size - 2), 0]
    for words, call in {
        "A barrier": dist.barrier,
        "A send or a receive": lambda: dist.send(x, (rank + 1) % size),
        "uneven split sizes": lambda: dist.all_to_all_single(x, x, uneven, uneven),
    }.items():
        refusal = pytest.raises(RuntimeError, match=f"{words} cannot be captured")
        with refusal, torch.accelerator.Graph():
            call()


@scenario("strict")
def a_graph_replays_its_collectives(rank, size, folder):
    x = torch.zeros(2).to("tpu")
    with (graph := torch.accelerator.Graph()):
        dist.all_reduce(x.add_(1))
    graph.replay(), graph.replay()
    assert x.tolist() == [size * (size + 1)] * 2


@scenario("strict")
def calls_with_a_root_work_in_a_marked_function(rank, size, folder):
    @torch.tpu.distributed.spmd_safe
    def function(x):
        dist.reduce(at_root := x * 2, dst=1)
        dist.all_reduce(at_root := at_root + 1)
        return at_root

    assert function(torch.ones(1).to("tpu")).item() == 2 * size + 2 * (size - 1) + size


@scenario("strict")
def a_mesh_and_a_marked_step_launch_nothing_on_a_subset(rank, size, folder):
    def step(x):
        return functional.all_reduce(doubled(x), "sum", (mesh, 1)) + 0

    pairs = [[0, 3], [1, 2]]  # No other scenario has connected these.
    with launches() as texts:
        mesh = DeviceMesh("tpu", pairs, mesh_dim_names=("across", "pairs"))
        result = torch.tpu.distributed.spmd_safe(step)(torch.full((8, 128), 1.0 * rank).to("tpu"))
    assert_same(result, torch.full((8, 128), 6.0))
    assert texts and all(f"num_partitions={size}" in text for text in texts)


@scenario("strict")
def the_headers_do_not_wait_for_the_step_before(rank, size, folder):
    @torch.tpu.distributed.spmd_safe
    def step(x):
        for _ in range(40):
            x = (x @ x).tanh()
        dist.all_reduce(x)
        return x

    x, follow, earlier, were_running = torch.eye(512).to("tpu"), Channel.follow, [], []

    def following(channel, description, timeout, done):
        were_running.extend(not each.is_ready() for each in earlier[-1:])
        earlier.append(done)
        follow(channel, description, timeout, done)

    step(x).cpu()
    with mock.patch.object(Channel, "follow", following):
        results = [step(x) for _ in range(4)]
    assert_same(results[0], results[-1])
    assert any(were_running)
