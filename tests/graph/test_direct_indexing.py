"""Indexing through a view gives the CPU's results, and costs only what it touches."""

import functools
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchtpu
from tests.helpers import assert_same, forget_programs_in_memory, to
from torchtpu.graph.executable import Executable

EXACT = {"rtol": 0, "atol": 0}
WRAPPERS = {"compile": torch.compile, "capture": torch.tpu.capture}
VIEWS = {
    "offset": (torch.float32, lambda pool: pool.view(-1, 2, 64)[256:]),
    "dtype": (torch.uint8, lambda pool: pool.view(torch.float32).view(-1, 2, 64)),
    "both": (torch.uint8, lambda pool: pool.view(torch.float32).view(-1, 2, 64)[256:]),
    "bytes first": (torch.uint8, lambda pool: pool[1024:].view(torch.bfloat16).view(-1, 2, 64)),
    "strided": (torch.uint8, lambda pool: pool.view(torch.float32).view(-1, 4, 64)[8:, 1:3]),
}


def copied(view, index, rows):
    view.index_copy_(0, index, rows)
    return view.index_select(0, index)


def put(view, index, rows):
    view[index] = rows
    return view[index]


def added(view, index, rows):
    view.index_add_(0, index, rows)
    return view[index, 1]


def sliced(view, index, rows):
    view[5:8] = rows
    return view[6:8].clone()


def arguments(name, nbytes, device):
    dtype, view_of = VIEWS[name]
    pool = torch.zeros(nbytes // dtype.itemsize, dtype=dtype, device=device)
    rows = torch.arange(3 * 128.0).view(3, 2, 64) % 16
    return pool, torch.tensor([7, 3, 90]).to(device), rows.to(device, view_of(pool).dtype)


def stepper(name, access):
    return lambda pool, index, rows: access(VIEWS[name][1](pool), index, rows)


@pytest.fixture
def executables(monkeypatch):
    made, make = [], Executable.__init__

    def note(self, *args, **kwargs):
        make(self, *args, **kwargs)
        made.extend([self.loaded] if self.loaded else [])

    monkeypatch.setattr(Executable, "__init__", note)
    forget_programs_in_memory()
    torch.compiler.reset()
    return made


@pytest.mark.parametrize("how", ["strict", "fused", "compile", "capture"])
@pytest.mark.parametrize(
    ("name", "access"),
    [*((name, copied) for name in VIEWS), *(("both", each) for each in (put, added, sliced))],
)
def test_by_xlas_figures_the_pool_is_never_copied(name, access, how, executables):
    nbytes, step = 2**24, stepper(name, access)
    given, expected = arguments(name, nbytes, "tpu"), arguments(name, nbytes, "cpu")
    given[0].cpu(), executables.clear()
    wrapped = WRAPPERS.get(how, lambda function: function)(step)
    with torch.tpu.set_eager_mode("fused" if how == "fused" else "strict"):
        for _ in range(4):
            assert_same(wrapped(*given), step(*expected), **EXACT)
            torch.tpu.wait_for_compiles()
    assert executables
    # XLA counts all of the pool for each read by index, and twice for a write.
    counted = 4 if access is added else 3
    for executable in executables:
        memory = executable.get_compiled_memory_stats()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        assert memory.temp_size_in_bytes + new < nbytes / 100
        assert executable.cost_analysis()["bytes accessed"] < (counted + 0.01) * nbytes
    assert_same(given[0], expected[0], **EXACT)


@pytest.mark.parametrize("access", [copied, added, sliced])
@pytest.mark.parametrize("name", ["offset", "both", "bytes first"])
def test_a_pool_of_24_gib_fits_a_v6e(name, access):
    nbytes = 24 * 2**30
    estimate = torchtpu.estimate(stepper(name, access), *arguments(name, nbytes, "meta"))
    assert nbytes <= estimate.peak_bytes < 1.01 * nbytes


@pytest.mark.parametrize("name", VIEWS)
def test_a_bad_index_writes_nothing(name, mode):
    pool, index, rows = arguments(name, 2**18, "tpu")
    view = VIEWS[name][1](pool)
    with pytest.raises(IndexError):
        view.index_copy_(0, index + len(view) - 90, rows)
        view.index_copy_(0, index, rows).cpu()
    assert not pool.cpu().any()


INDICES = torch.tensor([5, 2, 5]), torch.tensor([7, 6])


def random_view(rng, x):
    dtype = rng.choice([x.dtype, torch.int16, torch.int32, torch.int64])
    shape, order = rng.choice([(4, 6, -1), (-1, 2, 4), (2, -1, 3)]), rng.sample(range(3), 3)
    skipped = rng.choice([0, 0, 192])
    x = x.view(-1)[skipped:].view(dtype).view(shape) if rng.random() < 0.7 else x
    for dim, size in enumerate(x.shape):
        start = rng.randrange(size - 1) if rng.random() < 0.5 else 0
        taken = slice(start, rng.choice([size, start + 2]), rng.choice([1, 1, 1, 2]))
        x = x[(*[slice(None)] * dim, taken)]
    return x.permute(order) if rng.random() < 0.5 else x


def random_access(seed, x, repeated, distinct):
    rng = random.Random(seed)
    view, dim = random_view(rng, x), rng.randrange(3)
    repeated, distinct = repeated % view.size(dim), distinct[: view.size(dim)] % view.size(dim)
    before = view.index_select(dim, repeated)
    match rng.randrange(5):
        case 0:
            view.index_copy_(dim, distinct, view.index_select(dim, distinct) // 2)
        case 1:
            view.transpose(0, dim).index_put_((repeated,), before.transpose(0, dim) // 4, True)
        case 2:
            view[distinct % view.size(0), :, distinct % view.size(2)] = 9
        case 3:
            view.scatter_add_(dim, (before % view.size(dim)).long(), before // 4)
        case 4:
            view.narrow(dim, 0, 1).fill_(5)
    return before, view[:, repeated % view.size(1)], x


@pytest.mark.parametrize("seed", range(60))
def test_random_views_match_the_cpu(seed):
    """Every other one is traced whole, so that its views and its writes meet in one step."""
    dtype = [torch.uint8, torch.int16, torch.int32][seed % 3]
    x = torch.randint(100, (6, 4, 48), dtype=dtype)
    access = functools.partial(random_access, seed)
    torch.compiler.reset()
    on_device = (
        torch.compile(make_fx(lambda x, a, b: access(x, a, b))(x.clone(), *INDICES))
        if seed % 2
        else access
    )
    assert_same(on_device(*to("tpu", (x, *INDICES))), access(x, *INDICES), **EXACT)
