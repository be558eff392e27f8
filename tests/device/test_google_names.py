"""The names that scripts for Google's torch-tpu use."""

import functools
import math

import jax
import pytest
import torch
import torch.nn.functional as F
from torch.tpu import ops
from torch.tpu.compiler import custom_compiler_options

from sweeps.tpu import launches_of, text_of
from tests.helpers import assert_same, compiles_of, to
from torchtpu.device import properties
from torchtpu.runtime.chips import CHIPS


@pytest.fixture(params=["strict", "compiled"])
def run(request):
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, disable=request.param == "strict")


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    leaves = [x for x in inputs if x.requires_grad]
    return output, *torch.autograd.grad(output, leaves, weights.to(output.device))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pools_and_their_gradients(rank, run):
    x = torch.randn(2, *[7] * rank, requires_grad=True)
    window = [3] * rank, [2] * rank, [1] * rank, [2] * rank, True
    expected = getattr(F, f"max_pool{rank}d")(x, *window)
    expected.backward(grad := torch.randn_like(expected))
    pool, backward = (run(getattr(ops, f"max_pool{rank}d{end}")) for end in ("", "_backward"))
    assert_same(pool(to("tpu", x), *window), expected)
    assert_same(backward(*to("tpu", (grad, x)), *window), x.grad)


@pytest.mark.parametrize("options", [{}, {"is_causal": False}, {"local_window_size": 3}])
def test_splash_sdpa(options, run):
    inputs = torch.randn(2, 4, 10, 8), *torch.randn(2, 2, 2, 10, 8)
    behind = torch.arange(10)[:, None] - torch.arange(10)
    mask = (behind >= 0) & (behind <= options.get("local_window_size", 10))
    shared = {"scale": 0.3, "enable_gqa": True}
    plain = functools.partial(
        F.scaled_dot_product_attention, attn_mask=mask | ("is_causal" in options), **shared
    )
    ours = run(lambda *x: ops.splash_sdpa(*x, block_q=128, **shared, **options))
    assert_same(with_gradients(ours, *to("tpu", inputs)), with_gradients(plain, *inputs))
    with pytest.raises(TypeError, match="no argument 'segment_ids'"):
        ops.splash_sdpa(*inputs, segment_ids=None)


def test_ragged_dot_and_its_weight_gradient(run):
    x, weights, sizes = torch.randn(9, 5), torch.randn(3, 5, 6), torch.tensor([4, 0, 5])

    def plain(x, weights):
        return torch.cat([*map(torch.mm, x.split(sizes.tolist()), weights)])

    ours = to("tpu", (x, weights, sizes))
    assert_same(with_gradients(run(ops.ragged_dot), *ours), with_gradients(plain, x, weights))
    grad, pull_back = torch.func.vjp(plain, x, weights)
    found = run(ops.ragged_dot_weight_grad)(ours[0], grad.to("tpu"), ours[2])
    assert_same(found, pull_back(grad)[1])
    out = torch.empty(0, device="tpu")
    assert ops.ragged_dot(*ours, out=out) is out
    assert_same(out, grad)
    with pytest.raises(RuntimeError, match="must not fall"):
        ops.ragged_dot(*ours[:2], ours[2] + 1).cpu()


def test_the_barrier_passes_values_strides_and_gradients_and_reaches_xla(run):
    def function(x, count):
        y, count = ops.optimization_barrier([x.T * 2, count])
        assert y.stride() == x.T.stride()
        return y * count

    inputs = torch.randn(3, 5), torch.arange(3)
    ours = [torch.tpu.mark_dynamic(x, 0) for x in to("tpu", inputs)]
    expected = with_gradients(lambda x, count: x.T * 2 * count, *inputs)
    assert_same(with_gradients(run(function), *ours), expected)
    launches = launches_of(lambda: run(function)(*to("tpu", inputs)))
    assert any("optimization_barrier" in text_of(launch) for launch in launches)


@pytest.fixture
def seen(monkeypatch):
    """The options of each compile."""
    found, original = [], jax.stages.Lowered.compile

    def compile_with(self, options):
        found.append(options)
        return original(self, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_with)
    return found


def test_compiler_options_reach_xla_for_what_runs_within_the_block(seen, mode):
    x = torch.ones(1201 + ord(mode[0])).to("tpu")

    def work():
        assert x.tan().cpu()[0] == pytest.approx(math.tan(1))

    assert compiles_of(work) == 1
    for expected in (1, 0):
        with custom_compiler_options(
            {"xla_optimization_level": "O1", "xla_cpu_enable_fast_min_max": "true"}
        ):
            with custom_compiler_options({"xla_optimization_level": "O3"}):
                assert compiles_of(work) == expected
            assert (seen[-1]["optimization_level"], seen[-1]["xla_cpu_enable_fast_min_max"]) == (
                39,
                True,
            )
        assert compiles_of(work) == 0


def test_bad_compiler_options_are_refused_and_those_of_a_tpu_are_left_out():
    for name in ("xla_no_such", "xla_optimization_level"):
        with pytest.raises(ValueError, match=name), custom_compiler_options({name: "O9"}):
            pass
    options = {"xla_tpu_enable_deduplicated_calls": "ENABLED"}
    with pytest.warns(match="leaves it out"), custom_compiler_options(options):
        assert torch.ones(300, device="tpu").sum() == 300


def test_excess_precision_reaches_xla_and_outlasts_a_block_of_options(seen):
    x = torch.ones(1409).to("tpu")
    try:
        for allows in (False, True):
            with custom_compiler_options({"xla_optimization_level": "O2"}):
                torch.tpu.allow_excess_precision = allows
            assert compiles_of(x.tan) == 1
            assert (
                torch.tpu.allow_excess_precision is seen[-1]["xla_allow_excess_precision"] is allows
            )
    finally:
        torch.tpu.allow_excess_precision = False


@pytest.mark.parametrize(
    ("chip", "facts"),
    [
        ("v5e", ("V5E", 1, 16, 197, 0, None, "2,4,1")),
        ("v5p", ("V5P", 1, 96, 459, 4, 8, "2,2,2")),
        ("v6e", ("V6E", 1, 32, 920, 2, 8, "2,4,1")),
        ("v7x", ("V7", 2, 96, 1155, 2, 16, "2,2,1,2")),
    ],
)
def test_the_properties_of_a_chip(chip, facts, monkeypatch):
    monkeypatch.setattr(properties, "emulated_chip", lambda: CHIPS[chip])
    found = torch.tpu.get_device_properties()
    assert found.version is torch.tpu.TpuVersion[facts[0]]
    assert "stand-in" in found.name
    sizes = found.hbm_bytes_per_device / 2**30, found.bf16_flops_per_device / 10**12
    sparse = found.sparse_cores_per_device, found.sparse_core_simd_width
    assert (found.devices_per_chip, *sizes, *sparse, found.topology(8)) == facts[1:]


def test_the_stand_in_claims_no_chip():
    found = torch.tpu.get_device_properties()
    assert (found.version, found.hbm_bytes_per_device) == (None, found.total_memory)
    assert math.isnan(found.bf16_flops_per_device)
