"""Users' kernels: their values on the stand-in, and Mosaic's verdict for v6e."""

import importlib
import json
import math

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torchtpu
import torchtpu.pallas as tp
from sweeps.padded import poisoned
from sweeps.tpu import launches_of, text_of
from tests.helpers import assert_same, compiles_of, run_python, to, warm_up


def doubling(x, block=(128, 128)):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    spec = pl.BlockSpec(block, lambda i: (i, 0))
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        body, result, grid=(len(x) // block[0],), in_specs=[spec], out_specs=spec
    )(x)


@tp.custom_jax_kernel
def several(pair, *, power, scale=None):
    x, y = pair["x"], pair["y"]
    return {"sum": jnp.sin(x) ** power + y * (scale or 1), "best": x.argmax()}, y.sum()


def several_in_torch(pair, *, power, scale=None):
    x, y = pair["x"], pair["y"]
    return {"sum": x.sin() ** power + y * (scale or 1), "best": x.argmax().int()}, y.sum()


def assert_goes_through_mosaic(work):
    assert any("tpu_custom_call" in text_of(each) for each in launches_of(work))


def test_every_spelling_has_the_same_functions():
    names = "torch_tpu.pallas", "torch.tpu.pallas", "torch_tpu._internal.pallas"
    for module in (*map(importlib.import_module, names), torch.tpu.pallas):
        assert (module.custom_jax_kernel, module.jax_op) == (tp.custom_jax_kernel, tp.jax_op)


@pytest.mark.parametrize("compiled", [False, True])
def test_views_pytrees_static_arguments_and_gradients(mode, compiled):
    def run(function, x, y):
        x.requires_grad_(), y.requires_grad_()
        results = [function({"x": x.T[1:], "y": y}, power=p, scale=0.5) for p in (2, 3)]
        loss = sum(found["sum"].square().sum() + total for found, total in results)
        return results, torch.autograd.grad(loss, (x, y))

    inputs = torch.randn(3, 5), torch.randn(3)
    torch.compiler.reset()
    function = torch.compile(several, fullgraph=True) if compiled else several
    assert_same(run(function, *to("tpu", inputs)), run(several_in_torch, *inputs))


def test_compiled_code_tells_kernels_apart():
    kernels = [tp.custom_jax_kernel(lambda x, n=n: x * n) for n in range(10)]
    apply, x = torch.compile(lambda kernel, x: kernel(x), fullgraph=True), torch.ones(()).to("tpu")
    assert [apply(kernel, x).item() for kernel in kernels[:3]] == [0, 1, 2]
    assert [torch.compile(kernel, fullgraph=True)(x).item() for kernel in kernels] == [*range(10)]


def test_wide_and_complex_tensors_keep_their_precision_and_convention():
    square = tp.custom_jax_kernel(lambda x: x * x)
    assert square(torch.tensor([2**31 + 1]).to("tpu")).item() == (2**31 + 1) ** 2
    z = torch.randn(3, dtype=torch.complex128).to("tpu").requires_grad_()
    assert torch.autograd.gradcheck(square, z)


def test_a_kernel_is_one_node_that_fuses_with_its_neighbours(fused):
    kernel, x = tp.custom_jax_kernel(doubling), torch.ones(256, 128).to("tpu")
    warm_up(step := lambda: (kernel(x + 1) - 1).cpu())
    assert_same(step(), torch.full((256, 128), 3.0))
    assert (torch.tpu.stats().ops, torch.tpu.stats().launches) == (3, 1)
    assert_goes_through_mosaic(step)
    compiled = torch.compile(lambda x: kernel(x + 1) - 1, fullgraph=True)
    assert len(launches_of(lambda: compiled(x).cpu())) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pallas_kernel_needs_custom_vjp_for_its_gradient(compiled):
    differentiable = jax.custom_vjp(lambda x: doubling(x))
    differentiable.defvjp(lambda x: (doubling(x), None), lambda _, grad: (doubling(grad) + 1,))
    x = torch.randn(256, 128).to("tpu").requires_grad_()
    torch.compiler.reset()
    kernels = [tp.custom_jax_kernel(function) for function in (differentiable, doubling)]
    good, bad = (torch.compile(k, fullgraph=True) if compiled else k for k in kernels)
    assert_goes_through_mosaic(lambda: good(x).sum().backward())
    assert_same(x.grad, torch.full((256, 128), 3.0))
    loss = bad(x).sum()
    with pytest.raises(RuntimeError, match=r"doubling has no derivative.*custom_vjp"):
        loss.backward()


