"""A bad index costs its step and nothing else, and guarding against it costs next to nothing."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed

from tests.helpers import assert_same, on_both, warm_up
from torchtpu.device import startup
from torchtpu.graph.program import Program
from torchtpu.programs import tiers
from torchtpu.runtime import compiler

WAYS = ("strict", "fused", "compiled", "captured")
GOOD, BAD = torch.tensor([0, 1, 2, 1]), torch.tensor([0, 1, 99, 1])


@pytest.fixture(params=WAYS)
def way(request):
    torch.compiler.reset()
    with torch.tpu.set_eager_mode("fused" if request.param == "fused" else "strict"):
        yield request.param


def wrapped(function, way):
    return {"compiled": torch.compile, "captured": torch.tpu.capture}.get(way, lambda f: f)(
        function
    )


def small_model():
    return nn.Sequential(nn.Embedding(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def trainer(model, way=None, every=1):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3)
    forward = torch.compile(model) if way == "compiled" else model

    def accumulate(ids, labels):
        (loss := F.cross_entropy(forward(ids), labels)).backward()
        return loss.detach()

    def step(ids, labels):
        loss = accumulate(ids, labels)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    chosen = step if every == 1 else accumulate
    return optimizer, torch.tpu.capture(chosen) if way == "captured" else chosen


@pytest.mark.parametrize("bad_step", [0, 1, 5])
def test_a_bad_label_is_skipped_as_on_the_cpu(bad_step, way):
    states = []
    for model, its_way in zip(on_both(small_model()), (None, way), strict=True):
        (optimizer, step), device = trainer(model, its_way), model[0].weight.device
        for number in range(7):
            if number == bad_step:
                with pytest.raises(IndexError):
                    step(GOOD.to(device), BAD.to(device)).item()
            else:
                step(GOOD.to(device), GOOD.to(device)).item()
            torch.tpu.wait_for_compiles()
        states.append([model.state_dict(), optimizer.state_dict()["state"]])
    torch.save(states, io.BytesIO())
    assert_same(*states, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("bad_step", [0, 5])
def test_a_bad_micro_batch_leaves_the_gradients_so_far(bad_step, way):
    models = on_both(small_model())
    for model, its_way in zip(models, (None, way), strict=True):
        (_, accumulate), device = trainer(model, its_way, every=7), model[0].weight.device
        for number in range(7):
            try:
                accumulate(GOOD.to(device), (BAD if number == bad_step else GOOD).to(device)).item()
            except IndexError:
                assert number == bad_step
    assert_same(*([p.grad for p in model.parameters()] for model in models), atol=1e-4, rtol=1e-4)


def test_replays_that_nothing_reads_stop_one_call_after_a_bad_one():
    reference, model = on_both(small_model())
    (expected, on_cpu), (optimizer, step) = trainer(reference), trainer(model, "captured")
    for _ in range(5):
        on_cpu(GOOD, GOOD), step(GOOD.to("tpu"), GOOD.to("tpu"))
    step(BAD.to("tpu"), GOOD.to("tpu"))
    with pytest.raises(IndexError):
        step(GOOD.to("tpu"), GOOD.to("tpu"))
    assert_same(optimizer.state_dict()["state"], expected.state_dict()["state"], atol=1e-3, rtol=0)
    assert_same(model.state_dict(), reference.state_dict(), atol=1e-3, rtol=0)


def test_a_tensor_that_a_captured_step_replaces_is_put_back():
    state, table = {"total": torch.zeros(()).to("tpu")}, torch.arange(3.0).to("tpu")

    @torch.tpu.capture
    def add(index):
        state["total"] = state["total"] + table[index].sum()

    for count in range(1, 6):
        add(GOOD.to("tpu"))
        with pytest.raises(IndexError):
            add(BAD.to("tpu"))
            torch.tpu.synchronize()
        assert state["total"].item() == 4 * count


class LooksUpInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient[ctx.saved_tensors[0]], None


@pytest.mark.parametrize(
    "forward",
    [
        LooksUpInBackward.apply,
        lambda x, index: recomputed(lambda x: x[index].sin(), x, use_reentrant=True),
    ],
)
def test_a_bad_index_around_a_custom_backward_moves_nothing(forward, way):
    weight = nn.Parameter(torch.ones(4).to("tpu"))
    optimizer = torch.optim.Adam([weight], weight_decay=1)
    forward = torch.compile(lambda *given, f=forward: f(*given)) if way == "compiled" else forward

    def step(index):
        forward(weight, index).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = torch.tpu.capture(step) if way == "captured" else step
    warm_up(lambda: step(GOOD.to("tpu")))
    before = weight.detach().cpu()
    with pytest.raises(IndexError):
        step(BAD.to("tpu"))
        torch.tpu.synchronize()
    assert torch.equal(weight.cpu(), before)
    assert (weight.grad, optimizer.state[weight]["step"]) == (None, 4)


WRITES = {
    "upload": lambda x, n: x.copy_(torch.ones(4, 3)),
    "copy": lambda x, n: x.copy_(torch.ones(4, 3).to("tpu")),
    "fill": lambda x, n: x.fill_(7),
    "known": lambda x, n: n.add_(1),
    "list": lambda x, n: torch._foreach_mul_([x], 2),
    "out": lambda x, n: torch.add(x, 1, out=x),
    "retyped": lambda x, n: x.view(torch.int32).fill_(1),
    "gaps": lambda x, n: x.view(-1)[1::5].zero_(),
    "scattered": lambda x, n: x.as_strided((2, 2), (5, 2)).add_(1),
    "transposed": lambda x, n: x.t().index_fill_(0, GOOD[:2].to("tpu"), 9),
    "several": lambda x, n: x.copy_(torch.ones(4, 3)).add_(1).copy_(torch.zeros(4, 3)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", ["strict", "fused"], indirect=True)
def test_every_kind_of_write_after_a_bad_index_is_left_out(write, mode):
    def run(index):
        x, n = torch.arange(12.0).view(4, 3).to("tpu"), torch.tensor([5]).to("tpu")
        x[index.to("tpu")]
        WRITES[write](x, n)
        return x, n

    warm_up(lambda: run(GOOD)[0].cpu())
    expected = torch.arange(12.0).view(4, 3), torch.tensor([5])
    assert not all(map(torch.equal, (tensor.cpu() for tensor in run(GOOD)), expected))
    found = run(BAD)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert_same(found, expected)


def test_a_kernel_in_place_after_a_bad_index_is_skipped():
    add_one = torch.tpu.pallas.custom_jax_kernel(lambda x: x + 1, inplace_argnums=0)
    x = torch.zeros(3).to("tpu")
    x[GOOD.to("tpu")], add_one(x)
    with pytest.raises(IndexError):
        x[BAD.to("tpu")], add_one(x)
        torch.tpu.synchronize()
    assert x.tolist() == [1, 1, 1]


def test_a_backward_pass_keeps_no_hold_on_its_leaves(mode):
    for _ in range(20):
        weight, other = (nn.Parameter(torch.ones(3).to("tpu")) for _ in range(2))
        weight[GOOD.to("tpu")].sum().backward()
        torch.utils.swap_tensors(weight, other)
        assert other.grad.tolist() == [1, 2, 1]


def test_what_is_kept_for_undoing_stays_small():
    table, weights = torch.ones(3).to("tpu"), [torch.ones(2**21).to("tpu") for _ in range(16)]
    torch.tpu.synchronize()
    before = torch.tpu.memory_stats()["active_bytes.all.current"]
    table[GOOD.to("tpu")]
    for weight in weights:
        weight.copy_(torch.zeros(2**21))
        assert torch.tpu.memory_stats()["active_bytes.all.current"] - before < 2**26


def test_a_step_never_leaves_the_device_idle(way):
    _, step = trainer(small_model().to("tpu"), way)
    ids = GOOD.to("tpu")
    warm_up(lambda: step(ids, ids), 6)
    for _ in range(3):
        step(ids, ids)
    assert torch.tpu.stats().syncs == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, index, rows: cache.index_copy_(0, index, rows),
        lambda cache, index, rows: cache.__setitem__(index, rows),
        lambda cache, index, rows: cache.flatten(1).index_add_(0, index, rows.flatten(1)),
        lambda cache, index, rows: cache[5:9].copy_(rows),
    ],
)
def test_a_guarded_write_to_a_part_needs_no_second_buffer(write, way):
    cache, rows = torch.zeros(4096, 2, 64).to("tpu"), torch.ones(3, 2, 64).to("tpu")
    step = wrapped(lambda index: write(cache, index, rows[index]) is None, way)
    segments = []

    def choose(segment):
        segments.append(segment)
        return tiers.choose_and_wait(segment)

    with startup.replaced_hooks(choose_executable=choose):
        warm_up(lambda: (step(GOOD.to("tpu")), torch.tpu.synchronize()))
    segment = [each for each in segments if any(step.guards for step, _ in each.calls)][-1]
    program = Program(segment.calls)
    outputs, donated, _ = program.interface(segment.live, segment.donatable)
    loaded = compiler.compile_function(program.function(outputs), program.argument_types(), donated)
    memory = loaded.get_compiled_memory_stats()
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 50


def save_to_open_file(state, path):
    with path.open("wb") as file:
        torch.save(state, file)


SAVES = {
    "archive": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "open file": save_to_open_file,
}


@pytest.mark.parametrize("save", SAVES)
def test_an_unread_error_does_not_stop_a_save(save, tmp_path):
    state, path = small_model().to("tpu").state_dict(), tmp_path / "model.pt"
    torch.save({"old": 1}, path)
    torch.ones(3).to("tpu")[BAD.to("tpu")]
    with pytest.raises(IndexError, match="has written its file"):
        SAVES[save](state, path)
    assert_same(torch.load(path), state)


@pytest.mark.parametrize("save", ["archive", "legacy"])
def test_an_unreadable_tensor_leaves_the_old_file(save, tmp_path):
    torch.save({"old": 1}, path := tmp_path / "model.pt")
    state = {"fine": torch.ones(2).to("tpu"), "lost": torch.ones(3).to("tpu")[BAD.to("tpu")]}
    for _ in range(2):
        with pytest.raises(IndexError):
            SAVES[save](state, path)
        assert torch.load(path) == {"old": 1}


@pytest.mark.filterwarnings("ignore:torch.distributed is|Detected an existing checkpoint")
def test_an_unread_error_leaves_a_distributed_checkpoint(tmp_path):
    state = small_model().to("tpu").state_dict()
    checkpoint.save(state, checkpoint_id=tmp_path)
    torch.ones(3).to("tpu")[BAD.to("tpu")]
    with pytest.raises(checkpoint.CheckpointException, match="out of range"):
        checkpoint.save(state, checkpoint_id=tmp_path)
    loaded = copy.deepcopy(small_model().state_dict())
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(loaded, state)
