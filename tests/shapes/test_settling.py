"""Jobs whose sizes vary stop compiling, and agree with the CPU. All padding is filled with NaN."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sweeps.padded import poisoned
from tests.helpers import assert_same, compiles_of, on_both, to

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _poison():
    random.seed(0)
    with poisoned():
        yield


def assert_settles(model, run, batch_of, sizes=(21, 27, 18, 24, 29, 20, 26, 23)):
    """`run(model, *batch)` gives a tensor. The last three sizes must need no new program."""
    models = dict(zip(("cpu", "tpu"), on_both(model), strict=True))

    def with_gradients(device, batch):
        batch = to(device, batch)
        floats = (x for x in batch if torch.is_tensor(x) and x.is_floating_point())
        leaves = [*(x.requires_grad_() for x in floats), *models[device].parameters()]
        y = run(models[device], *batch)
        grads = torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)
        return [x if x is None else x.detach().cpu() for x in (y, *grads)]

    def step(batch):
        assert_same(with_gradients("tpu", batch), with_gradients("cpu", batch), **CLOSE)

    counts = [compiles_of(step, batch_of(size)) for size in sizes]
    assert counts[-3:] == [0, 0, 0], counts


def lengths_up_to(longest, count=4):
    return [longest, *(random.randint(17, longest) for _ in range(count - 1))]


def test_packed_lstm():
    def run(lstm, x, lengths):
        packed, (last, _) = lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(packed)[0] + last[0]

    assert_settles(nn.LSTM(3, 4), run, lambda n: (torch.randn(n, 4, 3), lengths_up_to(n)))


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell, nn.LSTMCell])
def test_recurrence_with_a_varying_batch(kind):
    def batch_of(n):
        return [torch.randn(49 - n, n, 3) if kind is nn.GRU else torch.randn(n, 3)]

    def run(layer, x):
        return layer(x) if kind is nn.GRUCell else layer(x)[0]

    assert_settles(kind(3, 4), run, batch_of)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "padding_idx": 2},
        {"mode": "mean", "include_last_offset": True, "padding_idx": 2},
        {"mode": "max", "include_last_offset": True},
        {"mode": "max", "padding_idx": 2, "max_norm": 1.0},
    ],
    ids=str,
)
def test_embedding_bags(options):
    def batch_of(bags):
        count = 3 * bags + 15
        offsets = [0, *sorted(random.choices(range(count), k=bags - 1))]
        offsets += [count] * options.get("include_last_offset", False)
        weights = torch.randn(count) if options["mode"] == "sum" else None
        return torch.randint(9, (count,)), torch.tensor(offsets), weights

    assert_settles(nn.EmbeddingBag(9, 3, **options), nn.EmbeddingBag.__call__, batch_of)


def test_offsets_are_checked_against_the_true_length():
    index = torch.tpu.mark_dynamic(torch.zeros(5, dtype=torch.int64).to("tpu"), 0, max=16)
    with pytest.raises(IndexError, match="not exceed the input's length"):
        F.embedding_bag(index, torch.ones(2, 2).to("tpu"), torch.tensor([0, 6]).to("tpu")).cpu()


def test_a_loss_that_is_made_in_each_step():
    class Matched(nn.Module):
        def forward(self, boxes, chosen, targets):
            return (boxes[chosen.cpu()] - torch.cat(targets)).abs()

    def batch_of(n):
        return torch.randn(40, 4), torch.randperm(40)[:n], torch.randn(n, 4).tensor_split(3)

    def run(layer, boxes, chosen, targets):
        return Matched()(layer(boxes), chosen, targets)

    assert_settles(nn.Linear(4, 4), run, batch_of)


def test_graph_network():
    def run(linear, x, edges, counts):
        (source, target), nodes = edges, len(x)
        h = linear(x) / (1 + torch.bincount(target, minlength=nodes))[:, None]
        scores = (h[source] * h[target]).sum(1)
        peaks = h.new_zeros(nodes).scatter_reduce(0, target, scores, "amax", include_self=False)
        shares = (scores - peaks[target]).exp()
        shares = shares / h.new_zeros(nodes).index_add(0, target, shares)[target]
        h = h.index_add(0, target, shares[:, None] * h[source])
        means = torch.segment_reduce(h, "mean", lengths=counts)
        return h - means.repeat_interleave(counts, 0)

    def batch_of(graphs):
        nodes = 3 * graphs + 15
        counts = torch.bincount(torch.randint(graphs, (nodes - graphs,)), minlength=graphs) + 1
        return torch.randn(nodes, 3), torch.randint(nodes, (2, 2 * nodes)), counts

    assert_settles(nn.Linear(3, 4), run, batch_of)


@pytest.mark.parametrize("is_joined", [False, True])
def test_speech_with_ctc(is_joined):
    def run(model, audio, targets, steps, lengths):
        log_probs = model(audio).permute(2, 0, 1).log_softmax(2)
        return F.ctc_loss(log_probs, targets, steps, lengths)

    def batch_of(frames):
        lengths = [frames // 3, 2, 0]
        targets = torch.randint(1, 4, (sum(lengths),) if is_joined else (3, lengths[0]))
        return torch.randn(3, 1, 4 * frames + 1), targets, lengths_up_to(frames, 3), lengths

    assert_settles(nn.Sequential(nn.Conv1d(1, 4, 5, 4), nn.GroupNorm(2, 4)), run, batch_of)


IMAGE_OPS = {
    "group norm": lambda x: F.group_norm(x, 1),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "positions": lambda x: torch.mul(*F.max_pool2d(x, 2, dilation=2, return_indices=True)) / 99,
    "large max pool": lambda x: F.max_pool2d(x, 6, 3),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average inside": lambda x: F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "adaptive max": lambda x: torch.mul(*F.adaptive_max_pool2d(x, (4, 1), True)) / 99,
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "to a fixed size": lambda x: F.interpolate(x, (24, 7), mode="nearest-exact"),
    "from a fixed size": lambda x: F.interpolate(x[..., :3, :4], x.shape[2:], mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, x.mT.shape[2:], mode="bicubic", align_corners=True),
    "distances": lambda x: torch.cdist(x[..., :3], x.mT[..., :3], p=1),
    "diagonal": lambda x: x[0, 0].diag(1).sum() + x[0, 0].detach().diag(-1).diag(2),
    "repeat": lambda x: x[0, 0, :, :2].repeat(x.size(3), 2, 2),
}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_images(name):
    def batch_of(height):
        return [torch.randn(2, 2, height, 18 + height * 5 % 13)]

    assert_settles(nn.Identity(), lambda _, x: IMAGE_OPS[name](x), batch_of)
