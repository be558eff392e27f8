"""Quantized checkpoints beside the CPU's model on the weights that their libraries unpack."""

import gc
from unittest import mock

import pytest
import torch
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from transformers.distributed import DistributedConfig
from transformers.quantizers.auto import get_hf_quantizer

from benchmarks.server import serving
from tests.helpers import assert_same
from tests.libraries import checkpoints
from tests.libraries.test_serving import greedy, letters
from tests.libraries.tiny import language_model, losses_of, sequences, trainer_for
from torchtpu.capture.recording import Recording

pytestmark = pytest.mark.slow

CASES = [
    ("fp8", "qwen3"),
    ("fp8", "qwen3_moe"),
    ("mxfp4", "gpt_oss"),
    ("w4a16", "qwen3"),
    ("w4a16", "qwen3_moe"),
    ("w4a16 with zeros", "qwen3"),
    ("w8a16 by row", "qwen3_moe"),
    ("fp8 with static scales", "qwen3"),
    ("fp8 by row", "qwen3_moe"),
    ("fp8 by matrix", "qwen3_moe"),
    ("fp8 by block", "qwen3"),
]
EXPERTS = [CASES[1], CASES[2], CASES[4], CASES[8]]
load = AutoModelForCausalLM.from_pretrained


def unpacked(folder):
    model = load(folder, device_map="cpu")
    with torch.no_grad():
        model(sequences(1))  # compressed-tensors unpacks at the first call.
    return model


def bytes_in_use():
    gc.collect()
    torch.tpu.synchronize()
    return torch.tpu.memory_allocated()


@pytest.mark.parametrize(("form", "kind"), CASES)
def test_it_stays_small_and_generates_alike(form, kind, tmp_path):
    folder, prompt, before = checkpoints.write(tmp_path, form, kind), sequences(2), bytes_in_use()
    model, expected = load(folder, device_map="tpu"), unpacked(folder)
    with torch.no_grad():
        assert_same(model(prompt.to("tpu")).logits, expected(prompt).logits, rtol=1e-3, atol=1e-3)
    assert bytes_in_use() - before < 1.15 * (folder / "model.safetensors").stat().st_size
    replayed = mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay)
    with torch.tpu.set_eager_mode("fused"), replayed as replay:
        tokens = model.generate(prompt.to("tpu"), max_new_tokens=10)
    assert replay.called
    assert_same(tokens, expected.generate(prompt, max_new_tokens=10))


@pytest.mark.parametrize(("form", "kind"), EXPERTS)
def test_it_is_served_and_saved_as_it_came(form, kind, tmp_path):
    folder, prompt = checkpoints.write(tmp_path / "given", form, kind), sequences(1)
    model = load(folder, device_map="auto")
    assert model.device.type == "tpu"
    config = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    (answer,) = model.generate_batch(prompt.tolist(), config).values()
    expected = unpacked(folder).generate(prompt, max_new_tokens=5)
    assert answer.generated_tokens == expected[0, -5:].tolist()
    model.save_pretrained(tmp_path / "saved")
    given, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("given", "saved"))
    assert given.keys() == saved.keys()
    assert all(
        torch.equal(x.view(torch.uint8), saved[n].view(torch.uint8)) for n, x in given.items()
    )


@pytest.mark.parametrize(("form", "kind"), EXPERTS)
def test_a_running_engine_holds_little_more_than_the_file_and_its_pool(form, kind, tmp_path):
    """The pool is small, since the page tables of a default one outweigh so tiny a model."""
    folder, before = checkpoints.write(tmp_path, form, kind), bytes_in_use()
    batching = ContinuousBatchingConfig(page_size=4, max_batch_tokens=8, num_blocks=20)
    with load(folder, device_map="tpu").continuous_batching_context_manager(
        greedy(), continuous_batching_config=batching
    ) as manager:
        manager.add_request(sequences(1)[0].tolist())
        assert len(manager.get_result(timeout=120).generated_tokens) == 6
        held = bytes_in_use() - before - manager.batch_processor.cache.pages.nbytes
    assert 0.95 < held / (folder / "model.safetensors").stat().st_size < 1.15


