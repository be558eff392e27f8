"""Products of 8-bit matrices against their formulas in float64, and fake quantization."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.ao import quantization
from torch.nn.functional import ScalingType, SwizzleType
from torch.testing._internal.common_quantized import to_blocked

from sweeps.tpu import launches_of, refusals_among
from tests.helpers import assert_matches_cpu, assert_same, compiles_of, to
from torchtpu.runtime.chips import CHIPS

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
CLOSE = {"rtol": 1e-4, "atol": 1e-3, "check_dtype": False}
M, K, N = 256, 384, 128
BLOCKS = {
    "TensorWise": (M, K),
    "RowWise": (1, K),
    "BlockWise1x32": (1, 32),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}


def operand(rows, recipe, dtype=E4M3):
    """A matrix as [rows, K], its scale for each block, and the numbers that they stand for."""
    height, width = min(BLOCKS[recipe][0], rows), BLOCKS[recipe][1]
    matrix, scale = torch.randn(rows, K).to(dtype), torch.rand(rows // height, K // width) * 4 + 0.1
    scale = scale.to(E8M0) if width == 32 else scale
    each = scale.double().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return matrix, scale, matrix.double() * each


PAIRS = [
    ("TensorWise", "TensorWise"),
    ("RowWise", "RowWise"),
    ("BlockWise1x32", "BlockWise1x32"),
    ("BlockWise1x128", "BlockWise1x128"),
    ("BlockWise1x128", "BlockWise128x128"),
    ("BlockWise128x128", "BlockWise1x128"),
]


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("compiles", [False, True])
def test_scaled_mm_infers_its_recipe(left, right, compiles):
    (x, a, exact_x), (y, b, exact_y) = operand(M, left, E5M2), operand(N, right)
    scales = map(to_blocked, (a, b)) if a.dtype == E8M0 else (a, b.T)
    bias = torch.randn(N).bfloat16()
    run = lambda *z: torch._scaled_mm(*z, out_dtype=torch.float32)  # noqa: E731
    actual = (torch.compile(run) if compiles else run)(*to("tpu", (x, y.T, *scales, bias)))
    assert_same(actual, exact_x @ exact_y.T + bias, **CLOSE)


@pytest.mark.parametrize(
    ("left", "right", "swizzles"), [*((*pair, False) for pair in PAIRS), (*PAIRS[2], True)]
)
def test_scaled_mm_with_recipes(left, right, swizzles):
    (x, a, exact_x), (y, b, exact_y) = operand(M, left), operand(N, right)

    def laid_out(scale, recipe):
        scale = F.pad(scale, (0, 1)).T if recipe == "BlockWise128x128" else scale
        return (to_blocked(scale) if swizzles else scale).to("tpu"), getattr(ScalingType, recipe)

    scales = *laid_out(a, left), *laid_out(b.T if right == "RowWise" else b, right)
    swizzle = [SwizzleType.SWIZZLE_32_4_4 if swizzles else None] * 2
    actual = F.scaled_mm(x.to("tpu"), y.T.to("tpu"), *scales, *swizzle, output_dtype=torch.float32)
    assert_same(actual, exact_x @ exact_y.T, **CLOSE)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.bfloat16, torch.float16])
def test_the_result_of_scaled_mm_is_rounded_once(dtype, mode):
    x, y = torch.randint(-3, 4, (2, 16, 32)).to(E4M3)
    run = lambda *z: torch._scaled_mm(*z[:4], scale_result=z[4], out_dtype=dtype).float()  # noqa: E731
    assert_matches_cpu(run, x, y.T, *torch.tensor([0.5, 4.0, 2.0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (torch.ones(5, 1), torch.ones(1, 16), r"scale_a must have shape \[32, 1\]"),
        (torch.ones(32, 1), torch.ones(16, 1), r"scale_b must have shape \[1, 16\]"),
        (torch.ones(()).half(), torch.ones(()), "scale_a must be torch.float32"),
    ],
)
def test_scales_that_do_not_fit(a, b, words):
    x, y = torch.ones(32, 64).to(E4M3), torch.ones(64, 16).to(E4M3)
    with pytest.raises(RuntimeError, match=words):
        torch._scaled_mm(*to("tpu", (x, y, a, b)))


def grouped(ranks, tokens=40):
    """The operands, and the product in float64. The second group is empty."""
    ends = [7, 7, tokens]
    x_shape = {(2, 3): (tokens, 32), (2, 2): (16, tokens)}.get(ranks, (3, 16, 32))
    y_shape = {(3, 2): (32, tokens), (2, 2): (tokens, 48)}.get(ranks, (3, 32, 48))
    x, y = torch.randn(x_shape).to(E4M3), torch.randn(y_shape).to(E4M3).mT.contiguous().mT
    a, b = torch.rand(x.shape[:-1]), torch.rand(y.mT.shape[:-1])
    if ranks == (2, 2):
        a, b = torch.rand(3, 16), torch.rand(3, 48)
    parts = []
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if ranks == (2, 2):
            left, right = (x[:, part], a[group]), (y[part], b[group])
        else:
            left = (x[group], a[group]) if x.dim() == 3 else (x[part], a[part])
            right = (y[group], b[group]) if y.dim() == 3 else (y[:, part], b[part])
        parts.append(left[0].double() @ right[0].double() * left[1][:, None] * right[1])
    expected = torch.stack(parts) if len({*ranks}) == 1 else torch.cat(parts, ranks.index(2))
    scales = (a.flatten(), b.flatten()) if ranks == (2, 2) else (a, b)
    return (x, y, *scales, None if ranks == (3, 3) else torch.tensor(ends).int()), expected


def grouped_by_recipe(x, y, a, b, ends):
    by_row = ScalingType.RowWise
    return F.scaled_grouped_mm(x, y, a, by_row, b, by_row, offs=ends)


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (3, 3), (2, 2)])
@pytest.mark.parametrize("form", ["older", "by recipe", "compiled", "padded"])
def test_scaled_grouped_products(ranks, form):
    inputs, expected = grouped(ranks)
    run = torch._scaled_grouped_mm if form == "older" else grouped_by_recipe
    with torch.tpu.set_dynamic_shapes("always" if form == "padded" else False):
        actual = (torch.compile(run) if form == "compiled" else run)(*to("tpu", inputs))
    assert actual.dtype == torch.bfloat16
    assert_same(actual, expected, rtol=2**-8, atol=1e-5, check_dtype=False)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def products(rows):
    """For each, a function, its inputs, and the result."""
    x, weights, scales = torch.randn(rows, 64), int8(32, 64), torch.rand(32)
    narrow, a, one = x.to(E4M3), torch.rand(rows, 1), torch.ones(())
    in_float = lambda *z: torch._scaled_mm(*z, out_dtype=torch.float32)  # noqa: E731
    wide, codes = narrow.float(), int8(rows, 64)
    groups, by_groups = grouped((2, 3), rows)
    return [
        (torch._weight_int8pack_mm, (x, weights, scales), x @ weights.float().T * scales),
        (torch._int_mm, (codes, weights.T), codes.int() @ weights.int().T),
        (in_float, (narrow, narrow[:8].T, a, scales[None, :8]), wide @ wide[:8].T * a * scales[:8]),
        (in_float, (narrow.T, narrow, one, one), wide.T @ wide),
        (grouped_by_recipe, groups, by_groups),
    ]


def test_new_numbers_of_rows_compile_nothing():
    def check(rows):
        for function, inputs, expected in products(rows):
            assert_same(function(*to("tpu", inputs)), expected, **CLOSE | {"rtol": 2**-8})

    with torch.tpu.set_dynamic_shapes("always"):
        assert [compiles_of(check, rows) for rows in (41, 50, 37, 59)][-2:] == [0, 0]


@pytest.mark.parametrize("chip", CHIPS)
def test_each_chip_takes_the_products(chip):
    def run():
        for function, inputs, _ in products(40):
            function(*to("tpu", inputs))

    launched = launches_of(run, chip)
    assert len(launched) >= 5 and not refusals_among(launched)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_row_of_narrow_floats(dtype):
    x, weights = torch.randn(1, 520).to(dtype), torch.randn(8200, 520).to(dtype)

    def forms(x, weights):
        stacked, rows = weights.view(8, -1, 520), weights[:8, None]
        yield from (F.linear(x, weights), x @ weights.T.contiguous(), weights @ x[0])
        yield from (weights @ x.T, rows @ stacked.mT, stacked @ rows.mT)

    actual, expected = [*forms(*to("tpu", (x, weights)))], [*forms(x.double(), weights.double())]
    assert_same(actual, expected, **CLOSE | {"rtol": 2**-8})


def test_a_large_matrix_of_int8_weights():
    inputs = torch.randn(3, 512).bfloat16(), int8(8200, 512), torch.rand(8200).bfloat16()
    expected = inputs[0].double() @ inputs[1].double().T * inputs[2]
    actual = torch._weight_int8pack_mm(*to("tpu", inputs))
    assert_same(actual, expected, **CLOSE | {"rtol": 2**-8})


def with_gradients(function):
    def run(*inputs):
        floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        result = function(*inputs)
        weights = torch.arange(result.numel()).sin().view(result.shape).to(result)
        return result, torch.autograd.grad(result, floats, weights, allow_unused=True)

    return run


SCALES, ZEROS = torch.tensor([0.1, 0.25, 0.03]), torch.tensor([1, -2, 0], dtype=torch.int32)
FAKE = {
    "numbers": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -8, 7),),
    "tensors": (
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s.detach(), z, -8, 7),
        *(SCALES[1], ZEROS[0]),
    ),
    "channels": (
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z, 1, -8, 7),
        *(SCALES, ZEROS),
    ),
    "channels, float zero": (
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z.detach(), 1, -8, 7),
        *(SCALES, ZEROS + 0.3),
    ),
    # With an odd zero point, the CPU's backward pass breaks ties unlike its forward pass, and CUDA.
    "learned": (
        lambda *x: torch._fake_quantize_learnable_per_tensor_affine(*x, -8, 7, 0.5),
        *(SCALES[:1], 2 * ZEROS[:1] + 0.3),
    ),
    "learned by channel": (
        lambda *x: torch._fake_quantize_learnable_per_channel_affine(*x, 1, -8, 7, 0.5),
        *(SCALES, 2 * ZEROS + 0.3),
    ),
}


@pytest.mark.parametrize("name", FAKE)
@pytest.mark.parametrize("form", ["eager", "padded", "compiled"])
def test_fake_quantization(name, form):
    function, *grid = FAKE[name]
    x = torch.cat([torch.randn(20, 3, 5), torch.arange(-22, 23).view(3, 3, 5) / 8])  # With ties.
    with torch.tpu.set_dynamic_shapes("always" if form == "padded" else False):
        ours = torch.compile(function) if form == "compiled" else function
        actual = with_gradients(ours)(*to("tpu", (x, *grid)))
    assert_same(actual, with_gradients(function)(*to("cpu", (x, *grid))), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_fake_quantization_of_other_floats(dtype):
    x = torch.cat([torch.randn(99), torch.tensor([torch.inf, -torch.inf])]).to(dtype)
    assert_matches_cpu(with_gradients(FAKE["numbers"][0]), x, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 9, -8, 7), "zero_point must lie"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 7, -8), "must not be greater"),
        (lambda x: FAKE["channels"][0](x, *to("tpu", (SCALES, ZEROS * 9))), "zero_point must lie"),
        (lambda x: FAKE["channels"][0](x.T, *to("tpu", (SCALES, ZEROS))), "for each channel"),
    ],
)
def test_a_bad_grid(call, words):
    with pytest.raises(RuntimeError, match=words):
        call(torch.ones(2, 3).to("tpu")).cpu()


@pytest.mark.parametrize(
    "scheme", [torch.per_tensor_affine, torch.per_tensor_symmetric, torch.per_channel_symmetric]
)
def test_an_observer_that_quantizes(scheme):
    by_channel = {"observer": quantization.MovingAveragePerChannelMinMaxObserver}
    options = by_channel if scheme == torch.per_channel_symmetric else {}
    options |= {"dtype": torch.qint8, "quant_min": -128, "quant_max": 127, "qscheme": scheme}
    expected = quantization.FusedMovingAvgObsFakeQuantize(**options)
    actual = copy.deepcopy(expected).to("tpu")
    for observes, quantizes in [(1, 1), (1, 0), (0, 1), (1, 1)]:
        x = torch.randn(5, 30) * torch.tensor([1, 0, 1e-6, 3, 9])[:, None]
        x[3].abs_()
        for module in (actual, expected):
            module.enable_observer(observes), module.enable_fake_quant(quantizes)
        assert_same(with_gradients(actual)(x.to("tpu")), with_gradients(expected)(x))
        assert_same(actual.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-9)


def test_the_extremes_that_an_observer_takes():
    assert_matches_cpu(
        lambda x: [torch._aminmax(x), torch._aminmax(x, -1, True)], torch.randn(3, 5)
    )


@pytest.mark.parametrize("device", ["cpu", "tpu"])
@pytest.mark.parametrize("other", [torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.Tensor.add_, torch.Tensor.sub_])
def test_float8_has_no_sums(op, other, device):
    x = torch.ones(4, device=device).to(torch.float8_e4m3fn)
    with pytest.raises(RuntimeError, match=r"(?i)float8"):
        op(x, x.to(other))
    assert x.float().tolist() == [1] * 4
