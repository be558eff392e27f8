"""`torch.accelerator.Graph` has the meaning of a CUDA graph."""

import contextlib
import threading
import traceback

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.models import GPT, mlp
from tests.helpers import assert_same, compiles_of, on_both, run_python
from torchtpu import pallas


@pytest.fixture(autouse=True, params=["strict", "fused"])
def _mode(request):
    with torch.tpu.set_eager_mode(request.param):
        yield


def captured(function, **options):
    graph = torch.accelerator.Graph(**options)
    with torch.Stream(), graph:
        result = function()
    return graph, result


def test_capturing_runs_nothing_and_a_replay_reads_present_contents():
    x, total = torch.arange(4.0).to("tpu"), torch.zeros(4, device="tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    graph, y = captured(lambda: total.add_(x) * 2)
    assert torch.tpu.stats().launches == 0
    assert total.tolist() == [0] * 4
    graph.replay()
    assert y.tolist() == [0, 2, 4, 6]
    kept = y.clone()
    x.copy_(torch.ones(4))
    graph.replay()
    assert (total.tolist(), y.tolist(), kept.tolist()) == ([1, 2, 3, 4], [2, 4, 6, 8], [0, 2, 4, 6])


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: None,
        lambda x: x.copy_(torch.arange(12).view(3, 4)),
        lambda x: x.view(-1).copy_(torch.arange(12).to("tpu")),
        lambda x: x[1].add_(5),
        lambda x: x.copy_(torch.tpu.mark_dynamic(torch.ones(3, 4).long().to("tpu"), 1) * 3),
        lambda x: x.view(torch.uint8).fill_(1),
        lambda x: x.untyped_storage().copy_(torch.arange(12).untyped_storage()),
    ],
)
def test_an_input_may_be_filled_in_any_way(fill):
    x = torch.empty(3, 4, dtype=torch.int64, device="tpu")
    graph, y = captured(lambda: x[1:].sum(1) + 1)
    fill(x)
    expected = x.cpu()
    graph.replay()
    assert_same((x, y), (expected, expected[1:].sum(1) + 1))


def test_copies_views_and_swaps_within_a_graph():
    def shuffle(a, b, c):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c[:, 1].add_(a).t()
        return old, old.clone(), c[1], torch.tensor([1.0, 2.0, 3.0], device=a.device) + b

    on_cpu = [torch.randn(3), torch.randn(3), torch.randn(3, 2)]
    on_tpu = [tensor.to("tpu") for tensor in on_cpu]
    graph, results = captured(lambda: shuffle(*on_tpu))
    for _ in range(3):
        graph.replay()
        assert_same((results, on_tpu), (shuffle(*on_cpu), on_cpu))


def test_a_replay_reads_cpu_tensors_again():
    batch, scale = torch.ones(3).pin_memory(), torch.tensor(2.0)
    graph, y = captured(lambda: batch.to("tpu", non_blocking=True) * scale)
    batch.numpy()[0] = 5
    scale.fill_(3)
    graph.replay()
    assert y.tolist() == [15, 3, 3]


def test_replays_draw_what_eager_code_would():
    own = torch.Generator("tpu")

    def draw():
        noise = torch.randn(5, device="tpu", generator=own)
        return F.dropout(torch.ones(64, device="tpu")), noise, torch.rand(3, device="tpu")

    def seed():
        torch.manual_seed(1)
        own.manual_seed(2)

    seed()
    expected = [draw() for _ in range(3)]
    seed()
    graph, results = captured(draw)
    for wanted in expected[:2]:
        graph.replay()
        assert_same(results, wanted)
    assert_same(draw(), expected[2])


