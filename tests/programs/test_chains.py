"""A deep capture or graph runs as a list of programs, in which equal layers share one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_same, compiles_of, on_both
from tests.tools.test_profiling import scope_paths

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
WRAPPERS = {"capture": torch.tpu.capture, "compile": torch.compile}


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(8, 12), nn.Linear(12, 8), dropout
        self.register_buffer("cache", torch.zeros(2, 6, 8))

    def forward(self, x, position):
        h = F.layer_norm(x, [8])
        h = F.dropout(self.second(F.gelu(self.first(h))), self.dropout)
        self.cache.index_copy_(1, position, h[:, :1].detach())
        seen = self.cache.clone()
        h = h + (h @ seen.mT).softmax(-1) @ seen
        h = F.layer_norm(h, [8]).cumsum(1) * h.var(-1, keepdim=True).sigmoid()
        return x + (h - h.mean(1, keepdim=True) + h.logsumexp(-1, True).tanh()) / 8


class Deep(nn.Module):
    def __init__(self, depth, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(depth))

    def forward(self, ids, position):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x, position)
        return x


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def batch(step, device="tpu", length=16):
    ids = (torch.arange(2 * length).view(2, length) * (step + 3)) % 20
    return ids.to(device), torch.tensor([step % 6]).to(device)


@pytest.mark.parametrize("how", WRAPPERS)
@torch.no_grad()
def test_layers_share_a_program_and_write_in_place(how):
    original, model = on_both(Deep(24))
    run = WRAPPERS[how](model)

    def check(step):
        assert_same(run(*batch(step)), original(*batch(step, "cpu")), **CLOSE)

    model(*batch(0)), original(*batch(0, "cpu"))
    assert sum(compiles_of(check, step) for step in range(5)) <= (30 if how == "capture" else 5)
    torch.tpu.reset_stats()
    check(5)
    stats = torch.tpu.stats()
    assert (stats.ops, stats.compiles) == (1, 0) and stats.launches >= 12
    assert_same(model.state_dict(), original.state_dict(), **CLOSE)


@pytest.mark.parametrize("how", WRAPPERS)
@torch.no_grad()
def test_a_small_step_is_one_program(how):
    run = WRAPPERS[how](Deep(2).to("tpu"))
    for step in range(5):
        torch.tpu.reset_stats()
        run(*batch(step)).cpu()
    assert torch.tpu.stats().launches == 1


@pytest.mark.parametrize("how", WRAPPERS)
@torch.no_grad()
def test_a_bad_index_leaves_out_the_writes_of_every_layer(how):
    model = Deep(24).to("tpu")
    run = WRAPPERS[how](model)
    for step in range(4):
        run(*batch(step)).cpu()
    before, (ids, position) = [cache.cpu() for cache in model.buffers()], batch(4, "cpu")
    with pytest.raises(IndexError):
        run((ids + 20).to("tpu"), position.to("tpu")).cpu()
    assert_same([*model.buffers()], before, rtol=0, atol=0)


@pytest.mark.parametrize("how", WRAPPERS)
@torch.no_grad()
def test_each_layer_draws_what_it_would_alone(how):
    model = Deep(24, dropout=0.3).to("tpu")
    results = []
    for run in (model, WRAPPERS[how](model)):
        torch.manual_seed(3)
        for cache in model.buffers():
            cache.zero_()
        results.append([run(*batch(step)).cpu() for step in range(5)])
    assert_same(*results, **CLOSE)


@pytest.mark.parametrize("how", ["capture", "dynamic", "both"])
def test_training(how):
    original, model = on_both(Deep(18))

    def trainer(module):
        optimizer = torch.optim.AdamW(module.parameters(), 1e-3, eps=1e-3)

        def step(*inputs):
            loss = module(*inputs).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    ours = trainer(model if how == "capture" else torch.compile(model))
    ours, theirs = ours if how == "dynamic" else torch.tpu.capture(ours), trainer(original)
    for step in range(6):
        length = 20 + step if how == "dynamic" else 16
        ids, position = batch(step, "tpu", length)
        if how == "dynamic":
            torch._dynamo.mark_dynamic(ids, 1)
        torch.tpu.reset_stats()
        assert_same(ours(ids, position), theirs(*batch(step, "cpu", length)), **CLOSE)
    assert torch.tpu.stats().compiles == 0
    assert how == "dynamic" or (torch.tpu.stats().ops == 1 and torch.tpu.stats().launches > 18)
    assert_same(model.state_dict(), original.state_dict(), **CLOSE)


@torch.no_grad()
def test_results_that_share_a_value_get_buffers_of_their_own():
    model = Deep(24).to("tpu")

    @torch.tpu.capture
    def step(ids, position):
        result = model(ids, position)
        return result, result.clone(), position.clone()

    for at in range(5):
        first, second, copy = step(*(inputs := batch(at)))
        expected = first.cpu()
        first.mul_(0), copy.add_(1)
        assert_same((second, inputs[1]), (expected, torch.tensor([at])))


@pytest.mark.parametrize("how", WRAPPERS)
@torch.no_grad()
def test_a_profile_names_each_layer(how, tmp_path):
    run = WRAPPERS[how](Deep(24).to("tpu"))
    for step in range(4):
        run(*batch(step)).cpu()
    with torch.tpu.profiler.trace(tmp_path):
        run(*batch(4)).cpu()
    names = {path.rpartition(" > ")[2] for path in scope_paths(tmp_path)}
    assert {f"layers.{number}" for number in range(24)} <= names
