"""A Python number that changes from call to call needs no new program."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same, compiles_of, to


def assert_stops_compiling(function, wrap, numbers, *inputs, warm_up):
    """Values, writes and gradients are the CPU's."""
    wrapped = wrap(function)

    def observed(call, device, number):
        tensors = to(device, inputs)
        result = call(tensors[0].requires_grad_(), *tensors[1:], number)
        gradient = torch.autograd.grad(result.sum(), tensors[0]) if result.requires_grad else ()
        return result, gradient, tensors

    def check(number):
        assert_same(observed(wrapped, "tpu", number), observed(function, "cpu", number))

    counts = [compiles_of(check, number) for number in numbers]
    assert counts[warm_up:] == [0] * (len(numbers) - warm_up)


def attention(x, **options):
    return F.scaled_dot_product_attention(*[x[None]] * 3, **options)


EAGER = {
    "roll": lambda x, y, n: x.roll((int(n * 50), -int(n * 20)), (1, 2)) * y,
    "flat roll": lambda x, y, n: x.roll(int(n * 500)) * y,
    "huber": lambda x, y, n: F.huber_loss(x, y, delta=n),
    "smooth l1": lambda x, y, n: F.smooth_l1_loss(x, y, beta=n),
    "scale": lambda x, y, n: attention(x, scale=n),
    "layer norm": lambda x, y, n: F.layer_norm(x, [4], eps=n) * y,
    "rms norm": lambda x, y, n: F.rms_norm(x, [4], eps=n) * y,
    "group norm": lambda x, y, n: F.group_norm(x, 3, eps=n) * y,
    "batch norm": lambda x, y, n: F.batch_norm(x, None, None, training=True, eps=n) * y,
    "norm": lambda x, y, n: F.normalize(x, p=1 + n) * y,
    "range": lambda x, y, n: x * torch.arange(0, 3.5 * n, n, device=x.device),
    "variance": lambda x, y, n: x.var(1, correction=n),
}


@pytest.mark.parametrize("name", EAGER)
def test_an_eager_op_takes_its_numbers_as_operands(name):
    inputs = torch.randn(2, 2, 9, 4)
    assert_stops_compiling(EAGER[name], lambda f: f, (0.3, 0.45, 0.72), *inputs, warm_up=1)


def test_attention_takes_its_dropout_as_an_operand():
    x = torch.ones(1, 200, 4).to("tpu").requires_grad_()
    values = torch.eye(200).to("tpu")[None, None]

    def check(p):
        weights = F.scaled_dot_product_attention(x[None], x[None], values, dropout_p=p)
        weights.sum().backward()
        x.grad, weights = None, weights.cpu()
        assert (weights == 0).float().mean().item() == pytest.approx(p, abs=0.02)
        assert weights.max().item() == pytest.approx(1 / 200 / (1 - p))

    assert [compiles_of(check, p) for p in (0.1, 0.3, 0.6)][1:] == [0, 0]


@pytest.mark.parametrize("loss", [F.huber_loss, F.smooth_l1_loss])
def test_a_bad_number_is_refused_after_a_good_one(loss):
    x, name = torch.ones(3, device="tpu"), "delta" if loss is F.huber_loss else "beta"
    loss(x, x, **{name: 0.5})
    with pytest.raises(RuntimeError, match=f"values for {name}"):
        loss(x, x, **{name: -0.5})


def write_slice(x, cache, n):
    cache[:, n : n + 1] = x.detach()[:, :1] * 2
    return cache.sum(1)


def write_row(x, cache, n):
    """Dynamo itself traces `cache[:, n]` again for each n."""
    cache.select(1, -n).copy_(x.detach()[:, 0])
    cache[0].select(0, n - 1).fill_(n)
    return cache * 2


COMPILED = {
    "product": lambda x, y, n: x * n + y,
    "arithmetic": lambda x, y, n: (x / (n + 1) - 0.5 * n).clamp(max=n) * y,
    "power": lambda x, y, n: x * y.abs() ** n,
    "comparison": lambda x, y, n: x * (torch.arange(4, device=x.device) < n - 3),
    "whole numbers": lambda x, y, n: (y * 100).int() // n + (y > 0) * n,
    "slice write": write_slice,
    "row write": write_row,
    "slice": lambda x, y, n: (x * y)[:, n : n + 2].exp(),
    "row": lambda x, y, n: (x * y).select(1, n).exp(),
    "positions": lambda x, y, n: x * torch.arange(n, n + 4, device=x.device),
    "fill": lambda x, y, n: torch.where(y > 0, x, n) + torch.full_like(x.exp(), n),
    "masked fill": lambda x, y, n: x.masked_fill(y > 0, n),
    "roll": lambda x, y, n: x.roll(n, 1) * y,
    "triangle": lambda x, y, n: x.triu(-n) * y,
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_graph_takes_a_dynamic_integer_as_an_operand(name):
    torch.compiler.reset()
    inputs = torch.randn(2, 2, 12, 4)
    assert_stops_compiling(COMPILED[name], torch.compile, (3, 4, 6, 5, 8), *inputs, warm_up=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, n: x * n + y / n,
        lambda x, y, n: (x * y).double() * (1 - n) + n**2,
    ],
)
def test_a_compiled_graph_takes_a_dynamic_float_as_an_operand(function):
    torch.compiler.reset()
    numbers = 0.3, 0.4, 0.7, 0.9, 1.1
    assert_stops_compiling(function, torch.compile, numbers, *torch.randn(2, 5, 4), warm_up=2)


def test_a_compiled_write_at_a_dynamic_position_is_one_launch():
    torch.compiler.reset()
    write, (x, cache) = torch.compile(write_slice), to("tpu", [*torch.randn(2, 2, 12, 4)])
    for position in (2, 3, 4):
        torch.tpu.reset_stats()
        write(x, cache, position)
        torch.tpu.synchronize()  # A launch that waits for its compile is not counted yet.
    assert torch.tpu.stats().launches == 1


def test_a_dynamic_number_is_still_checked_in_a_compiled_graph():
    torch.compiler.reset()
    x = torch.ones(3, dtype=torch.int8).to("tpu")
    divide = torch.compile(lambda x, n: x // (n - 5))
    fill = torch.compile(lambda x, n: x.masked_fill(x > 0, n))
    for number in (2, 3, 4):
        divide(x, number), fill(x, number)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        divide(x, 5)
    with pytest.raises(RuntimeError, match="overflow"):
        fill(x, 300)
