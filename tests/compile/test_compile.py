from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtpu
from benchmarks.models import mlp
from tests.eager.test_training import TASKS, train_step
from tests.helpers import assert_same, on_both, run_python, to
from torchtpu.compile import fake_layouts


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_compiles_right(function, *inputs, launches=1, **options):
    """The results and the inputs afterwards are the CPU's, from this many programs."""
    compiled = torch.compile(function, **options)
    for _ in range(2):
        ours, theirs = to("tpu", inputs), to("cpu", inputs)
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        results = compiled(*ours)
        torch.tpu.synchronize()
        stats = torch.tpu.stats()
        assert_same((results, ours), (function(*theirs), theirs), rtol=1e-4, atol=1e-5)
    assert stats.compiles == 0
    assert launches in (None, stats.launches)


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "tpu"}, {"fullgraph": True}, {"mode": "max-autotune"}, {"dynamic": True}],
    ids=str,
)
def test_a_graph_is_one_program(options, mode):
    def function(x, weight):
        return F.linear(x, weight).relu().view(-1)[1:].softmax(0) * torch.tensor(2.0)

    assert_compiles_right(function, torch.randn(3, 4), torch.randn(5, 4), **options)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("compiles_optimizer", [False, True])
def test_training_gives_the_cpus_losses_and_buffers(task, compiles_optimizer):
    model, x, y = TASKS[task]()
    models, losses = on_both(model), []
    for device, model in zip(("cpu", "tpu"), models, strict=True):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        if device == "tpu":
            model = torch.compile(model, fullgraph=True)
            optimizer.step = torch.compile(optimizer.step) if compiles_optimizer else optimizer.step
        for step in range(5):
            torch.tpu.reset_stats()
            losses.append(train_step(model, optimizer, x.to(device), y.to(device)).item())
            assert step < 2 or torch.tpu.stats().compiles == 0
    assert losses[5:] == pytest.approx(losses[:5], rel=1e-4)
    assert_same(list(models[1].buffers()), list(models[0].buffers()), rtol=1e-3, atol=1e-5)
    assert torch.tpu.stats().launches <= (9 if compiles_optimizer else 16)


def test_graph_breaks():
    def function(x):
        y = x.sin() + 1
        torch._dynamo.graph_break()
        return y.cos() * 2

    assert_compiles_right(function, torch.randn(4), launches=2)


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_call_to_the_runtime_is_a_graph_break():
    def function(x):
        y = x + 1
        torch.tpu.wait_for_compiles()
        return y * 2

    assert_compiles_right(function, torch.randn(4), launches=2)


def test_inputs_are_mutated_in_place():
    def function(cache, row, position):
        cache.index_copy_(0, position, row * 2)
        row[0, 1:].zero_()
        return cache.sum(0)

    assert_compiles_right(function, torch.randn(4, 3), torch.randn(1, 3), torch.tensor([2]))


def test_outputs_alias_what_they_do_in_eager():
    @torch.compile(fullgraph=True)
    def function(x):
        doubled = x * 2
        return x[1], doubled, doubled.t()

    x = torch.ones(2, 2, device="tpu")
    row, doubled, transposed = function(x)
    row.zero_()
    transposed[1] = 5
    assert (x.tolist(), doubled.tolist()) == ([[1, 1], [0, 0]], [[2, 5], [2, 5]])


def test_inputs_that_alias_each_other():
    def function(first, second):
        return first.add_(1) * second

    base = torch.arange(6.0)
    ours = base.to("tpu")
    assert_same(torch.compile(function)(ours[1:4], ours[2:5]), function(base[1:4], base[2:5]))
    assert_same(ours, base)


