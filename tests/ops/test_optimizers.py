"""Fused and foreach steps are single ops whose numbers may change without a compile."""

import functools
import math

import pytest
import torch

from tests.helpers import assert_matches_cpu, assert_same, warm_up

OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True),
    "adamw": functools.partial(torch.optim.AdamW, maximize=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adagrad": functools.partial(torch.optim.Adagrad, lr_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows(name, is_fused):
    def train(start):
        param = start.requires_grad_()
        lr = torch.tensor(0.1, device=param.device) if is_fused else 0.1
        optimizer = OPTIMIZERS[name]([param], lr=lr, fused=is_fused)
        scaler = torch.amp.GradScaler(param.device.type, init_scale=8.0, growth_interval=2)
        history = []
        for factor in (1.0, math.inf, 2.0, 3.0, 4.0):
            optimizer.zero_grad()
            scaler.scale((param * param).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((param.clone(), param.grad, scaler.get_scale()))
        return history

    assert_matches_cpu(train, torch.randn(5))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_changing_the_rate_compiles_nothing(name, kind):
    param = torch.randn(5, device="tpu", requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = OPTIMIZERS[name]([param], lr=0.1, **{kind: True})

    def step():
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()

    warm_up(step, times=5)
    step()
    torch.tpu.wait_for_compiles()
    assert torch.tpu.stats()["compiles"] == 0


def test_a_bfloat16_step_rounds_once():
    def train(param):
        param.requires_grad_().grad = param.detach() * 2
        torch.optim.AdamW([param], lr=0.1, fused=True).step()
        return param

    start = torch.randn(64).to("tpu", torch.bfloat16)
    assert_same(train(start.clone()), train(start.float()).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: torch._foreach_mul(xs, [1.5, 2.5, 3.5]),
        lambda xs: torch._foreach_lerp(xs, xs[::-1], 0.25),
        lambda xs: torch._foreach_addcmul(xs, xs, xs, torch.tensor([1.0, 2.0, 3.0])),
        lambda xs: torch._foreach_norm(xs),
        lambda xs: torch._foreach_powsum(xs, 3),
        lambda xs: torch._foreach_clone(xs),
    ],
)
def test_a_foreach_call_is_one_op(call):
    xs = [torch.randn(4) for _ in range(3)]
    on_device = [x.to("tpu") for x in xs]
    torch.tpu.reset_stats()
    results = call(on_device)
    assert torch.tpu.stats()["ops"] == 1
    assert_same(results, call(xs))