def test_a_kernel_with_a_tpus_own_primitives_runs(mode):
    @tp.custom_jax_kernel
    def shifted(x):
        def body(x_ref, out_ref, scratch, semaphore):
            pltpu.prng_seed(0)
            pltpu.async_copy(x_ref, scratch, semaphore).wait()
            out_ref[...] = pltpu.roll(scratch[...], 1, 1)

        scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
        options = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)], "scratch_shapes": scratch}
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)

    x = torch.randn(8, 128)
    assert_same(shifted(x.to("tpu")), x.roll(1, 1))
    assert_goes_through_mosaic(lambda: shifted(x.to("tpu")).cpu())


@pytest.mark.parametrize("how", ["plain", "compiled", "with gradients"])
def test_an_in_place_kernel_writes_through_views(mode, how):
    add = tp.custom_jax_kernel(lambda y, x: (x + y * y, x.sum()), inplace_argnums=1)
    torch.compiler.reset()
    add = torch.compile(add, fullgraph=True) if how == "compiled" else add
    base, y = torch.ones(2, 3).to("tpu"), torch.full((2,), 3.0).to("tpu")
    before, view = base.clone(), base[:, 1]
    result, total = add(y.requires_grad_(how == "with gradients"), view)
    assert result is view and base._version > 0
    assert (base.tolist(), total.item(), before.sum().item()) == ([[1, 10, 1]] * 2, 2, 6)
    if y.requires_grad:
        assert torch.autograd.grad(base.sum(), y)[0].tolist() == [6, 6]


def test_an_in_place_kernel_reuses_its_buffer():
    bump, x = tp.custom_jax_kernel(lambda x: x + 1, inplace_argnums=0), torch.ones(9).to("tpu")
    assert [each.interface.donated for each in launches_of(lambda: bump(x))] == [(0,)]


def test_an_edit_never_gets_a_stale_program(tmp_path):
    code = """
        import jax, numpy as np, torch, torchtpu.pallas as tp
        from jax.experimental import pallas as pl
        table = np.ones((2, 4000), np.float32)
        table[1, 2000] = {value}
        def copy(x_ref, out_ref):
            out_ref[...] = x_ref[...]
        def rows(x):
            spec = pl.BlockSpec((1, 4000), lambda i: ({row}, 0))
            result = jax.ShapeDtypeStruct((1, 4000), x.dtype)
            return pl.pallas_call(copy, result, grid=(1,), in_specs=[spec])(x * table)
        y = tp.custom_jax_kernel(rows)(torch.ones(2, 4000).to("tpu"))
        print(y.cpu().max().item(), torch.tpu.stats().disk_hits)
    """
    edits = [(5, 1), (5, 1), (7, 1), (7, 0)]
    outputs = [
        run_python(code.format(value=v, row=r), TORCH_TPU_CACHE_DIR=tmp_path) for v, r in edits
    ]
    assert outputs == ["5.0 0", "5.0 1", "7.0 0", "1.0 0"]