def test_ops_that_need_the_host_split_the_graph():
    def function(x):
        moved = (x * 2).cpu().flip(0).to(x.device)
        return (moved + x).as_strided((2, 2), (1, 2), 1) * 3

    assert_compiles_right(function, torch.randn(6), launches=None, fullgraph=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_shapes_that_depend_on_values():
    def function(x):
        return x[x > 0].exp().sum() + x.argmax().item()

    assert_compiles_right(function, torch.randn(9), launches=None, fullgraph=True)


def test_changing_shapes_numbers_and_offsets():
    function = torch.compile(lambda x, scale: (x.view(-1, 2) * scale).mean(0) + len(x))
    data = torch.randn(40)
    ours = data.to("tpu")
    for start, length, scale in [(0, 4, 0.5), (3, 6, 0.7), (5, 10, 0.9), (9, 10, 0.3)]:
        torch.tpu.reset_stats()
        expected = (data[start : start + length].view(-1, 2) * scale).mean(0) + length
        assert_same(function(ours[start : start + length], scale), expected)
    assert torch.tpu.stats().compiles == 0


def test_autocasts_default_within_a_graph_on_a_new_thread():
    @torch.compile(fullgraph=True)
    def square(x):
        narrow = x.to(torch.get_autocast_dtype("tpu"))
        with torch.autocast("tpu"):
            return narrow, x @ x

    with ThreadPoolExecutor() as pool:
        results = pool.submit(square, torch.ones(2, 2).to("tpu")).result()
    assert [result.dtype for result in results] == [torch.bfloat16] * 2


def test_autocast():
    cpu_model, model = on_both(mlp(8, 2))
    x = torch.randn(4, 8)
    with torch.autocast("tpu"):
        y = torch.compile(model, fullgraph=True)(x.to("tpu"))
    y.sum().backward()
    assert (y.dtype, model[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_same(y.float(), cpu_model(x), rtol=2e-2, atol=2e-2)


def test_dropout_draws_what_eager_does_afresh_at_each_call():
    def function(x):
        return F.dropout(x) + F.dropout(x) * 2

    x, results = torch.ones(64, device="tpu"), []
    for run in (function, torch.compile(function)):
        torch.manual_seed(1)
        results.append([run(x).tolist() for _ in range(2)])
    assert results[0] == results[1]
    assert results[1][0] != results[1][1]


def test_checkpointing_replays_dropout():
    @torch.compile(fullgraph=True)
    def function(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)

    for _ in range(2):
        x = torch.ones(64, device="tpu", requires_grad=True)
        y = function(x)
        y.sum().backward()
        assert 0 < y.count_nonzero() < 64
        assert_same(x.grad, 2 * y)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_stays_on_the_device(sign):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x @ x, (x,)) + 1

    assert_compiles_right(function, torch.rand(3, 3) * sign, fullgraph=True)
    x = (torch.rand(3, 3) * sign).requires_grad_()
    ours = to("tpu", x).requires_grad_()
    gradient = torch.autograd.grad(torch.compile(function)(ours).sum(), ours)
    assert_same(gradient, torch.autograd.grad((x.sin() if sign > 0 else x @ x).sum(), x))


def test_while_loop_stays_on_the_device():
    def function(x, limit):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, x * 2), (start, x))

    assert_compiles_right(function, torch.randn(3), torch.tensor(4), fullgraph=True)


def test_a_bad_index_raises():
    x, index = torch.ones(3, device="tpu"), torch.tensor([3]).to("tpu")
    with pytest.raises(IndexError, match="aten::index"):
        torch.compile(lambda x, index: x[index] + 1)(x, index).cpu()


def test_cpu_graphs_go_to_inductor():
    code = """
        import sys, torch, torchtpu
        print("torch._dynamo" in sys.modules)
        print(torch.compile(lambda x: x.sin() + 1)(torch.zeros(2)).tolist())
        print(torch._inductor.metrics.generated_kernel_count)
    """
    output = run_python(code, TORCHINDUCTOR_FORCE_DISABLE_CACHES=1)
    assert output.splitlines() == ["False", "[1.0, 1.0]", "1"]


