"""Calls that the CPU refuses are refused alike, and what the device lacks is named briefly."""

import dataclasses
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sweeps.compare import raises_like
from tests.helpers import assert_matches_cpu, assert_same
from torchtpu.ops.kit import table
from torchtpu.shapes import padded_plans


@pytest.mark.parametrize(
    ("dtype", "call", "good", "bad"),
    [
        (torch.float32, lambda x, n: x.normal_(0, n), 1.0, -1.0),
        (torch.float32, lambda x, n: x.uniform_(n, 2), 1.0, 3.0),
        (torch.float32, lambda x, n: x.bernoulli_(n), 0.5, 1.5),
        (torch.float32, lambda x, n: x.exponential_(n), 1.0, 0.0),
        (torch.float32, lambda x, n: x.geometric_(n), 0.5, 1.0),
        (torch.float32, lambda x, n: x.log_normal_(0, n), 1.0, float("nan")),
        (torch.float32, lambda x, n: F.softshrink(x, n), 0.5, -0.5),
        (torch.float32, lambda x, n: x.kthvalue(n), 2, 9),
        (torch.float32, lambda x, n: x.histc(2, n, 3), 0, 4),
        (torch.int64, lambda x, n: x.floor_divide_(n), 2, 0),
        (torch.int64, lambda x, n: x.remainder_(torch.tensor(n)), 2, 0),
        (torch.int64, lambda x, n: x.pow_(n), 4, -4),
        (torch.int64, lambda x, n: torch._foreach_pow_([x], n), 4, -4),
        (torch.int64, lambda x, n: x.random_(n, 5), 1, 5),
        (torch.uint8, lambda x, n: x.fmod_(n), 3, 256),
        (torch.int8, lambda x, n: x.clamp_(max=n), 3, 300),
        (torch.int8, lambda x, n: x.add_(x, alpha=n), 3, 300),
    ],
)
def test_a_bad_number_raises_at_the_op_and_changes_nothing(dtype, call, good, bad, mode):
    original = torch.arange(4).to(dtype)
    with pytest.raises(RuntimeError):
        call(original.clone(), bad)
    for _ in range(2):  # Before the op has a plan, and after.
        x, state = original.to("tpu"), torch.tpu.get_rng_state()
        with pytest.raises(RuntimeError):
            call(x, bad)
        assert_same((x, torch.tpu.get_rng_state()), (original, state))
        call(x, good)


def test_a_checked_number_costs_no_flag():
    x = torch.arange(4).to("tpu")
    with torch.tpu.set_eager_mode("fused"):
        torch.tpu.reset_stats()
        x // 2  # A flag would be computed even though this result is dropped.
        torch.tpu.synchronize()
    assert torch.tpu.stats().launches == 0


@pytest.mark.parametrize("activation", [F.leaky_relu_, F.elu_])
def test_an_in_place_activation_with_a_negative_slope_has_no_gradient(activation, mode):
    x = torch.tensor([-1.0, 1.0], device="tpu", requires_grad=True)
    activation(x.clone(), 0.1).sum().backward()
    with pytest.raises(RuntimeError, match="inplace=False"):
        activation(x.clone(), -0.1).sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[x],
        lambda x: x.index_put_((x[0],), x[0]),
        lambda x: torch.cat([x[0, 0], x[0, 1]]),
        lambda x: torch.embedding(x[0, 0], x.long()),
        lambda x: torch.native_group_norm(x, None, None, 2, 2, 1, 0, 1e-5),
        lambda x: x.median(5),
    ],
)
def test_a_bad_call_raises_the_class_that_the_cpu_does(call):
    with pytest.raises(Exception) as on_cpu:
        call(torch.zeros(2, 2))
    with raises_like(on_cpu.value):
        call(torch.zeros(2, 2, device="tpu"))


def compile_ahead(x):
    program = torch.export.export(torch.nn.Linear(2, 2).to("tpu"), (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=io.BytesIO())


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (torch.Tensor.to_sparse_csr, "to_dense"),
        (lambda x: x.cpu().to_sparse().to("tpu").sin(), "keep this one on the CPU"),
        (lambda x: torch.zeros(2, dtype=torch.qint8, device="tpu"), "dequantize"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]) + 1, "Pad them"),
        (torch.Tensor.chalf, "complex64"),
        (compile_ahead, "torchtpu.export"),
    ],
)
def test_what_is_unsupported_gets_a_short_error_with_a_remedy(call, remedy, monkeypatch):
    monkeypatch.delenv("TORCH_TPU_HOST_FALLBACK")
    with pytest.raises((NotImplementedError, TypeError), match=remedy) as raised:
        call(torch.ones(2, 2, device="tpu"))
    assert len(str(raised.value)) < 200


