import pytest
import torch
import torch.nn.functional as F

import torchtpu
from tests.helpers import assert_same, to


def arguments(rows=7, classes=11, width=5, dtype=torch.float32):
    target = torch.randint(classes, (rows,)).index_fill(0, torch.tensor([1]), -100)
    floats = torch.randn(rows, width), torch.randn(classes, width), torch.randn(classes)
    return *(x.to(dtype) for x in (*floats, torch.rand(classes))), target


def both_passes(x, matrix, bias, weight, target, loss=None, **options):
    inputs = [each.detach().requires_grad_() for each in (x, matrix, bias)]
    loss = loss or F.linear_cross_entropy
    result = loss(*inputs[:2], target, linear_bias=inputs[2], weight=weight, **options)
    return result, torch.autograd.grad(result.square().sum(), inputs)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_matches_the_cpu(reduction, smoothing, mode):
    given, options = arguments(), {"reduction": reduction, "label_smoothing": smoothing}
    ours, theirs = (both_passes(*each, **options) for each in (to("tpu", given), given))
    assert_same(ours, theirs, rtol=1e-4, atol=1e-4)


def test_many_runs_of_classes_and_padded_rows():
    x, matrix, bias, _, target = arguments(8200, 5000, 4)
    bias[:2100], target = -torch.inf, target.where(target < 0, target.clamp(min=2100))
    given = x, matrix, bias, None, target
    moved = to("tpu", given)
    torch.tpu.mark_dynamic(moved[0], 0)
    assert_same(both_passes(*moved), both_passes(*given), rtol=1e-3, atol=1e-4)


def test_compiled_and_under_autocast():
    given = arguments()
    expected, moved = both_passes(*given), to("tpu", given)
    compiled = torch.compile(F.linear_cross_entropy, fullgraph=True)
    assert_same(both_passes(*moved, loss=compiled), expected, rtol=1e-4, atol=1e-4)
    with torch.autocast("tpu"):
        assert_same(both_passes(*moved), expected, rtol=0.1, atol=0.1)


def test_a_second_derivative_and_a_bad_target():
    x, matrix, _, _, target = to("tpu", arguments(3, 4, 2, torch.float64))
    inputs = x.requires_grad_(), matrix.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda *a: F.linear_cross_entropy(*a, target), inputs)
    with pytest.raises(IndexError):
        F.linear_cross_entropy(x, matrix, target + 4).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_peak_is_a_fifth_of_the_plain_forms(dtype):
    layer = torch.nn.LinearCrossEntropyLoss(1024, 128_000, device="meta", dtype=dtype)
    x = torch.empty(8192, 1024, device="meta", dtype=dtype, requires_grad=True)
    target = torch.empty(8192, dtype=torch.long, device="meta")
    ours, plain = (
        torchtpu.estimate(step, layer, x, target).peak_bytes
        for step in (
            lambda layer, x, target: layer(x, target).backward(),
            lambda layer, x, target: F.cross_entropy(layer.linear(x), target).backward(),
        )
    )
    print(ours, plain)
    assert ours < plain / 5
