"""Sizes that vary. All padding is filled with NaN, so any that leaks shows in a result."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sweeps import tpu
from sweeps.padded import poisoned
from tests.helpers import assert_same, bounds, compiles_of, error_of_python, on_both, run_python, to
from torchtpu.shapes.buckets import bucket

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _poison():
    torch.compiler.reset()
    with poisoned():
        yield


def marked(tensor, dim=1, max=16):
    return torch.tpu.mark_dynamic(tensor.to("tpu"), dim, max=max)


def test_buckets_grow_geometrically_in_whole_tiles():
    lengths = sorted({bucket(size) for size in range(2, 1025)})
    assert lengths == [16, 32, 64, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024]
    assert all(3 * bucket(size) < 4 * size for size in range(129, 5000))
    assert all(size <= bucket(size) < 2 * size for size in range(9, 5000))


def written(x):
    y = x.clone()
    y[:, 1:] = x[:, :-1] * 2
    y[:, -1].add_(1)
    y.transpose(0, 1).mul_(3)
    return y


def masked_write(x):
    y, mask = x.clone(), x[..., 0] > 0.7
    y[mask] = x[mask].cos()
    return y


def by_groups(x, matrices):
    ends = [2, 2, len(x) - 1]
    if not x.is_cpu:
        return torch._grouped_mm(x, matrices, torch.tensor(ends, dtype=torch.int32).to("tpu"))
    *parts, rest = x.tensor_split(ends)
    return torch.cat([*map(torch.mm, parts, matrices), 0 * rest])


FUNCTIONS = {
    "mean": lambda x: x.mean((0, 1)),
    "variance": lambda x: x.var(1),
    "softmax": lambda x: x.softmax(1),
    "last": lambda x: x[:, -1] * 2,
    "shifted": lambda x: (x[:, 1:] - x[:, :-1]).amax(1),
    "stepped": lambda x: x[:, 1::2].sum(1),
    "merged": lambda x: x.reshape(-1, 4).cumsum(0),
    "merged argmax": lambda x: x.reshape(-1, 4).argmax(0),
    "gram": lambda x: x.mT @ x,
    "heads": lambda x: F.scaled_dot_product_attention(
        *[x.view(3, -1, 2, 2).transpose(1, 2)] * 3, is_causal=True
    ),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten()),
    "loss over positions": lambda x: F.cross_entropy(x, x.argmin(1)),
    "batch norm": lambda x: F.batch_norm(x.mT, None, None, training=True) * x.mT,
    "convolution": lambda x: F.conv1d(x.mT, x[:, :3].mT.detach().clone(), stride=2, padding=1),
    "positions": lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "from the end": lambda x: x[:, torch.tensor([-1, 0, -2]).to(x.device)],
    "padded by hand": lambda x: F.pad(x, (0, 0, 2, 1), value=7.0).mean(1),
    "flipped": lambda x: x.flip(1).cumsum(1),
    "written": written,
    "sorted": lambda x: x.sort(1)[0].cumsum(1),
    "sorted, descending": lambda x: x.flatten(0, 1).argsort(0, descending=True),
    "largest": lambda x: x.topk(3, 1)[0],
    "smallest half": lambda x: x.topk(x.shape[1] // 2, 1, largest=False)[0].sum(1),
    "rolled": lambda x: x.roll(x.shape[1] // 3, 1).cumsum(1),
    "counted": lambda x: x.detach().histc(5),
    "nonzero": lambda x: (x > 1.3).nonzero(),
    "selected": lambda x: x[x[..., 0] > 0.7] * 2,
    "masked select": lambda x: x.masked_select(x > 1.3),
    "masked scatter": lambda x: x.masked_scatter(x[..., :1] > 0.7, x.flatten(0, 1) * 2),
    "masked write": masked_write,
    "groups of rows": lambda x: by_groups(x.flatten(0, 1), x[:, :2].repeat(1, 2, 1)),
    "split again": lambda x: x.flatten(0, 1).cumsum(0).view(x.shape) * x,
    "split and written": lambda x: x.flatten(0, 1).cumsum(0).view(x.shape).add_(x).mean(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_gives_exact_results_and_gradients_at_every_size(name):
    def run(x):
        y = FUNCTIONS[name](x.requires_grad_())
        return y, torch.autograd.grad(y.sin().sum(), x) if y.requires_grad else ()

    def check(size):
        x = torch.randn(3, size, 4).clamp(max=0.5)
        x.view(-1, 4)[torch.randperm(3 * size)[: size // 2], 0] = 1.5  # Counts stay in one bucket.
        x += torch.rand_like(x) / 10
        assert_same(run(marked(x)), run(x), **CLOSE)

    counts = [compiles_of(check, size) for size in (13, 15, 11, 9, 7)]
    assert counts[-2:] == [0, 0] or name == "stepped"


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "values",
    [[math.nan, math.inf, 1, -math.inf, math.nan, -math.inf], [2**63 - 1, 0, -(2**63)] * 2],
)
def test_padding_sorts_after_the_most_extreme_values(values, descending):
    x = torch.tensor([values])
    assert_same(*(z.sort(descending=descending, stable=True) for z in (marked(x), x)))
    best, positions = marked(x).topk(6, largest=descending)
    assert_same(best, x.topk(6, largest=descending)[0])
    assert sorted(positions[0].tolist()) == [*range(6)]


def test_groups_and_masks_are_checked_against_true_sizes():
    x, ends = marked(torch.ones(5, 4), 0), torch.tensor([2, 6], dtype=torch.int32).to("tpu")
    with pytest.raises(RuntimeError, match="offs must"):
        torch._grouped_mm(x, torch.ones(2, 4, 4).to("tpu"), ends).cpu()
    with pytest.raises(RuntimeError, match="number of ones"):
        torch.ones(6, 4).to("tpu").masked_scatter(torch.tensor(True).to("tpu"), x).cpu()


def test_bfloat16_products_sum_over_a_padded_dimension(mode):
    x, y = torch.randn(30, 10).bfloat16(), torch.randn(30, 128).bfloat16()
    assert_same(marked(x, 0, 32).T @ marked(y, 0, 32), x.T @ y)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.randint_like(x, 100),
        lambda x: F.dropout(x.flatten(0, 1), 0.5),
        lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.5),
    ],
)
def test_random_numbers_are_those_of_the_exact_shape(draw):
    x = torch.randn(3, 7, 4)
    torch.manual_seed(1)
    with torch.tpu.set_dynamic_shapes(False):
        expected = draw(x.to("tpu")), torch.rand(3, device="tpu")
    torch.manual_seed(1)
    actual = draw(marked(x)), torch.rand(3, device="tpu")
    assert any(bounds(actual[0]))
    assert_same(actual, expected)


@pytest.mark.parametrize("position", [7, 15, -8])
def test_an_index_into_the_padding_is_out_of_range(position):
    x = marked(torch.randn(3, 7))
    with pytest.raises(IndexError, match="out of range"):
        x[:, torch.tensor([position]).to("tpu")].cpu()


def test_an_index_on_the_host_counts_from_the_true_end():
    x = torch.randn(7, 3)
    assert_same(torch.ops.aten.index(marked(x, 0), [torch.tensor(-1)]), x[-1])


def test_sizes_that_differ_within_one_bucket_do_not_broadcast():
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        marked(torch.ones(2, 7)) + marked(torch.ones(2, 8))


def test_a_padded_tensor_shows_nothing_of_it(tmp_path):
    original = torch.randn(3, 7)
    x = marked(original) * 1
    assert (x.shape, x.stride(), x.untyped_storage().nbytes()) == ((3, 7), (7, 1), 84)
    torch.save(x, tmp_path / "x.pt")
    assert_same(torch.load(tmp_path / "x.pt"), original)
    assert_same(x.view(torch.int32), original.view(torch.int32))
    assert_same((x.median(), x.diagonal() + 1), (original.median(), original.diagonal() + 1))
    x.untyped_storage().resize_(168)
    assert_same(x, original)


def test_marking_keeps_values_aliases_and_versions():
    x = torch.arange(21.0).view(3, 7).to("tpu") + 0
    row, version = x[1], x._version
    assert torch.tpu.mark_dynamic(x, -1) is x
    assert (bounds(x), x._version) == ([0, 16], version)
    row.zero_()
    assert x.sum(1).tolist() == [21, 0, 119]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: torch.tpu.mark_dynamic(x.cpu(), 0), ValueError, "needs a tpu tensor"),
        (lambda x: torch.tpu.mark_dynamic(x, 2), IndexError, "out of range"),
        (lambda x: torch.tpu.mark_dynamic(x, 1, max=6), ValueError, "size 7.*max=6"),
        (lambda x: torch.tpu.set_dynamic_shapes("off"), TypeError, "True or False"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(3, 7, device="tpu"))


def test_padding_can_be_turned_off():
    code = """
        import torch, torchtpu
        for size in range(3, 15):
            torch.ones(size).to("tpu").exp().cpu()
        print(torch.tpu.stats().compiles)
    """
    assert int(run_python(code, TORCH_TPU_CACHE_MAX_MB=0)) == 2
    assert int(run_python(code, TORCH_TPU_CACHE_MAX_MB=0, TORCH_TPU_DYNAMIC_SHAPES=0)) == 12
    assert "TORCH_TPU_DYNAMIC_SHAPES" in error_of_python(code, TORCH_TPU_DYNAMIC_SHAPES="some")


def test_layers_of_many_widths_are_not_padded():
    widths = range(20, 60, 4)
    layers = [nn.Linear(n, n + 4).to("tpu") for n in widths]
    for _ in range(4):
        x = torch.ones(5, 20, device="tpu")
        for layer in layers:
            x = layer(x).tanh()
            assert not any(bounds(x))
        x.cpu()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 12), nn.Parameter(torch.randn(100, 12))
        self.block = nn.TransformerEncoderLayer(12, 2, 72, dropout=0, batch_first=True)
        self.head = nn.Linear(12, 50)

    def forward(self, ids):
        x = self.block(self.words(ids) + self.places[: ids.shape[1]])
        return F.cross_entropy(self.head(x[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def trainer(wrap=lambda model: model):
    """A function that takes a step on both devices, and compares them."""
    original, model = on_both(Tagger())
    pairs = [(m, torch.optim.SGD(m.parameters(), 0.05)) for m in (original, wrap(model))]

    def step(length, mark=lambda ids: None):
        ids, losses = torch.randint(50, (3, length)), []
        for (module, optimizer), device in zip(pairs, ("cpu", "tpu"), strict=True):
            mark(moved := to(device, ids))
            losses.append(module(moved))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same(losses[1], losses[0], **CLOSE)

    return step


@pytest.mark.parametrize("how", ["strict", "fused"])
def test_training_on_random_lengths_stops_compiling(how):
    step, lengths = trainer(), random.Random(0)
    with torch.tpu.set_eager_mode(how):
        counts = [compiles_of(step, lengths.randint(17, 32)) for _ in range(30)]
    assert counts[15:] == [0] * 15


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_model_has_programs_for_buckets(dynamic):
    step = trainer(lambda model: torch.compile(model, dynamic=dynamic))
    counts = [compiles_of(step, length) for length in (20, 21, 30, 17, 25, 40, 50, 64, 19)]
    assert [counts[2:5], counts[6:]] == [[0, 0, 0]] * 2
    assert counts[5] == 2  # One for the forward pass, and one for the backward.


def test_a_compiled_graph_keeps_within_dynamos_bounds():
    double = torch.compile(lambda x: x * 2)
    x = torch.ones(2, 70).to("tpu")
    torch._dynamo.mark_dynamic(x, 1, min=2, max=80)
    assert bounds(double(x)) == [0, 80]


def test_a_marked_input_gives_a_compiled_graph_one_program_up_to_its_max():
    ramp = torch.compile(lambda x: (x * torch.arange(x.shape[1], device=x.device)).mean(1))

    def check(size):
        x = torch.randn(3, size)
        assert_same(ramp(marked(x, max=200)), (x * torch.arange(size)).mean(1), **CLOSE)

    assert [compiles_of(check, size) for size in (9, 40, 100, 200)][1:] == [0, 0, 0]


def test_a_compiled_graph_writes_its_padded_input():
    @torch.compile(dynamic=True)
    def shift(x):
        x.sub_(x.mean(1, keepdim=True))

    for size in (5, 6, 7):
        x = torch.randn(3, size)
        shift(moved := x.to("tpu") + 0)
        assert_same(moved, x - x.mean(1, keepdim=True))


def test_padded_programs_suit_v6e():
    step = trainer()

    def work():
        step(20, lambda ids: ids.is_cpu or torch.tpu.mark_dynamic(ids, 1))
        for function in FUNCTIONS.values():
            function(marked(torch.randn(3, 7, 4))).cpu()

    assert tpu.refusals_among(tpu.launches_of(work)) == []


def test_an_upload_is_padded_with_no_program():
    original = torch.randn(3, 7)
    first = (source := original.clone()).to("tpu")
    source.zero_()
    assert_same(marked(first), original)
    assert (bounds(first), torch.tpu.stats().launches) == ([0, 16], 0)


@pytest.mark.parametrize("index", [np.s_[:, 1::2], np.s_[::2], np.s_[2::3, ::2], np.s_[1:-1:2, 4]])
def test_a_write_with_steps_serves_its_bucket(index):
    def run(rows):
        x = torch.randn(rows, 7)
        ours = marked(x, 0, 32)
        for each in (ours, x):
            each[index] += 2 * each[index]
        assert_same(ours, x)

    counts = [compiles_of(run, rows) for rows in (29, 24, 31, 22, 27, 26, 30, 25)]
    assert counts[-2:] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.complex64])
@pytest.mark.parametrize("skipped", [0, 8])
def test_a_pool_of_bytes_takes_any_length_through_a_view_of_another_type(dtype, skipped):
    def write_and_read(pool, places, rows):
        cache = pool.view(dtype).view(-1, 2, 4)[skipped:]
        before = cache.index_select(0, places).view(torch.uint8)
        cache.index_copy_(0, places, rows)
        return pool, before

    counts = []
    for length in (5, 6, 7):
        pool = torch.randint(64, (4096,), dtype=torch.uint8) + 1
        given = torch.randperm(40)[:length], torch.randint(9, (length, 2, 4)).to(dtype)
        ours = pool.to("tpu").add_(0), *(torch.tpu.mark_dynamic(x.to("tpu"), 0) for x in given)
        cache = ours[0].view(dtype).view(-1, 2, 4)[skipped:]
        counts.append(compiles_of(cache.index_copy_, 0, *ours[1:]))
        write_and_read(pool, *given)
        assert_same(write_and_read(*ours), write_and_read(pool, *given), rtol=0, atol=0)
    assert counts[1:] == [0, 0]
