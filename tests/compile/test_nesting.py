"""`nested_compile_region` and `scan` stay within their graph's program."""

import pytest
import torch
from torch._higher_order_ops.scan import scan

from sweeps.padded import poisoned
from tests.helpers import assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@torch.compiler.nested_compile_region
def layer(x, weight):
    return (x + (x @ weight).softmax(0)).mT.tanh().mT


def nested(x, weights):
    for weight in weights:
        x = layer(x, weight)
    return x


def over_layers(x, weights):
    last, each = scan(lambda h, w: ((h @ w).softmax(0) + h, (h @ w).mean(0)), x, weights)
    return last + each.sum(0)


def over_tokens(x, weights):
    def step(state, token):
        state = (state @ weights[0] + token).tanh()
        return state, state * 2

    last, states = scan(step, x.new_ones(4), x)
    return states + last


def looped_over_layers(x, weights):
    total = 0
    for weight in weights:
        x, total = (x @ weight).softmax(0) + x, total + (x @ weight).mean(0)
    return x + total


def looped_over_tokens(x, weights):
    states = [x.new_ones(4)]
    for token in x:
        states.append((states[-1] @ weights[0] + token).tanh())
    return torch.stack(states[1:]) * 2 + states[-1]


@pytest.mark.parametrize(
    ("function", "oracle"),
    [(nested, nested), (over_layers, looped_over_layers), (over_tokens, looped_over_tokens)],
)
@pytest.mark.parametrize("lengths", [(21, 21), (21, 27, 19)], ids=["static", "padded"])
def test_one_program_for_each_pass(function, oracle, lengths):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)

    def run(function, *inputs):
        result = function(*(x.requires_grad_() for x in inputs))
        return result, torch.autograd.grad(result, inputs, result.detach())

    with poisoned():
        for length in lengths:
            inputs = torch.randn(length, 4), torch.randn(3, 4, 4) / 3
            x, weights = (tensor.to("tpu") for tensor in inputs)
            if len({*lengths}) > 1:
                torch._dynamo.mark_dynamic(x, 0)
            torch.tpu.reset_stats()
            actual = run(compiled, x, weights)
            torch.tpu.synchronize()
            stats = torch.tpu.stats()
            assert_same(actual, run(oracle, *inputs), **CLOSE)
    assert (stats.launches, stats.compiles, stats.disk_hits) == (2, 0, 0)
