"""Whatever the backward pass computes again, it sees the forward pass's random numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_same, to


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@torch.library.custom_op("redraws::untagged_noise", mutates_args=())
def untagged_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x) + torch.rand(x.shape).to(x.device)


untagged_noise.register_fake(torch.empty_like)


def on_device(x):
    x = F.dropout(x.sin()) + F.rrelu(x, training=True)
    x = x * torch.rand_like(x) * torch.empty_like(x).exponential_()
    x = x * torch.randn(x.shape, device=x.device)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sin()


def between_programs(x):
    x = F.dropout(x) * F.dropout(torch.rand(x.shape)).to(x.device)
    return (x * untagged_noise(x.detach())).sin()


def in_a_branch(x):
    fixed = x.detach()
    return x * torch.cond(fixed.sum() > -99, torch.rand_like, torch.zeros_like, (fixed,))


def assert_draws_as_eager(function, compiled, lengths=(8, 8)):
    """The draws that follow show that both generators were left where they should be."""

    def steps(run):
        torch.manual_seed(1)
        for length in lengths:
            x = torch.randn(1, 2, length, 4).to("tpu").requires_grad_()
            y = run(x)
            between = torch.rand(2, device="tpu"), torch.rand(2)
            yield to("cpu", (y, torch.autograd.grad(y.sum(), x), between))

    assert_same([*steps(compiled)], [*steps(function)], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("function", [on_device, between_programs])
@pytest.mark.parametrize("budget", [0, 0.3, "checkpoint"])
def test_gradients_are_those_of_eager_code(function, budget):
    checkpointed = functools.partial(checkpoint, function, use_reentrant=False)
    run = checkpointed if budget == "checkpoint" else function
    with config.patch(activation_memory_budget=1 if run is checkpointed else budget):
        assert_draws_as_eager(function, torch.compile(lambda x: run(x), fullgraph=True))


@pytest.mark.slow
@config.patch(activation_memory_budget=0)
def test_symbolic_sizes_and_a_checkpoint_under_a_budget():
    def function(x):
        inner = checkpoint(F.dropout, x * untagged_noise(x.detach()), use_reentrant=False)
        return F.dropout(inner.flatten().sin())

    assert_draws_as_eager(function, torch.compile(function, dynamic=True), lengths=(8, 6))


@config.patch(activation_memory_budget=0)
def test_the_cpus_generator_and_another_librarys_op():
    def function(x):
        return x * untagged_noise(x.detach()) * torch.rand(8).to(x.device)

    x = torch.ones(8, device="tpu", requires_grad=True)
    y = torch.compile(function, fullgraph=True)(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.filterwarnings("ignore:.*op by op")
@config.patch(activation_memory_budget=0)
def test_a_draw_within_a_branch():
    x = torch.ones(8, device="tpu", requires_grad=True)
    y = torch.compile(in_a_branch, fullgraph=True)(x)
    assert y.count_nonzero() == 8
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


@config.patch(activation_memory_budget=0)
def test_a_draw_within_a_nested_region():
    inner = torch.compiler.nested_compile_region(lambda x: F.dropout(x, 0.2))
    x = torch.ones(64, device="tpu", requires_grad=True)
    y = torch.compile(lambda x: inner(inner(x)), fullgraph=True)(x)
    assert 0 < y.count_nonzero() < 64
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


@config.patch(activation_memory_budget=0)
def test_only_the_state_is_saved_and_each_pass_is_one_program():
    run, saved = torch.compile(F.dropout), []
    x = torch.ones(999, device="tpu", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        y = run(x)
    (grad,) = torch.autograd.grad(y, x, x.detach())
    assert_same(grad, y)
    assert torch.tpu.stats().launches == 2
    assert sum(t.nbytes for t in saved) <= x.nbytes + 16