def test_checkpointing_recomputes_with_the_same_draws():
    x = torch.ones(256, device="tpu", requires_grad=True)

    def step():
        y = checkpoint(F.dropout, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    graph, (y, grad) = captured(step)
    seen = set()
    for _ in range(2):
        graph.replay()
        assert_same(grad, y)
        seen.add(tuple(y.tolist()))
    assert len(seen) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_is_one_launch_that_reuses_its_memory(compiled):
    reference, model = on_both(GPT(vocabulary=32, length=8, width=16, layers=1))
    lr, ids = torch.tensor(1e-2, device="tpu"), torch.zeros(2, 8, dtype=torch.int64, device="tpu")
    ours = torch.optim.AdamW(model.parameters(), lr, eps=1e-4, capturable=True)
    theirs = torch.optim.AdamW(reference.parameters(), 1e-2, eps=1e-4)
    forward = torch.compile(model) if compiled else model

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    step(forward, ours, ids), step(reference, theirs, ids.cpu())
    graph, loss = captured(lambda: step(forward, ours, ids))
    padded_ids = 2 * 16 * ids.itemsize
    for index in range(4):
        ids.copy_(batch := torch.randint(32, (2, 8)))
        theirs.param_groups[0]["lr"] = 1e-2 / (index + 1)
        lr.fill_(1e-2 / (index + 1))
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_stats()["active_bytes.all.current"]
        graph.replay()
        assert_same(loss, step(reference, theirs, batch), atol=1e-4, rtol=1e-4)
        if index > 0:
            assert (torch.tpu.stats().launches, torch.tpu.stats().compiles) == (1, 0)
            assert torch.tpu.memory_stats()["active_bytes.all.peak"] <= before + padded_ids
    assert_same([*model.parameters()], [*reference.parameters()], atol=1e-4, rtol=1e-3)


def test_forward_and_backward_as_two_graphs():
    reference, model = on_both(mlp(4, 2))
    x = torch.zeros(3, 4, device="tpu")
    forward, loss = captured(lambda: model(x).square().sum())
    backward, _ = captured(loss.backward, pool=forward.pool())
    for _ in range(2):
        x.copy_(batch := torch.randn(3, 4))
        torch.tpu.reset_stats()
        forward.replay(), backward.replay()
        reference.zero_grad()
        reference(batch).square().sum().backward()
        assert_same(*([weight.grad for weight in m.parameters()] for m in (model, reference)))
        assert torch.tpu.stats().launches == 2


def test_a_snapshot_of_the_weights_is_kept_and_needs_no_second_graph_program():
    weight = torch.ones(5, 7, device="tpu") * 2
    graph, _ = captured(lambda: weight.mul_(2).sin())
    for expected in (2, 4):
        snapshot = weight.clone()
        compiles = compiles_of(graph.replay)
        assert (snapshot[0, 0].item(), weight[0, 0].item()) == (expected, 2 * expected)
    assert compiles == 0


def test_autocast_casts_the_present_weights():
    layer, x = nn.Linear(4, 4).to("tpu"), torch.ones(2, 4, device="tpu")
    with torch.autocast("tpu"):
        layer(x)
        graph, y = captured(lambda: layer(x))
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    graph.replay()
    assert y.dtype == torch.bfloat16 and y.tolist() == [[4] * 4] * 2


def test_a_custom_kernel():
    kernel = pallas.jax_op(f"capture::cube_{torch.tpu.get_eager_mode()}", _cube)
    x = torch.ones(3, device="tpu")
    graph, y = captured(lambda: kernel(x + 1) + 1)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [28] * 3


def _cube(x: jnp.ndarray) -> jnp.ndarray:
    return x**3


def test_a_bad_index_is_reported_after_a_replay():
    table, ids = torch.randn(4, 2).to("tpu"), torch.tensor([1]).to("tpu")
    graph, rows = captured(lambda: F.embedding(ids, table))
    ids.fill_(9)
    with pytest.raises(IndexError):
        graph.replay()
        rows.cpu()
    ids.fill_(2)
    graph.replay()
    assert_same(rows, table[2:3])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.sum().item(), "read it after the step"),
        (lambda x: x.cpu(), "read it after the step"),
        (lambda x: bool(torch.arange(3, device="tpu")[1]), "read it after the step"),
        (lambda x: x[x > 0], "shape depends on values"),
        (lambda x: x.nonzero(), "shape depends on values"),
        (lambda x: x.unique(), "shape depends on values"),
        (lambda x: torch.special.airy_ai(x), "runs on the host.*outside the captured step"),
        (lambda x: torch.tpu.synchronize(), "Waiting for the device"),
        (lambda x: torch.tpu.manual_seed(0), "Seed it outside"),
        (lambda x: x.resize_(100), "Resizing"),
    ],
)
def test_what_cannot_be_replayed_raises_at_its_line_and_loses_nothing(action, message):
    x, graph = torch.ones(4, device="tpu"), torch.accelerator.Graph()
    state = torch.tpu.get_rng_state()
    with pytest.raises(RuntimeError, match=message) as raised, graph:
        x.add_(torch.rand_like(x))
        action(x)
    assert "<lambda>" in [frame.name for frame in traceback.extract_tb(raised.tb)]
    assert x.tolist() == [1] * 4 and torch.equal(state, torch.tpu.get_rng_state())
    with pytest.raises(RuntimeError, match="no successful capture"):
        graph.replay()
    graph.reset()
    with graph:
        x.add_(1)
    graph.replay()
    assert x.tolist() == [2] * 4


