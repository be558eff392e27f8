"""`scaled_dot_product_attention`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.attention.formula import CLOSE, assert_agree, heads
from tests.helpers import assert_same, to

attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


@pytest.mark.parametrize("mask", [None, (45, 37), (1, 4, 1, 37), (2, 1, 45, 1)])
def test_in_blocks(mask, small_blocks):
    function = functools.partial(attend, is_causal=not mask)
    assert_agree(function, function, *heads(45, 37, batch=2), *[torch.randn(mask)] if mask else [])


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_masked_blocks_and_rows(lowest, small_blocks):
    mask = torch.full((50, 50), lowest).triu(1) + torch.full((50, 50), lowest).tril(-9)
    mask[20:23] = lowest

    def function(*inputs):
        with sdpa_kernel(SDPBackend.MATH if inputs[0].is_cpu else SDPBackend.FLASH_ATTENTION):
            return attend(*inputs, mask.to(inputs[0].device))

    assert_agree(function, function, *heads(50, 50))


def test_padded_lengths_in_blocks(small_blocks):
    function = functools.partial(attend, is_causal=True)
    with torch.tpu.set_dynamic_shapes("always"):
        assert_agree(function, function, *heads(70, 75, batch=3))


def test_dropout_in_blocks_is_replayed_and_differs_between_blocks(small_blocks):
    zeros, value = torch.zeros(1, 1, 47, 47).to("tpu"), torch.eye(47)[None, None].to("tpu")
    weights = attend(zeros, zeros, value.requires_grad_(), dropout_p=0.5)
    weights.backward(value.detach())
    assert_same(value.grad.mT, weights)
    assert not torch.equal(weights[0, 0, :16], weights[0, 0, 16:32])


def penalty_gradients(inputs, **options):
    inputs = [x.requires_grad_() for x in inputs]
    grads = torch.autograd.grad(attend(*inputs, **options).sin().sum(), inputs, create_graph=True)
    return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


@pytest.mark.parametrize("is_causal", [False, True])
def test_twice_differentiated(is_causal, mode):
    inputs = [*heads(5, 7), *([] if is_causal else [torch.randn(4, 1, 7)])]
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(to("cpu", inputs), is_causal=is_causal)
    assert_same(penalty_gradients(to("tpu", inputs), is_causal=is_causal), expected, **CLOSE)


def test_twice_differentiated_with_dropout():
    def function(*inputs):
        torch.manual_seed(1)
        return attend(*inputs, dropout_p=0.4)

    inputs = [x.requires_grad_() for x in to("tpu", heads(5, 7, 2, torch.float64))]
    fused, ordinary = (
        torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=twice)
        for twice in (False, True)
    )
    assert_same(ordinary, fused)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
