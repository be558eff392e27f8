import pytest
import torch

from tests.helpers import assert_matches_cpu, overlap
from torchtpu.runtime import compiler


@pytest.fixture
def precision_of_next_matmul(monkeypatch):
    """The CPU multiplies exactly whatever is asked, so look at what XLA is asked."""
    programs, original = [], compiler.lower

    def lower(*arguments):
        programs.append(original(*arguments))
        return programs[-1]

    monkeypatch.setattr(compiler, "lower", lower)

    def precision(size, dtype=torch.float32):
        x = torch.ones(size, size, dtype=dtype).to("tpu")
        (x @ x).cpu()
        return programs[-1][0].as_text().partition("precision = [")[2].partition(",")[0]

    yield precision
    torch.set_float32_matmul_precision("highest")


def test_pytorchs_setting_picks_the_precision(precision_of_next_matmul):
    assert precision_of_next_matmul(37) == "HIGHEST"
    for setting, expected in (("high", "HIGH"), ("medium", "DEFAULT")):
        torch.set_float32_matmul_precision(setting)
        assert precision_of_next_matmul(37) == expected


def test_the_context_manager_overrides_it_within_its_block(precision_of_next_matmul):
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        assert precision_of_next_matmul(41) == "DEFAULT"
    assert precision_of_next_matmul(41) == "HIGHEST"


def test_blocks_nest_and_may_overlap_in_threads(precision_of_next_matmul):
    def block(pause):
        with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
            pause()

    with torch.tpu.precision(torch.tpu.Precision.HIGH):
        overlap(block)
        assert precision_of_next_matmul(47) == "HIGH"
    overlap(block)
    assert precision_of_next_matmul(47) == "HIGHEST"


def test_float16_gets_three_passes(precision_of_next_matmul):
    assert precision_of_next_matmul(43, torch.float16) == "HIGH"


def test_fusion_keeps_a_rounding_that_the_program_asked_for(fused):
    x = torch.tensor([1.001]).to("tpu")
    for _ in range(4):
        assert (x.bfloat16().float() * 2).item() == 2
        torch.tpu.wait_for_compiles()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16])
def test_narrowing_rounds_and_overflows_as_on_the_cpu(dtype):
    x = torch.tensor([1.3, -500, 1e6, torch.inf, torch.nan])
    assert_matches_cpu(lambda x: x.to(dtype).float(), x)