def test_jax_op_is_a_custom_op_with_static_arguments():
    @tp.jax_op("torchtpu_tests::scaled", donate_argnums=(0,))
    def scaled(
        x: jax.Array, power: int, bias: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return x * float(2**power) + (0 if bias is None else bias), x.sum()

    scaled.register_autograd(lambda _, grad, __: (grad * 5, None), setup_context=lambda **_: None)
    for function in (
        torch.ops.torchtpu_tests.scaled,
        torch.compile(lambda *a: scaled(*a), fullgraph=True),
    ):
        x = torch.ones(3).to("tpu").requires_grad_()
        y, total = function(x, 3)
        y.sum().backward()
        assert (y.tolist(), total.item(), x.grad.tolist()) == ([8] * 3, 3, [5] * 3)


@tp.jax_op("torchtpu_tests::written", donate_argnums=1)
def written(row: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
    return row.sum(), cache.at[0].add(row)


def test_jax_op_is_part_of_a_graphs_one_program():
    step = torch.compile(lambda row, cache: written(row.sin(), cache)[1].cos(), fullgraph=True)
    row, cache = torch.randn(4), torch.randn(300, 4)
    given = to("tpu", (row, cache))
    step(*given).cpu()
    torch.tpu.reset_stats()
    assert_same(step(*given), torch.cat([cache[:1] + row.sin(), cache[1:]]).cos())
    assert torch.tpu.stats().launches == 1


def test_a_donated_argument_gives_its_memory_to_a_result(mode):
    row, cache = torch.ones(256).to("tpu"), torch.ones(4096, 256).to("tpu") * 2
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_stats()["active_bytes.all.current"]
    for _ in range(3):
        cache.copy_(written(row, cache)[1])
    total, newer = written(row, cache)
    assert (total.item(), newer[:2, 0].tolist()) == (256, [6, 2])
    assert torch.tpu.memory_stats()["active_bytes.all.peak"] - before < cache.nbytes / 2
    for read in (cache.cpu, lambda: (cache + 1).cpu()):
        with pytest.raises(RuntimeError, match="donated to torchtpu_tests::written"):
            read()


def test_what_others_still_need_is_not_donated():
    cache = torch.ones(6, 4).to("tpu")
    assert written(cache[0].clone(), cache[:3])[1][0, 0].item() == 2
    assert written(cache[0], cache)[1][0, 0].item() == 2
    assert written(cache[0].clone().requires_grad_(), cache)[1][0, 0].item() == 2
    assert cache.sum().item() == 24


def test_each_error_names_the_kernel_and_its_cause():
    kernel, x = tp.custom_jax_kernel(doubling), torch.ones(12, 128).to("tpu")
    with pytest.raises(RuntimeError, match="doubling takes tpu tensors, but got one on cpu"):
        kernel(x.cpu())
    with pytest.raises(TypeError, match="doubling got a ndarray"):
        kernel(x.cpu().numpy())
    with pytest.raises(RuntimeError, match=r"(?s)<lambda> cannot be traced.*boolean conversion"):
        tp.custom_jax_kernel(lambda x: x if x.sum() > 0 else -x)(x)
    with pytest.raises(TypeError, match="sum must first return the new values"):
        tp.custom_jax_kernel(jnp.sum, inplace_argnums=0)(x)
    assert_same(kernel(x, (3, 128)), x * 2)  # The interpreter takes a block that Mosaic does not.
    with pytest.raises(RuntimeError, match=r"refuses doubling.*divisible by 8"):
        torchtpu.estimate(kernel, x, (3, 128))


def test_a_kernel_that_no_interpreter_runs_can_still_be_lowered():
    def body(x_ref, bits_ref, out_ref):
        out_ref[...] = pltpu.stochastic_round(x_ref[...], bits_ref[...], target_dtype=jnp.bfloat16)

    @tp.custom_jax_kernel
    def rounding(x, bits):
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, jnp.bfloat16))(x, bits)

    given = to("tpu", (torch.ones(16, 128), torch.ones(16, 128, dtype=torch.uint32)))
    assert torchtpu.estimate(rounding, *given).fits
    with pytest.raises(RuntimeError, match="needs a TPU"):
        (rounding(*given) + 1).cpu()
    assert given[0].sum().item() == 16 * 128


def test_a_kernel_is_lowered_under_a_mesh_that_names_the_chip():
    chips = []

    @tp.custom_jax_kernel
    def asking(x):
        chips.append(jax.sharding.get_abstract_mesh().abstract_device)
        return -x

    torchtpu.estimate(asking, torch.ones(8).to("tpu"), chip="v5e")
    assert chips[-1].device_kind == "TPU v5 lite"


@pytest.mark.parametrize("implementation", [None, "mosaic"])
def test_a_tokamax_function(implementation, libtpu):
    import tokamax

    x, weights, sizes = torch.randn(256, 128), torch.randn(3, 128, 128), [100, 0, 156]
    inputs = to("tpu", (x, weights, torch.tensor(sizes, dtype=torch.int32)))
    kernel = tp.custom_jax_kernel(tokamax.ragged_dot)
    expected = torch.cat([rows @ w for rows, w in zip(x.split(sizes), weights, strict=True)])
    assert_same(kernel(*inputs, implementation=implementation), expected, rtol=1e-3, atol=1e-3)
    assert_goes_through_mosaic(lambda: kernel(*inputs, implementation=implementation))


HUB_KERNEL = """
import jax, torch
from jax.experimental import pallas as pl
from torch_tpu._internal.pallas import jax_op

def body(x_ref, out_ref):
    out_ref[...] = x_ref[...] * 3

@jax_op(f"{__name__.replace('.', '_')}::triple")
def triple(x: jax.Array) -> jax.Array:
    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

class layers:
    class Triple(torch.nn.Module):
        has_backward = False

        def forward(self, x):
            return triple(x)
"""


def test_hugging_faces_kernels_load_a_tpu_variant(tmp_path):
    import kernels

    (variant := tmp_path / "build" / "torch-tpu").mkdir(parents=True)
    (variant / "__init__.py").write_text(HUB_KERNEL)
    metadata = {"name": "triple", "id": "_triple_tpu", "version": 1, "license": "Apache-2.0"}
    metadata |= {"python-depends": [], "backend": {"type": "tpu"}}
    (variant / "metadata.json").write_text(json.dumps(metadata))
    x = torch.randn(8, 128).to("tpu")
    assert_same(kernels.get_local_kernel(tmp_path).triple(x), x * 3)

    @kernels.use_kernel_forward_from_hub("Triple")
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x

    repository = kernels.LocalLayerRepository(tmp_path, layer_name="Triple")
    with kernels.use_kernel_mapping({"Triple": {"tpu": repository}}):
        layer = kernels.kernelize(Layer(), mode=kernels.Mode.INFERENCE, device="tpu")
    assert_same(layer(x), x * 3)
    assert_goes_through_mosaic(lambda: layer(x))


