"""Matrices that are large enough to be unpacked in parts."""

import pytest
import torch
import torch.nn.functional as F

from sweeps.tpu import launches_of, refusals_among
from tests.helpers import assert_same
from torchtpu.integrations.quantized.matrices import Packed
from torchtpu.runtime import client, compiler

OUTPUTS, INPUTS = 300, 4096
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(*groups):
    codes = torch.randn(*groups, OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    scales = torch.rand(*groups, 3, INPUTS // 128)
    spread = scales.repeat_interleave(128, -2)[..., :OUTPUTS, :].repeat_interleave(128, -1)
    return (codes, scales), ("plain", (128, 128)), codes.float() * spread


def mxfp4(*groups):
    codes = torch.randint(256, (*groups, OUTPUTS, INPUTS // 2), dtype=torch.uint8)
    scales = torch.randint(120, 130, (*groups, OUTPUTS, INPUTS // 32), dtype=torch.uint8)
    numbers = torch.cat([E2M1, -E2M1])[torch.stack([codes % 16, codes // 16], -1).flatten(-2).int()]
    plain = numbers * (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)
    return (codes, scales), ("e2m1", (1, 32)), plain


def on_device(make, *groups):
    arrays, form, plain = make(*groups)
    return Packed(*(x.to("tpu") for x in arrays), None, *form, INPUTS, torch.float32), plain


@pytest.mark.parametrize("make", [fp8, mxfp4])
def test_the_gradient_of_an_identity_is_the_exact_matrix(make):
    matrix, plain = on_device(make)
    x = torch.randn(OUTPUTS, INPUTS).to("tpu").requires_grad_()
    (result := matrix.linear(x)).backward(torch.eye(OUTPUTS).to("tpu"))
    assert torch.equal(x.grad.cpu(), plain)
    assert_same(result, x.cpu() @ plain.T, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("make", [fp8, mxfp4])
def test_groups_with_padded_rows(make):
    (matrices, plain), x = on_device(make, 3), torch.randn(21, INPUTS)
    ends = torch.tensor([11, 11, 19], dtype=torch.int32).to("tpu")
    rows = torch.tpu.mark_dynamic(x.to("tpu"), 0)
    expected = torch.cat([x[:11] @ plain[0].T, x[11:19] @ plain[2].T, torch.zeros(2, OUTPUTS)])
    assert_same(matrices.product(rows, ends), expected, rtol=1e-3, atol=1e-2)
    assert not refusals_among(launches_of(lambda: matrices.product(rows, ends), computes=False))
    with pytest.raises(RuntimeError, match="offs must not fall"):
        matrices.product(rows, ends + 5).cpu()
    with pytest.raises(RuntimeError, match="cannot multiply"):
        matrices.product(rows[:, 1:], ends)


def test_a_transposed_matrix_multiplies_from_its_other_side():
    (matrix, plain), x = on_device(fp8), torch.randn(2, 3, OUTPUTS)
    assert matrix.transpose(0, 1).shape == plain.T.shape
    assert_same(F.linear(x.to("tpu"), matrix.transpose(0, 1)), x @ plain, rtol=1e-3, atol=1e-2)
    (matrices, plain), ends = on_device(fp8, 2), torch.tensor([3, 6]).int().to("tpu")
    rows = x.flatten(0, 1).to("tpu")
    product = F.grouped_mm(rows, matrices, offs=ends)
    assert_same(product, (x @ plain).flatten(0, 1), rtol=1e-3, atol=1e-2)
    with pytest.raises(NotImplementedError, match="dequantize=True"):
        F.grouped_mm(rows, matrices, offs=ends, bias=product[:2])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_a_product_holds_no_second_matrix(dtype):
    is_fp8 = dtype != torch.uint8
    codes = torch.zeros(8192, 4096 if is_fp8 else 2048, dtype=dtype).to("tpu")
    form = "plain" if is_fp8 else "e2m1", (1, 32), 4096, torch.bfloat16
    matrix = Packed(codes, torch.ones(8192, 128, device="tpu"), None, *form)
    x = torch.ones(1, 4096, dtype=torch.bfloat16, device="tpu")
    (*_, launched) = launches_of(lambda: matrix.linear(x), computes=False)
    program, options, _ = compiler.lower(*launched.function, client.device())
    assert program.compile(options).memory_analysis().temp_size_in_bytes < codes.nbytes / 2
