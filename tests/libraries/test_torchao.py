"""torchao's recipes, on the device and on the CPU."""

import copy
import gc

import pytest
import torch
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import qat, quantize_

from tests.helpers import assert_same, on_both
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow

INFERENCE = {
    "int8 weights": quantization.Int8WeightOnlyConfig,
    "float8 weights": quantization.Float8WeightOnlyConfig,
    "int8 weights and activations": quantization.Int8DynamicActivationInt8WeightConfig,
}
FORMS = ["quantized there", "moved", "compiled"]


def layers():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 32))


def losses_of(model, batches, compiles=False):
    device = next(model.parameters()).device
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    forward = torch.compile(model, fullgraph=True) if compiles else model
    for batch in batches.to(device):
        losses.append((forward(batch) - batch[:, :32]).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def assert_trains_alike(prepare, compiles):
    expected, actual = on_both(layers())
    prepare(expected), prepare(actual)
    batches = torch.randn(1, 32, 64).expand(4, -1, -1)
    wanted = losses_of(expected, batches)
    assert wanted[-1] < 0.9 * wanted[0]
    assert_same(losses_of(actual, batches, compiles), wanted, rtol=5e-3, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_float8_training(recipe, compiles):
    config = Float8LinearConfig.from_recipe_name(recipe)
    assert_trains_alike(lambda model: convert_to_float8_training(model, config=config), compiles)


@pytest.mark.parametrize("compiles", [False, True])
def test_quantization_aware_training(compiles):
    activations = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    config = qat.QATConfig(activation_config=activations, weight_config=weights, step="prepare")
    assert_trains_alike(lambda model: quantize_(model, config), compiles)


def quantized_on_both(name, form):
    expected, actual = on_both(language_model())
    quantize_(expected, INFERENCE[name]())
    if form == "moved":
        return expected, copy.deepcopy(expected).to("tpu")
    quantize_(actual, INFERENCE[name]())
    return expected, actual


@torch.no_grad()
@pytest.mark.parametrize("name", ["int8 weights", "float8 weights"])
@pytest.mark.parametrize("form", FORMS)
def test_inference_with_quantized_weights(name, form):
    expected, actual = quantized_on_both(name, form)
    run, tokens = torch.compile(actual) if form == "compiled" else actual, sequences(2)
    assert_same(run(tokens.to("tpu")).logits, expected(tokens).logits, rtol=1e-2, atol=5e-3)


@torch.no_grad()
@pytest.mark.parametrize("form", FORMS)
def test_inference_with_quantized_activations(form):
    """A row's extreme scales to 127.5, a tie that the last bit of the input decides. So layers
    are compared on equal inputs, and whole models by what quantization costs them."""
    expected, actual = quantized_on_both("int8 weights and activations", form)
    prepared = torch.compile if form == "compiled" else lambda module: module
    tokens = sequences(2)
    exact = language_model()(tokens).logits
    loss = (prepared(actual)(tokens.to("tpu")).logits.cpu() - exact).norm()
    assert loss == pytest.approx((expected(tokens).logits - exact).norm(), rel=0.25)
    for name, layer in expected.model.layers[0].named_modules():
        if isinstance(layer, torch.nn.Linear):
            twin = prepared(actual.model.layers[0].get_submodule(name))
            rows = torch.randn(2, 8, layer.in_features)
            assert_same(twin(rows.to("tpu")), layer(rows), rtol=1e-5, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("name", INFERENCE)
def test_weights_stay_narrow(name):
    def allocated():
        gc.collect()  # Or the models of earlier tests are freed between two readings.
        torch.tpu.synchronize()
        return torch.tpu.memory_allocated()

    start = allocated()
    model = torch.nn.Sequential(torch.nn.Linear(576, 1536, False, "tpu", torch.bfloat16))
    wide = allocated() - start
    quantize_(model, INFERENCE[name]())
    model(torch.ones(32, 576, dtype=torch.bfloat16, device="tpu")).cpu()
    assert 0.5 <= (allocated() - start) / wide < 0.52


@torch.no_grad()
@pytest.mark.parametrize("form", FORMS)
def test_int4_weights(form):
    model, x = layers().bfloat16(), torch.randn(2, 3, 64).bfloat16()
    ours = copy.deepcopy(model).to("cpu" if form == "moved" else "tpu")
    quantize_(ours, quantization.Int4WeightOnlyConfig(32))
    ours = ours.to("tpu")
    for layer, twin in zip(model[::2], ours[::2], strict=True):
        packed = twin.weight.qdata.cpu()
        levels = torch.stack([packed << 4 >> 4, packed >> 4], 2).flatten(1).float()
        steps, zeros = (
            part.cpu().T.float().repeat_interleave(32, 1)
            for part in (twin.weight.scale, twin.weight.zero_point)
        )
        assert ((levels * steps + zeros - layer.weight).abs() < 0.55 * steps).all()
        layer.weight.copy_(levels * steps + zeros)
    run = torch.compile(ours, fullgraph=True) if form == "compiled" else ours
    assert_same(run(x.to("tpu")), model(x), rtol=2e-2, atol=1e-2)


@torch.no_grad()
@pytest.mark.parametrize("granularity", [quantization.PerTensor(), quantization.PerRow()], ids=str)
@pytest.mark.parametrize("compiles", [False, True])
def test_float8_activations(granularity, compiles):
    expected, actual = on_both(layers().bfloat16())
    config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)
    quantize_(actual, config)
    x = torch.randn(16, 64).bfloat16()
    found = (torch.compile(actual) if compiles else actual)(x.to("tpu")).cpu()
    assert actual[0].weight.qdata.itemsize == 1
    assert 0.01 < (found - expected(x)).norm() / expected(x).norm() < 0.08


@torch.no_grad()
def test_nvfp4_weights():
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

    expected, actual = on_both(layers().bfloat16())
    for model in (expected, actual):
        quantize_(model, NVFP4WeightOnlyConfig())
    x = torch.randn(16, 64).bfloat16()
    assert_same(actual(x.to("tpu")), expected(x), rtol=2e-2, atol=1e-2)


def test_lora_on_nvfp4_weights_trains_as_on_the_cpu_and_resumes(tmp_path):
    """In a plain loop, since Transformers' `Trainer` refuses these weights on any device."""
    from peft import LoraConfig, get_peft_model
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
    from transformers import AutoModelForCausalLM, TorchAoConfig

    def start(device, spread):
        language_model(initializer_range=spread).bfloat16().save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map=device, quantization_config=TorchAoConfig(NVFP4WeightOnlyConfig())
        )
        model = get_peft_model(model, LoraConfig())
        return model, torch.optim.AdamW(model.parameters(), 1e-2)

    def two_steps(model, optimizer):
        ids, losses = sequences(4).to(model.device), []
        for _ in range(2):
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).tolist()

    ours, theirs = start("tpu", 0.1), start("cpu", 0.1)
    assert two_steps(*ours) == pytest.approx(two_steps(*theirs), rel=5e-3)
    torch.save([each.state_dict() for each in ours], tmp_path / "run.pt")
    resumed = start("tpu", 0.2)  # Other weights, so the packed ones must come from the file too.
    for each, state in zip(resumed, torch.load(tmp_path / "run.pt"), strict=True):
        each.load_state_dict(state)
    assert two_steps(*resumed) == two_steps(*ours) == pytest.approx(two_steps(*theirs), rel=5e-3)