@pytest.mark.parametrize(("form", "kind"), EXPERTS)
def test_the_server_keeps_it_packed(form, kind, tmp_path):
    folder, tokenizer = checkpoints.write(tmp_path, form, kind), letters()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    prompt = torch.tensor([tokenizer("a b c").input_ids])
    expected = unpacked(folder).generate(prompt, max_new_tokens=4)[0, -4:]
    with serving(str(folder), "--device", "tpu", "--cb-max-batch-tokens", "16") as server:
        # Its parser for Qwen repeats a prompt that lacks Qwen's markers.
        assert server.chat("a b c", 4)[0].removeprefix("a b c") == tokenizer.decode(expected)
        assert server.programs("compile .*packed_matmul")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "form", ["fp8", "w4a16", "w4a16 with zeros", "w8a16 by row", "fp8 by block"]
)
def test_unpacking_is_exact(form, dtype, tmp_path):
    folder = checkpoints.write(tmp_path, form, "qwen3", dtype)
    ours, theirs = (
        x.model.layers[0].mlp.up_proj for x in (load(folder, device_map="tpu"), unpacked(folder))
    )
    assert torch.equal(ours(torch.eye(128, dtype=dtype, device="tpu")).cpu(), theirs.weight.T)


@pytest.mark.parametrize(("form", "kind"), EXPERTS)
def test_gradients_pass_through(form, kind, tmp_path):
    def gradient(model):
        ids = sequences(2).to(model.device)
        return torch.autograd.grad(model(ids, labels=ids).loss, model.model.embed_tokens.weight)

    folder = checkpoints.write(tmp_path, form, kind)
    ours, theirs = load(folder, device_map="tpu"), unpacked(folder)
    assert_same(gradient(ours), gradient(theirs), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_it_compiles_and_says_where_it_runs(tmp_path):
    model = load(checkpoints.write(tmp_path, "w4a16", "qwen3_moe"), device_map="tpu")
    ids = sequences(2).to("tpu")
    compiled = torch.compile(model, fullgraph=True)(ids, use_cache=False).logits
    assert_same(compiled, model(ids).logits.cpu(), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="run only on tpu"):
        model.cpu()(ids.cpu())


@torch.no_grad()
def test_an_fp8_step_does_not_look_for_a_gpu(tmp_path):
    model = load(checkpoints.write(tmp_path, "fp8", "qwen3_moe"), device_map="tpu")
    with mock.patch("transformers.integrations.finegrained_fp8.is_deepgemm_loadable") as search:
        search.return_value = False
        model(sequences(1).to("tpu"))
    search.assert_not_called()


@torch.no_grad()
@pytest.mark.parametrize("form", ["w4a16 with zeros", "fp8 by block"])
def test_experts_with_zero_points_or_blocks(form, tmp_path):
    """Transformers cannot load these on the CPU, so the format's library unpacks the file."""
    folder, ids = checkpoints.write(tmp_path, form, "qwen3_moe"), sequences(2)
    logits = load(folder, device_map="tpu")(ids.to("tpu")).logits.cpu()
    config, tensors = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    scheme = QuantizationScheme(**vars(config).pop("quantization_config")["config_groups"]["all"])
    library = FloatQuantizationCompressor if "fp8" in form else PackedQuantizationCompressor
    for layer in [name.removesuffix("weight_scale") for name in tensors if "_scale" in name]:
        parts = {n.removeprefix(layer): tensors.pop(n) for n in [*tensors] if n.startswith(layer)}
        tensors[f"{layer}weight"] = library.decompress(parts, scheme)["weight"]
    config.save_pretrained(plain := tmp_path / "plain")
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    assert_same(logits.to("tpu"), load(plain, device_map="cpu")(ids).logits, rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("experts", ["batched_mm", "eager"])
def test_the_other_forms_of_fp8_experts(experts, tmp_path):
    folder, ids = checkpoints.write(tmp_path, "fp8", "qwen3_moe"), sequences(2)
    model = load(folder, device_map="tpu", experts_implementation=experts)
    assert_same(model(ids.to("tpu")).logits, unpacked(folder)(ids).logits, rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(("form", "kind"), EXPERTS)
def test_a_model_that_does_not_fit_is_offloaded(form, kind, tmp_path):
    folder, ids = checkpoints.write(tmp_path, form, kind), sequences(2)
    room = {0: (folder / "model.safetensors").stat().st_size * 9 // 10, "cpu": "1GB"}
    model = load(folder, device_map="auto", max_memory=room)
    assert "cpu" in model.hf_device_map.values()
    assert_same(model(ids.to("tpu")).logits, unpacked(folder)(ids).logits, rtol=1e-3, atol=1e-3)


def test_weights_that_will_be_sharded_are_unpacked(tmp_path):
    config = AutoConfig.from_pretrained(checkpoints.write(tmp_path, "mxfp4", "gpt_oss"))
    config.distributed_config = DistributedConfig(tp_size=2)
    quantizer, *_ = get_hf_quantizer(config, None, {"": "tpu"}, True, {})
    assert quantizer.quantization_config.dequantize


def test_lora_trains_on_packed_weights(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = load(checkpoints.write(tmp_path, "w4a16", "qwen3"), device_map="tpu")
    model, ids = get_peft_model(model, LoraConfig()), sequences(2).to("tpu")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(4):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize("form", ["fp8", "fp8 by row", "w4a16"])
def test_a_merge_into_quantized_weights_is_refused_and_changes_nothing(form, is_safe, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = load(checkpoints.write(tmp_path, form, "qwen3"), device_map="tpu")
    model, ids = get_peft_model(model, LoraConfig(init_lora_weights=False)), sequences(2).to("tpu")
    before = model(ids).logits
    with pytest.raises((RuntimeError, AttributeError), match=r"(?i)float8|dequantize=True"):
        model.merge_adapter(safe_merge=is_safe)
    assert torch.equal(model(ids).logits, before)


@torch.no_grad()
@pytest.mark.parametrize("form", ["fp8 dynamic", "fp8 static"])
def test_compressed_tensors_rounds_its_activations(form, tmp_path):
    """One layer, since a later one would round small differences to other codes."""
    folder, x = checkpoints.write(tmp_path, form, "qwen3"), torch.randn(2, 5, 128)
    model = load(folder, device_map="tpu")
    ours, theirs = (each.model.layers[0].mlp.up_proj for each in (model, unpacked(folder)))
    assert_same(ours(x.to("tpu")), theirs(x), rtol=1e-4, atol=1e-4)
    replayed = mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay)
    with torch.tpu.set_eager_mode("fused"), replayed as replay:
        model.generate(sequences(1).to("tpu"), max_new_tokens=10, min_new_tokens=10)
    assert replay.called and ours.weight.itemsize == 1


def test_qlora_trains_as_on_the_cpu_and_resumes(tmp_path):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import BitsAndBytesConfig

    language_model(**checkpoints.WIDE, initializer_range=0.05).save_pretrained(tmp_path / "base")

    def trainer(device):
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = load(tmp_path / "base", device_map=device, quantization_config=config)
        model = prepare_model_for_kbit_training(model)
        torch.manual_seed(0)
        saving = {"save_strategy": "steps", "save_steps": 2, "use_cpu": device == "cpu"}
        return trainer_for(get_peft_model(model, LoraConfig()), tmp_path / device, **saving)

    whole = losses_of(trainer("tpu"))
    assert whole == pytest.approx(losses_of(trainer("cpu")), rel=1e-2)
    resumed = losses_of(trainer("tpu"), resume_from_checkpoint=tmp_path / "tpu" / "checkpoint-2")
    assert resumed == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("method", ["Shira", "Frod"])
def test_adapters_with_sparse_tensors(method):
    import peft

    config = getattr(peft, f"{method}Config")(
        target_modules=["q_proj"], **{"r": 2} if method == "Shira" else {}
    )
    model, ids = peft.get_peft_model(language_model(), config), sequences(2)

    def gradients(model, ids):
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.autograd.grad(model(ids, labels=ids).loss, trained)

    expected = gradients(model, ids)
    assert_same(gradients(model.to("tpu"), ids.to("tpu")), expected, rtol=1e-3, atol=1e-4)
