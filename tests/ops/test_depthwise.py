"""Depthwise convolutions, which the stand-in computes in a form of its own."""

import functools
import random

import pytest
import torch
from torch.nn import functional as F

from sweeps.tpu import launches_of, text_of
from tests.helpers import assert_matches_cpu, assert_same, to
from tests.ops.test_layers import with_gradients


def both_passes(x, weight, convolve=F.conv2d, **options):
    return with_gradients(functools.partial(convolve, groups=x.size(1), **options))(x, weight)


@pytest.mark.parametrize("seed", range(18))
def test_a_random_layout_matches_the_cpu(seed):
    draw, rank, is_transposed = random.Random(seed), 1 + seed % 3, seed % 2

    def per_axis(*choices):
        return draw.choices(choices, k=rank)

    options = {
        "stride": per_axis(1, 2, 3),
        "dilation": per_axis(1, 2),
        "padding": per_axis(0, 1, 3),
    }
    options["convolve"] = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    multiplier = draw.choice([1, 2])
    features = (3, multiplier) if is_transposed else (3 * multiplier, 1)
    x = torch.randn(draw.choice([1, 2]), 3, *per_axis(7, 8, 9), dtype=torch.float64)
    weight = torch.randn(*features, *per_axis(1, 2, 3), dtype=torch.float64)
    assert_matches_cpu(lambda *given: both_passes(*given, **options), x, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_summed_in_float32(dtype):
    x, weight = torch.ones(2, 3, 9, 9, dtype=dtype), torch.ones(3, 1, 7, 7, dtype=dtype)
    weight[:, :, 0, 0] = 4096
    y, (_, grad) = both_passes(*to("tpu", (x, weight)))
    assert_same(y, torch.full((2, 3, 3, 3), 4096.0 + 48).to(dtype), rtol=0, atol=0)
    assert_same(grad, both_passes(x.float(), weight.float())[1][1].to(dtype), atol=0.05, rtol=0.01)


def test_a_nan_stays_in_its_channel_and_its_windows():
    x = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    x[0, 1, 2, 0] = torch.nan
    assert_matches_cpu(both_passes, x, torch.randn(3, 1, 3, 3, dtype=torch.float64))


def test_a_tpu_gets_the_convolutions():
    given = to("tpu", (torch.randn(2, 3, 8, 8), torch.randn(3, 1, 3, 3)))
    launches = launches_of(lambda: both_passes(*given), computes=False)
    assert "".join(map(text_of, launches)).count("stablehlo.convolution") == 3