def test_a_fault_in_padded_planning_is_not_hidden(monkeypatch):
    x = torch.tpu.mark_dynamic(torch.ones(37, 3).to("tpu"), 0)
    monkeypatch.setattr(padded_plans, "record_for", lambda *_: {}["fault"])
    with pytest.raises(KeyError, match="fault"):
        x.cosh()


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.masked_fill_(x.new_tensor([[0, 0, 0], [0, 1, 0]]).bool(), 7),
        lambda x: x.index_fill_(1, x.new_tensor([-1]).long(), 7),
        lambda x: x.index_put_((x.new_tensor([1]).long(),) * 2, x.new_tensor(7)),
        lambda x: x.index_put_((x.new_tensor([0, 1]).long(),), x.new_tensor(7), accumulate=True),
    ],
)
def test_the_writes_that_an_expanded_tensor_allows(write, mode):
    assert_matches_cpu(lambda x: (write(x[1:].expand(2, 3)), x), torch.arange(4.0))


def test_a_python_number_lifts_bools_to_numbers():
    assert_matches_cpu(lambda x: (x % 3, x // 2, x.fmod(0.75)), torch.tensor([True, False]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_a_convolution_can_be_traced(layer):
    module, x = layer(2, 3, 2), torch.randn(1, 2, 4, 4)
    expected = module(x)
    traced = torch.jit.trace(module.to("tpu"), torch.zeros_like(x, device="tpu"))
    assert_same(traced(x.to("tpu")), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.complex64])
def test_bytes_are_swapped(dtype):
    def swapped(x):
        x.untyped_storage().byteswap(dtype)
        return x.view(torch.uint8)

    assert_matches_cpu(swapped, torch.arange(4).to(dtype))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_has_medians_and_fills_new_memory(deterministic):
    def compute(x):
        new = x.new_empty(2), x.new_empty_strided([2], [2]), x.new_empty(2, dtype=torch.int8)
        return x.median(0), x.nanmedian(1, True), x.mode(0).values, new, x.resize_(8)

    assert_matches_cpu(compute, torch.randn(3, 2))


def test_an_int32_index_reaches_into_a_huge_tensor():
    x = torch.ones(2**31 + 8, dtype=torch.int8, device="tpu")
    index = torch.tensor([2**31 - 1, -1], dtype=torch.int32).to("tpu")
    x[index] = x.new_tensor([5, 6])
    assert (x[index].tolist(), x.index_select(0, index[:1]).item()) == ([5, 6], 5)
    assert x[-1].item() == 6


@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: F.cross_entropy(x, labels, weight=x[0, :3]),
        lambda x, labels: F.cross_entropy(x[..., None, None], labels[:, None, None], x[0, :3]),
        lambda x, labels: torch.ops.aten.nll_loss_backward(x, x, labels, None, 1, -1, x[0, 0]),
        lambda x, labels: torch.ops.aten.native_layer_norm(x, [3], None, None, 1e-5),
    ],
)
def test_what_pytorchs_python_asserts_is_a_runtime_error(call):
    x, labels = torch.ones(2, 5), torch.tensor([0, 1])
    with pytest.raises(RuntimeError):
        call(x, labels)
    with pytest.raises(RuntimeError):
        call(x.to("tpu"), labels.to("tpu"))


@pytest.mark.parametrize("function", [torch.where, lambda _, x, y: torch.heaviside(x, y)])
def test_a_bug_in_a_lowering_is_reported_and_not_run_on_the_host(function, monkeypatch):
    op = torch.ops.aten.where.self
    broken = dataclasses.replace(table.LOWERINGS[op], function=lambda *_: {}["typo"])
    monkeypatch.setitem(table.LOWERINGS, op, broken)
    monkeypatch.setenv("TORCH_TPU_HOST_FALLBACK", "warn")
    x = torch.ones(10009).to("tpu")
    with pytest.raises(RuntimeError, match=r"(?s)where.*KeyError: 'typo'.*bug in") as caught:
        function(x > 0, x, x)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("call", [lambda x: x.mm(x), lambda x: x.multinomial(1)])
def test_asking_the_cpu_for_its_error_never_sets_its_generator(call):
    """That would make other threads draw the same numbers again."""
    x = torch.ones(2, 2, 2).to("tpu")
    with mock.patch.object(torch, "set_rng_state") as rewind, pytest.raises(RuntimeError):
        call(x)
    rewind.assert_not_called()
