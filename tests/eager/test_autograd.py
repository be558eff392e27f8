"""Autograd, mixed precision, transforms and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

from benchmarks.models import mlp
from tests.helpers import assert_matches_cpu, assert_same, on_both


def test_autocast_follows_cudas_policies(mode):
    cpu_model, model = on_both(mlp(8, 2))
    x = torch.randn(4, 8)
    with torch.autocast("tpu"):
        y = model(x.to("tpu"))
        others = y.softmax(1), y.exp(), y.sum(), y.norm(), torch.addcmul(y, y, y.float())
        loss = F.mse_loss(y, y.new_zeros(4, 8))
    loss.backward()
    assert y.dtype == torch.bfloat16
    assert {t.dtype for t in (*others, loss, model[0].weight.grad)} == {torch.float32}
    assert_same(y.float(), cpu_model(x), atol=2e-2, rtol=2e-2)
    with torch.autocast("tpu", torch.float16):
        assert model(x.to("tpu")).dtype == torch.float16


def test_autocast_defaults_to_bfloat16_on_other_threads():
    def square():
        with torch.autocast("tpu"):
            return torch.ones(2, 2, device="tpu") @ torch.ones(2, 2, device="tpu")

    with ThreadPoolExecutor() as pool:
        assert pool.submit(square).result().dtype == torch.bfloat16


def test_a_thread_may_choose_float16_for_autocast():
    def choose():
        seen = [torch.get_autocast_dtype(device) for device in ("tpu", "cuda")]
        with torch.autocast("tpu", torch.float16), torch.autocast("tpu", enabled=False):
            seen.append(torch.autocast("tpu").fast_dtype)
        seen.append(torch.autocast("tpu").fast_dtype)
        torch.set_autocast_dtype("tpu", torch.float16)
        return [*seen, torch.autocast("tpu").fast_dtype]

    with ThreadPoolExecutor() as pool:
        brain, half = torch.bfloat16, torch.float16
        assert pool.submit(choose).result() == [brain, half, half, brain, half]


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_grad_scaler_skips_overflows_and_clipping_matches(mode, options):
    def train(model, device):
        optimizer = torch.optim.Adam(model.parameters(), 0.1, **options)
        scaler, norms = torch.amp.GradScaler(device, growth_interval=2), []
        for factor in (1.0, torch.inf, 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(8, device=device)).sum() * factor).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).nan_to_num(-1, -1))
            scaler.step(optimizer)
            scaler.update()
        return list(model.parameters()), norms, scaler.get_scale()

    cpu_model, model = on_both(mlp(8, 2))
    assert_same(train(model, "tpu"), train(cpu_model, "cpu"), rtol=1e-4, atol=1e-5)


def test_inference_mode(mode):
    @torch.inference_mode()
    def run(x):
        y = F.linear(x, x).softmax(-1)
        y[0].add_(1)
        torch._foreach_mul_([y], 2)
        assert y.is_inference()
        return y

    assert_matches_cpu(run, torch.randn(3, 3))


def test_double_backward(mode):
    def run(x, weight):
        y = F.conv1d(x.requires_grad_(), weight.requires_grad_()).tanh().logsumexp(-1).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    assert_matches_cpu(run, torch.randn(2, 2, 5), torch.randn(3, 2, 2))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(func.grad(f)),
        func.jacfwd,
        func.hessian,
        func.functionalize,
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
    ],
)
def test_function_transforms(transform, mode):
    assert_matches_cpu(transform(lambda x: (x.sin().mul_(2) * x).sum()), torch.randn(2, 3))


def test_hooks_may_read_and_replace_gradients(mode):
    def run(x):
        seen = []
        y = x.requires_grad_().exp()
        y.register_hook(lambda grad: seen.append(grad.sum().item()) or grad * 2)
        with torch.autograd.graph.save_on_cpu(pin_memory=False):
            y.square().sum().backward()
        return seen, x.grad

    assert_matches_cpu(run, torch.randn(3), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("write", [lambda y: y.add_(1), lambda y: torch._foreach_add_([y], 1)])
def test_changing_a_saved_tensor_is_noticed(write):
    y = torch.ones(2, device="tpu", requires_grad=True).exp()
    with torch.no_grad():
        write(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_threads_share_the_device(mode):
    rows = torch.empty(4, 8, device="tpu")

    def work(index):
        x = torch.full((8,), float(index), device="tpu", requires_grad=True)
        for step in range(1, 41):
            (x * x).sum().backward()
            rows[index] = x.grad
            if step % 5 == 0:
                assert x.grad[0].item() == 2 * index * step

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rows[:, 0].tolist() == [0, 80, 160, 240]


@pytest.mark.parametrize("options", [{"is_causal": True}, {"enable_gqa": True}, {"scale": 0.3}])
def test_attention_and_its_gradients(options, mode):
    def run(query, key, value, mask):
        inputs = [t.requires_grad_() for t in (query, key, value)]
        if "is_causal" not in options:
            inputs.append(mask.requires_grad_())
        result = F.scaled_dot_product_attention(*inputs, **options)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    mask = torch.randn(2, 1, 3, 5)
    mask[0, 0, 1], mask[1, 0, 2] = -torch.inf, torch.finfo().min
    keys = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 5, 8)
    assert_matches_cpu(run, torch.randn(2, 4, 3, 8), *keys, mask, rtol=1e-4, atol=1e-5)


def test_attention_works_under_function_transforms():
    def loss(x):
        return F.scaled_dot_product_attention(x, x, x).square().sum()

    assert_matches_cpu(func.vmap(func.grad(loss)), torch.randn(2, 1, 2, 3, 4), rtol=1e-4, atol=1e-5)


def test_attention_replays_its_dropout_in_the_backward_pass():
    query = torch.randn(1, 1, 6, 6).to("tpu")
    value = torch.eye(6).to("tpu")[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.backward(value.detach())
    assert 0 < weights.count_nonzero() < 36
    assert_same(value.grad, weights.mT)