@pytest.mark.parametrize("device", ["cpu", "tpu"])
@pytest.mark.parametrize("embed_weights", [True, False])
def test_export_gives_stablehlo_that_computes_the_same(device, embed_weights):
    model, x, _ = TASKS["gpt"]()
    expected = model(x).detach()
    program = torch.export.export(model.to(device), (x.to(device),))
    exported = torchtpu.export(program, embed_weights=embed_weights)
    assert "stablehlo.dot_general" in str(exported)
    weights = [] if embed_weights else list(program.state_dict.values())
    with jax.enable_x64(True):
        (result,) = exported.call(*(t.detach().cpu().numpy() for t in (*weights, x)))
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_export_refuses_what_it_cannot_express():
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        torchtpu.export(torch.export.export(nn.Dropout(), (torch.ones(2),)))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        torchtpu.export(nn.Dropout())


def test_a_tpu_graph_goes_to_xla_although_inductor_is_named():
    x = torch.randn(4, 3)
    compiled = torch.compile(lambda x: x.sin().sum(1) * 2, backend="inductor")
    assert_same(compiled(x.to("tpu")), x.sin().sum(1) * 2)
    assert torch.tpu.stats().launches == 1


@pytest.mark.parametrize("module", ["torch._inductor", "torch._functorch.aot_autograd"])
def test_another_module_may_be_the_first_to_import_dynamo(module):
    assert run_python(f"import torch, torchtpu, {module}; print('imported')") == "imported"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layer", [nn.Conv2d(4, 4, 2), nn.GroupNorm(2, 4), nn.PixelShuffle(2)])
def test_strides_are_those_that_were_traced(layer, dynamic):
    def use_strides(x):
        y = layer.to(x.device)(x)
        flat = y.contiguous()
        read = flat.as_strided((2, 3), (5, 1)).clone()
        flat.as_strided((2, 2), (1, 3)).zero_()
        return flat, read, layer(x).contiguous(), layer(x).as_strided((2, 3), (5, 1))

    x = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        results = torch.compile(use_strides, dynamic=dynamic)(x.to("tpu"))
        assert_same(results, use_strides(x), rtol=1e-4, atol=1e-5)
    assert results[0].is_contiguous() and results[2].is_contiguous()


def test_a_layout_that_tracing_gets_wrong_changes_no_result(monkeypatch):
    def flattened(x, weight):
        y = F.conv2d(x, weight).contiguous()
        return y.as_strided([y.numel()], [1]) + 0

    monkeypatch.setattr(fake_layouts, "_is_asking_pytorch", mock.Mock(get=lambda: True))
    x = torch.randn(2, 3, 7, 4).contiguous(memory_format=torch.channels_last)
    assert_compiles_right(flattened, x, torch.randn(5, 3, 2, 2), launches=None)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: x * torch.empty_like(x).exponential_(),
        lambda x: torch._standard_gamma(x.exp()),
    ],
)
def test_equal_random_calls_draw_apart_when_gradients_are_needed(draw):
    x = torch.randn(1, 2, 8, 8, device="tpu", requires_grad=True)
    first, second = torch.compile(lambda x: (draw(x) + 1, draw(x) + 1))(x)
    assert not torch.equal(first, second)


def test_cpu_tensors_are_written_into_a_slice_and_read_from_one():
    def write(y):
        y[:2] = torch.tensor([4.0, 5.0])
        on_host = torch.zeros(3)
        on_host[1:] = y[1:3]
        y[3:].copy_(on_host[2:] + 1)
        return on_host

    assert_compiles_right(write, torch.arange(4.0), launches=None)


def test_an_op_may_run_between_graphs_in_code_that_dynamo_has_rewritten():
    def select(x, mask):
        return (x + 1)[mask, :] + 1

    inputs = torch.randn(2, 3, 4), torch.rand(2, 3) > 0.5
    assert_same(torch.compile(select)(*to("tpu", inputs)), select(*inputs))
