"""COO tensors, and embeddings with sparse gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same


def coo(device, seed=0, count=9, dense=()):
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(4, (2, count), generator=generator).to(device)
    values = torch.randn(count, *dense, generator=generator).to(device)
    return torch.sparse_coo_tensor(indices, values, (4, 5, *dense), check_invariants=True)


def plain(x):
    return x.to_dense().cpu()


CALLS = {
    "moved": lambda x, y, d: x.cpu().to(x.device).double().clone(),
    "coalesced indices": lambda x, y, d: x.coalesce().indices(),
    "coalesced values": lambda x, y, d: x.coalesce().values(),
    "sum": lambda x, y, d: x.add(y, alpha=2) - y * 3 / 2,
    "in place": lambda x, y, d: x.add_(y).mul_(2).sub_(y, alpha=3).div_(4).neg_(),
    "onto dense": lambda x, y, d: (d + x).sub_(y, alpha=2).mul_(x),
    "products": lambda x, y, d: (x * y).to_dense() + d * x + x * d[0],
    "unary": lambda x, y, d: (-x).abs().sqrt() + y**2,
    "masks": lambda x, y, d: d.sparse_mask(x.coalesce()) + y.sparse_mask(x.coalesce()),
    "transposed": lambda x, y, d: x.transpose(0, 1),
    "from dense": lambda x, y, d: (d.relu().to_sparse().values(), d.relu().to_sparse(1).indices())[
        1
    ],
    "round trip": lambda x, y, d: d.relu().to_sparse(),
    "emptied": lambda x, y, d: x.zero_() + y + torch.zeros_like(y),
    "total": lambda x, y, d: x.sum(),
}


@pytest.mark.parametrize(("count", "dense"), [(9, ()), (30, (3,)), (0, ())])
@pytest.mark.parametrize("name", CALLS)
def test_ops_match_the_cpu(name, count, dense):
    given = torch.randn(4, 5, *dense)
    ours, theirs = (
        CALLS[name](coo(at, 0, count, dense), coo(at, 1, 6, dense), given.to(at, copy=True))
        for at in ("tpu", "cpu")
    )
    assert (ours.device.type, ours.layout) == ("tpu", theirs.layout)
    assert_same(plain(ours), plain(theirs))


@pytest.mark.parametrize(
    "product",
    [
        lambda s, d: torch.sparse.mm(s, d),
        lambda s, d: torch.sparse.mm(s.coalesce(), d),
        lambda s, d: s.to_dense() @ d,
        lambda s, d: F.linear(d.T, s),
        lambda s, d: F.linear(d.T, d[:4].repeat(1, 2)[:, :5] + s * 2),
        lambda s, d: torch.sparse.addmm(d[:4], s, d, beta=0.5, alpha=2),
    ],
)
def test_products_and_their_gradients(product):
    dense = torch.randn(5, 3)

    def run(device):
        x, d = coo(device), dense.to(device).requires_grad_()
        values = x._values().clone().requires_grad_()
        result = product(torch.sparse_coo_tensor(x._indices(), values, x.shape), d)
        return result, torch.autograd.grad(result.square().sum(), (values, d))

    assert_same(run("tpu"), run("cpu"), rtol=1e-4, atol=1e-4)


OPTIMIZERS = {
    "SparseAdam": lambda p: torch.optim.SparseAdam(p, 0.1),
    "SGD": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 0.1),
}
TABLES = {
    "rows": lambda: torch.nn.Embedding(50, 4, padding_idx=3, sparse=True),
    "bags": lambda: torch.nn.EmbeddingBag(50, 4, mode="mean", padding_idx=3, sparse=True),
}


def train(table, optimizer, batches, wrap=lambda step: step):
    @wrap
    def step(ids):
        for half in ids.chunk(2):
            table(half).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for ids in batches:
        step(ids.to(table.weight.device))
    return table.weight.detach()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", TABLES)
def test_embeddings_train(kind, optimizer, mode):
    table, batches = TABLES[kind](), torch.randint(12, (4, 4, 5))
    ours, theirs = (
        train(each, OPTIMIZERS[optimizer](each.parameters()), batches)
        for each in (copy.deepcopy(table).to("tpu"), table)
    )
    assert_same(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:.*replay")
def test_a_captured_step_trains(optimizer):
    table, batches = torch.nn.Embedding(50, 4, sparse=True), torch.randint(12, (8, 4, 5))
    ours, make = copy.deepcopy(table).to("tpu"), OPTIMIZERS[optimizer]
    found = train(ours, make(ours.parameters()), batches, torch.tpu.capture)
    assert_same(found, train(table, make(table.parameters()), batches), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["SparseAdam", "SGD", "Adagrad"])
def test_a_step_needs_no_second_table(optimizer):
    table = torch.nn.Embedding(100_000, 16, sparse=True).to("tpu")
    stepper, batches = OPTIMIZERS[optimizer](table.parameters()), torch.randint(10**5, (2, 4, 5))
    train(table, stepper, batches)
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    train(table, stepper, batches).sum().item()
    assert torch.tpu.max_memory_reserved() - before < table.weight.nbytes / 100


def test_a_checkpoint_and_a_print(tmp_path):
    torch.save(x := coo("tpu"), tmp_path / "file")
    loaded = torch.load(tmp_path / "file")
    assert loaded.device == x.device and "nnz=9" in repr(loaded)
    assert_same(plain(loaded), plain(coo("cpu")))


def test_what_is_missing_says_so():
    with pytest.raises(NotImplementedError, match="to_dense"):
        torch.sparse.softmax(coo("tpu"), 1)
    with pytest.raises(RuntimeError, match="one shape"):
        torch.ones(3, device="tpu").add_(coo("tpu"))