@tp.custom_jax_kernel(padding=tp.Padding("bt_, _, bt -> b_, bt_", [0, 0, -math.inf], "sizes"))
def pooled(x, weight, scores, *, sizes):
    y = jnp.sin(x * weight)
    return y.sum(1) / sizes["t"], y * jax.nn.softmax(jnp.maximum(scores, -1e9))[..., None]


def pooled_in_torch(x, weight, scores):
    y = (x * weight).sin()
    return y.mean(1), y * scores.softmax(1)[..., None]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_kernel_that_accepts_padding_settles(is_compiled):
    def run(function, *inputs):
        results = function(*(x.requires_grad_() for x in inputs))
        return results, torch.autograd.grad(sum(y.square().sum() for y in results), inputs)

    def step(length):
        inputs = torch.randn(3, length, 4), torch.randn(4), torch.randn(3, length)
        assert_same(run(kernel, *to("tpu", inputs)), run(pooled_in_torch, *inputs))

    torch.compiler.reset()
    kernel = torch.compile(pooled, fullgraph=True) if is_compiled else pooled
    with poisoned():
        counts = [compiles_of(step, length) for length in (17, 25, 20, 29, 22, 31, 18)]
    assert counts[-3:] == [0, 0, 0]


def test_a_padded_kernel_gets_whole_blocks():
    kernel = tp.custom_jax_kernel(doubling, padding=tp.Padding("n_ -> n_", multiple_of=128))
    for rows in (1, 130):
        x = torch.randn(rows, 128)
        assert_same(kernel(x.to("tpu")), 2 * x)
    padded = torch.tpu.mark_dynamic(x.to("tpu"), 0, max=200)
    assert_goes_through_mosaic(lambda: assert_same(kernel(padded), 2 * x))


def test_a_padded_kernel_writes_only_real_elements():
    padding = tp.Padding("n, n -> n, ")
    kernel = tp.custom_jax_kernel(
        lambda x, y: (x + y + 1, y.sum()), inplace_argnums=0, padding=padding
    )
    whole, y = torch.zeros(9, device="tpu"), torch.arange(5.0)
    total = kernel(whole[2:7], torch.tpu.mark_dynamic(y.to("tpu"), 0, max=16))[1]
    assert (whole.tolist(), total.item()) == ([0, 0, 1, 2, 3, 4, 5, 0, 0], 10)


def test_a_padded_custom_op_is_given_its_sizes():
    @tp.jax_op("tests::padded_mean", padding=tp.Padding("n ->", sizes="sizes"))
    def mean(x: jax.Array, sizes: dict) -> jax.Array:
        return x.sum() / sizes["n"]

    assert mean(torch.tpu.mark_dynamic(torch.arange(5.0).to("tpu"), 0, max=16)).item() == 2


def test_an_edit_of_a_padded_kernel_is_never_stale(tmp_path):
    code = """
        import torch, torchtpu.pallas as tp
        kernel = tp.custom_jax_kernel(
            lambda x: x * ({} if len(x) == 16 else 1), padding=tp.Padding("n -> n")
        )
        y = kernel(torch.tpu.mark_dynamic(torch.ones(5).to("tpu"), 0, max=16))
        print(y.tolist()[0], torch.tpu.stats().compiles)
    """
    runs = [run_python(code.format(n), TORCH_TPU_CACHE_DIR=tmp_path).split() for n in (2, 2, 3)]
    assert [value for value, _ in runs] == ["2.0", "2.0", "3.0"] and runs[1][1] == "0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ab, a"], "cannot read dims.*Write a word"),
        (["ab, a -> ac"], "no tensor has the letter c"),
        (["ab, a -> ab", [0]], "one for each of its 2 tensors"),
        (["ab, a -> ab", 0, "sizes"], "no keyword argument 'sizes'"),
        (["ab, a -> ab", 0, None, 0], "Pass a positive int"),
        (["ab -> ab"], r"got tensors of shapes \[\[3, 3\], \[2\]\]"),
        (["ab, a -> ab"], "a has the sizes 3 and 2"),
        (["ab, _ -> a"], "returns the shapes"),
        (["ab, _ -> ba"], "returns the shapes"),
        (["ab, _ -> a_"], "_ only where its size is fixed"),
    ],
)
def test_a_bad_padding_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernel = tp.custom_jax_kernel(lambda x, y: x + y.sum(), padding=tp.Padding(*arguments))
        kernel(torch.ones(3, 3, device="tpu"), torch.ones(2, device="tpu"))