def _trainer(make_optimizer, warm_up=True):
    model = mlp(4, 1).to("tpu")
    optimizer = make_optimizer(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(4, device="tpu")).sum().backward()
        optimizer.step()

    if warm_up:
        step()
    return optimizer, step


def test_an_optimizers_state_is_never_frozen():
    optimizer, step = _trainer(torch.optim.Adam)
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(step)
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]

    _, step = _trainer(lambda p: torch.optim.Adam(p, capturable=True), warm_up=False)
    with pytest.raises(RuntimeError, match="Run one step before"):
        captured(step)

    optimizer, step = _trainer(lambda p: torch.optim.SGD(p, 0.1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    graph, _ = captured(step)
    graph.replay()
    scheduler.step()
    with pytest.raises(RuntimeError, match=r"captured with lr=0.1.*lr=0.05"):
        graph.replay()
    with pytest.raises(RuntimeError, match="step the scheduler between replays"):
        captured(lambda: (step(), scheduler.step()))


def test_another_thread_runs_its_ops_meanwhile():
    x, seen = torch.ones(3, device="tpu"), []

    def step():
        x.add_(1)
        other = threading.Thread(target=lambda: seen.append((x * 5).tolist()))
        other.start()
        other.join()
        return torch.accelerator.current_stream().is_capturing()

    assert captured(step)[1] and not torch.tpu.is_current_stream_capturing()
    assert seen == [[5] * 3]


def test_the_life_of_a_graph(tmp_path):
    x = torch.ones(2, device="tpu")
    with pytest.raises(RuntimeError, match="no successful capture"):
        torch.accelerator.Graph().replay()
    empty, _ = captured(lambda: None)
    empty.replay()
    graph, y = captured(x.tanh, keep_graph=True, pool=empty.pool())
    assert graph.pool() == empty.pool()
    graph.debug_dump(str(tmp_path / "graph"))
    assert "tanh" in (tmp_path / "graph").read_text()
    with pytest.raises(RuntimeError, match="already captured"):
        graph.capture_begin()
    with contextlib.ExitStack() as stack, pytest.raises(RuntimeError, match="cannot overlap"):
        stack.enter_context(torch.accelerator.Graph())
        torch.accelerator.Graph().capture_begin()
    abandoned = torch.accelerator.Graph()
    abandoned.capture_begin()
    abandoned.reset()
    del x
    graph.replay()
    assert_same(y, torch.ones(2).tanh())


def test_the_next_run_finds_the_program_on_disk(tmp_path):
    script = """
        import torch, torchtpu
        x, graph = torch.ones(3, 3).to("tpu"), torch.accelerator.Graph()
        with graph:
            y = (x @ x)[1:].relu().sum()
        graph.replay()
        print(y.item(), torch.tpu.stats().compiles)
    """
    printed = [run_python(script, TORCH_TPU_CACHE_DIR=tmp_path) for _ in range(2)]
    assert printed == ["18.0 1", "18.0 0"]


def test_graphs_that_differ_only_in_where_they_slice():
    x = torch.arange(11.0).to("tpu")
    graphs = [captured(lambda at=at: x[at : at + 2].cos() * x[3:5]) for at in (0, 4, 7, 0)]
    for (graph, y), at in zip(graphs, (0, 4, 7, 0), strict=True):
        graph.replay()
        assert_same(y, x.cpu()[at : at + 2].cos() * x.cpu()[3:5])


def test_a_function_that_is_compiled_for_any_size_during_the_capture():
    torch.compiler.reset()
    function = torch.compile(lambda x: (x.softmax(1) * x).mean(1), dynamic=True)
    x = torch.zeros(3, 21, device="tpu")
    graph, y = captured(lambda: function(x))
    for _ in range(2):
        x.copy_(new := torch.randn(3, 21))
        graph.replay()
        assert_same((x, y), (new, (new.softmax(1) * new).mean(1)))
