"""Attention by its definition, and what the tests of each form share."""

import math

import torch

from tests.helpers import assert_same, to

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def plain(query, key, value, allowed=None, change=lambda scores: scores, scale=None):
    """The output and the log-sum-exp. A query that sees nothing gives zeros and -inf."""
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = change(query @ key.mT * (scale or query.size(-1) ** -0.5))
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    sees_any = (scores != -math.inf).any(-1, keepdim=True)
    scores = torch.where(sees_any, scores, 0)
    log_total = torch.where(sees_any[..., 0], scores.logsumexp(-1), -math.inf)
    return scores.softmax(-1) * sees_any @ value, log_total


def heads(length, keys, width=8, dtype=torch.float32, batch=1):
    shapes = (4, length), (2, keys), (2, keys)
    return [torch.randn(batch, *shape, width, dtype=dtype) for shape in shapes]


def with_gradients(function, *inputs):
    results = function(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
    outputs = [y for y in (results if isinstance(results, tuple) else [results]) if y.requires_grad]
    weights = [torch.arange(y.numel()).sin().view(y.shape).to(y) for y in outputs]
    wanted = [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(outputs, wanted, weights, materialize_grads=True)


def assert_agree(ours, oracle, *inputs, **tolerances):
    actual = with_gradients(ours, *to("tpu", inputs))
    assert_same(actual, with_gradients(oracle, *to("cpu", inputs)), **(tolerances or CLOSE))
