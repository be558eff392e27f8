"""Errors that are found after their op has returned: who gets them, and what survives."""

import concurrent.futures
import copy
import gc

import pytest
import torch
from torch import nn

from tests.helpers import assert_same, warm_up


@pytest.fixture(params=["strict", "fused"])
def deferring(request):
    with torch.tpu.set_eager_mode(request.param):
        yield


@pytest.fixture
def other_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(work).result()


@pytest.fixture
def table():
    return torch.arange(20.0).view(10, 2).to("tpu")


def test_an_error_stays_with_its_thread(deferring, other_thread, table):
    spoiled = other_thread(lambda: table[[99]].argmax())
    assert table[[1]].sum().item() == 5
    torch.tpu.synchronize()
    for read in (lambda: other_thread(spoiled.item), spoiled.item, lambda: (spoiled + 1).item()):
        with pytest.raises(IndexError, match="aten::index"):
            read()
    assert other_thread(lambda: table[[2]].sum().item()) == 9


def test_a_thread_is_told_of_its_error_though_another_found_it(deferring, other_thread, table):
    other_thread(lambda: table[[99]].shape)
    assert table.sum().item() == 190
    with pytest.raises(IndexError):
        other_thread(torch.tpu.synchronize)


def test_a_write_that_was_left_out_is_reported_to_its_reader(deferring, other_thread, table):
    other_thread(lambda: table.index_fill_(0, torch.tensor([99]).to("tpu"), -1))
    with pytest.raises(IndexError):
        table.sum().item()
    assert table.sum().item() == 190


def test_an_error_of_a_backward_pass_goes_to_its_caller(deferring, other_thread, table):
    def backward():
        x = table.clone().requires_grad_()
        x.register_hook(lambda gradient: gradient[[99] * 10])
        (x * 2).sum().backward()

    with pytest.raises(IndexError):
        other_thread(backward)
    torch.tpu.synchronize()
    other_thread(torch.tpu.synchronize)


def test_all_that_follows_from_a_bad_index_is_unreadable(deferring, table):
    def step(row):
        bad, good = (table[torch.tensor([index]).to("tpu")] for index in (row, 1))
        total = torch.zeros(3, device="tpu")
        total[:2] += bad[0].isnan()
        return [bad.argmax(), (bad * 2).long().sum(), total.clone()], good.sum()

    warm_up(lambda: step(0)[1].item())
    spoiled, fine = step(99)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    for tensor in spoiled:
        with pytest.raises(IndexError):
            tensor.cpu()
    assert fine.item() == 5


def test_threads_that_share_the_tape_keep_their_own_writes(fused, other_thread, table):
    ours, theirs = (torch.zeros(2).to("tpu") for _ in range(2))

    def look_up_and_count(row, count):
        count += table[[row]].shape[0]

    def both(row):
        other_thread(lambda: look_up_and_count(row, theirs))
        look_up_and_count(1, ours)
        torch.tpu.synchronize()

    warm_up(lambda: (both(1), other_thread(torch.tpu.synchronize)))
    both(99)
    with pytest.raises(IndexError):
        other_thread(torch.tpu.synchronize)
    assert (ours[0].item(), theirs[0].item()) == (5, 4)


def test_a_bad_index_is_remembered_through_many_launches(table):
    result = table[[99]].argmax()
    with pytest.raises(IndexError):
        for _ in range(200):
            result = result + table[[1]].argmax()
        result.item()
    with pytest.raises(IndexError):
        result.item()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, zeros: x.floor_divide_(zeros),
        lambda x, zeros: x[1:].remainder_(zeros[1:]),
        lambda x, zeros: x.bernoulli_(zeros + 2.0),
        lambda x, zeros: torch.index_select(zeros, 0, zeros[:2] + 9, out=x[:2]),
    ],
)
def test_a_write_that_fails_a_check_changes_nothing(write, mode):
    x = torch.arange(4).to("tpu")
    with pytest.raises(RuntimeError):
        write(x, torch.zeros_like(x))
        torch.tpu.synchronize()
    assert x.tolist() == [0, 1, 2, 3]


@pytest.fixture
def limit_memory():
    def limit(megabytes):
        gc.collect()
        torch.tpu.synchronize()
        allowed = torch.tpu.memory_reserved() + megabytes * 2**20
        torch.tpu.set_per_process_memory_fraction(allowed / torch.tpu.mem_get_info()[1])

    yield limit
    torch.tpu.set_per_process_memory_fraction(1)


def adamw(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5, **options)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_closure(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(x):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(lambda: model(x).square().mean().backward())

    return step


def by_hand(model):
    def step(x):
        gradients = torch.autograd.grad(model(x).square().mean(), [*model.parameters()])
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data.copy_(parameter.data * 0.9 - 0.01 * gradient)

    return step


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("trainer", [adamw, with_closure, by_hand])
def test_a_batch_that_is_too_large_can_be_retried_smaller(
    trainer, steps_before, mode, limit_memory
):
    reference = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 2))
    model, small = copy.deepcopy(reference).to("tpu"), torch.randn(8, 4)
    step, reference_step = trainer(model), trainer(reference)
    warm_up(lambda: step(small.to("tpu")), steps_before)
    limit_memory(10)
    with pytest.raises(torch.OutOfMemoryError):
        step(torch.randn(6000, 4).to("tpu"))
        torch.tpu.synchronize()
    step(small.to("tpu"))
    for _ in range(steps_before + 1):
        reference_step(small)
    assert_same([*model.parameters()], [*reference.parameters()], rtol=1e-3, atol=1e-4)


def test_tensors_stay_as_strict_would_leave_them(mode, limit_memory):
    before, after, total, copied = (torch.zeros(()).to("tpu") for _ in range(4))
    x = torch.ones(2**21, device="tpu")
    limit_memory(4)
    with pytest.raises(torch.OutOfMemoryError):
        before += 1
        result = (x * 2).sum()
        after += 1
        total += result
        copied.copy_(result)
        torch.tpu.synchronize()
    assert [tensor.item() for tensor in (before, after, total, copied)] == [1, 0, 0, 0]


def test_keeping_weights_whole_costs_no_copy(mode, limit_memory):
    weights = torch.ones(2**22, device="tpu")
    limit_memory(1)
    warm_up(lambda: weights.mul_(2).add_(1).numel() and torch.tpu.synchronize())
    assert weights[0].item() == 31
