"""Loading and saving, and real weights."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import assert_same, on_both, to
from tests.libraries.tiny import language_model, sequences

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize("device_map", ["tpu", "auto", {"": torch.device("tpu", 0)}])
def test_a_model_is_saved_from_the_device_and_loaded_onto_it(device_map, tmp_path):
    original, model = on_both(language_model(tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    assert {parameter.device.type for parameter in loaded.parameters()} == {"tpu"}
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_layers_that_do_not_fit_are_offloaded(tmp_path):
    (original := language_model()).save_pretrained(tmp_path)
    limits = {0: original.get_memory_footprint() * 9 // 10, "cpu": "1GB"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory=limits)
    assert {*model.hf_device_map.values()} == {0, "cpu"}
    assert_same(model(sequences(2).to("tpu")).logits, original(sequences(2)).logits, **CLOSE)


def test_a_pipeline_takes_the_device():
    def run(device):
        pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2", device=device)
        assert pipeline.model.device.type == device
        return pipeline("The capital of France is", max_new_tokens=2, do_sample=False)

    assert run("tpu") == run("cpu")


def test_flan_t5_translates_as_on_the_cpu():
    name = "google/flan-t5-small"
    prompt = AutoTokenizer.from_pretrained(name)("translate to German: Hello", return_tensors="pt")
    expected, actual = (
        model.generate(**to(model.device, {**prompt}), max_new_tokens=3).tolist()
        for model in on_both(transformers.AutoModelForSeq2SeqLM.from_pretrained(name))
    )
    assert actual == expected


def test_whisper_hears_what_it_hears_on_the_cpu():
    name = "openai/whisper-tiny"
    tone = np.sin(np.linspace(0, 40, 16000) ** 2)
    audio = transformers.AutoProcessor.from_pretrained(name)(tone, sampling_rate=16000)
    features = torch.tensor(np.array(audio.input_features))
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = (
        model.generate(features.to(model.device), language="en", **options)
        for model in on_both(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name))
    )
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(actual.logits, expected.logits, rtol=1e-3, atol=1e-2)


def _picture():
    pixels = np.array(Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 50).convert("RGB"))
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1


@torch.no_grad()
def test_vit_gives_the_cpus_logits():
    name = "google/vit-base-patch16-224"
    original, model = on_both(transformers.AutoModelForImageClassification.from_pretrained(name))
    assert_same(model(_picture().to("tpu")).logits, original(_picture()).logits, **CLOSE)


@torch.no_grad()
def test_timms_resnet_gives_the_cpus_logits():
    timm = pytest.importorskip(
        "timm", reason="it needs a torchvision that was built for this torch"
    )
    original, model = on_both(timm.create_model("resnet18.a1_in1k", pretrained=True).eval())
    assert_same(model(_picture().to("tpu")), original(_picture()), **CLOSE)


def test_sentence_transformers_give_the_cpus_embeddings():
    def embed(device):
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        return model.encode(["A cat sat.", "Markets fell on Monday."], convert_to_tensor=True)

    embeddings = embed("tpu")
    assert embeddings.device.type == "tpu"
    assert_same(embeddings, embed("cpu"), **CLOSE)
