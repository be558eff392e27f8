"""`TORCH_TPU_EMULATE`, which is read once, so each check has a process of its own."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.attention.formula import assert_agree
from tests.helpers import assert_matches_cpu, error_of_python, run_python, to


def error_of(function, *inputs):
    exact = function(*(x.cdouble() if x.is_complex() else x.double() for x in inputs))
    return ((function(*(x.to("tpu") for x in inputs)).cpu() - exact).norm() / exact.norm()).item()


def products_round_in_passes():
    x, image, filters = torch.randn(128, 128), torch.randn(2, 8, 9, 9), torch.randn(16, 8, 3, 3)
    calls = [(torch.mm, x, x), (F.conv2d, image, filters), (torch.mm, *[x + 1j * x.T] * 2)]
    ranges = {"DEFAULT": (1e-3, 5e-3), "HIGH": (1e-6, 2e-5), "HIGHEST": (0, 5e-7)}
    for level, (least, most) in ranges.items():
        with torch.tpu.precision(torch.tpu.Precision[level]):
            assert all(least < error_of(*call) < most for call in calls)
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        one_pass = x.bfloat16().float() @ x.bfloat16().float()
        torch.testing.assert_close((x.to("tpu") @ x.to("tpu")).cpu(), one_pass, rtol=0, atol=1e-4)
    assert error_of(torch.mm, x.half(), x.half()) < 3e-4  # One pass would give ten times this.
    assert_matches_cpu(torch.mm, torch.tensor([[torch.inf, 1.0]]), torch.tensor([[1.001], [2]]))


def quotients_are_rough_but_corrected_where_they_count():
    x, y = torch.randn(2, 1 << 16) * torch.logspace(-12, 12, 1 << 16)
    rough = torch.addcdiv(torch.zeros((), device="tpu"), *to("tpu", (x, y.flip(0)))).cpu()
    assert 50 < ((rough * y.flip(0) / x - 1).abs().max() / 2**-24) < 400
    assert ((x.to("tpu") / y.flip(0).to("tpu")).cpu() != x / y.flip(0)).float().mean() < 1e-3
    whole, exact = torch.arange(1.0, 3000), {"rtol": 0, "atol": 0}
    edges = torch.tensor([0.0, -0.0, 1e-36, 3e38, torch.inf, torch.nan, -7.0])
    for mode in (None, "trunc", "floor"):
        divide = functools.partial(torch.div, rounding_mode=mode)
        assert_matches_cpu(divide, whole * 4097, whole, **exact)
        assert_matches_cpu(divide, edges[:, None], edges[[0, 1, 4, 5]], **exact)
    assert_matches_cpu(
        lambda x: [(5 * x).round(decimals=-1), (x / 8).round(decimals=2)], whole, **exact
    )
    assert_matches_cpu(lambda x: x.histc(41, 0, 2993), whole, **exact)


def attention_takes_its_batch_in_groups():
    from torchtpu.ops.attention import passes

    passes._MOST_SCORES_ON_TPU = 2 * 2 * 577 * 577
    inputs = [torch.randn(4, 2, 577, 8), *torch.randn(2, 4, 1, 577, 8), torch.randn(4, 1, 1, 577)]
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    assert_agree(attend, attend, *inputs, rtol=1e-3, atol=1e-3)


def what_a_tpu_lacks_runs_on_the_host():
    assert_matches_cpu(F.conv1d, torch.randint(9, (1, 3, 7)), torch.randint(9, (2, 3, 5)))
    assert list(torch.tpu.stats().host_fallbacks) == ["aten::convolution"]


def complex128_never_reaches_the_device():
    from torchtpu.runtime import jax_internals

    uploaded, original = [], jax_internals.uploader
    jax_internals.uploader = lambda host, *rest: (
        uploaded.append(host.dtype) or original(host, *rest)
    )

    def compute(x):
        z = torch.polar(x.abs(), x)
        z[1:, 2] = z[:2, 0].conj() * 2
        z[0].conj().copy_(x[1])
        wide = z.new_zeros(20000, 2)
        return z, z.T.contiguous(), torch.view_as_real(z * z) + 1, z[1].cfloat(), wide[5], z.sum()

    assert_matches_cpu(compute, torch.randn(3, 4).double())
    assert "aten::polar" in torch.tpu.stats().host_fallbacks
    assert "float64" in uploaded and "complex128" not in uploaded


def memory_is_the_chips_and_is_made_of_tiles():
    assert torch.tpu.mem_get_info()[1] <= 15.75 * 2**30
    assert "emulating v5e" in torch.tpu.get_device_name()
    x = torch.ones(129, 129).to("tpu")
    assert torch.tpu.memory_stats()["active_bytes.all.current"] == 136 * 256 * 4
    torch.tpu.set_per_process_memory_fraction(3.5 * x.nbytes / torch.tpu.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError):
        x + 1


@pytest.mark.parametrize(
    "check",
    [
        products_round_in_passes,
        quotients_are_rough_but_corrected_where_they_count,
        attention_takes_its_batch_in_groups,
        what_a_tpu_lacks_runs_on_the_host,
        complex128_never_reaches_the_device,
        memory_is_the_chips_and_is_made_of_tiles,
    ],
)
def test_the_stand_in_behaves_like_the_chip(check):
    code = (
        f"import torchtpu, tests.runtime.test_emulation as t; t.{check.__name__}(); print('passed')"
    )
    assert run_python(code, TORCH_TPU_EMULATE="v5e", TORCH_TPU_HOST_FALLBACK=None) == "passed"


def test_emulated_programs_have_their_own_cache_entries(tmp_path):
    code = "import torch, torchtpu; torch.eye(3).to('tpu').neg(); print(torch.tpu.stats().compiles)"
    runs = [
        run_python(code, TORCH_TPU_EMULATE=chip, TORCH_TPU_CACHE_DIR=tmp_path)
        for chip in (None, "v6e", " V6E")
    ]
    assert runs == ["1", "1", "0"]


def test_an_unknown_chip_lists_the_known_ones():
    assert "v5e, v5p, v6e, v7x" in error_of_python("import torchtpu", TORCH_TPU_EMULATE="v9")
