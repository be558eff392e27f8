import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@functools.lru_cache(maxsize=2)
def load(name, device, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, device_map=device, dtype=dtype)


def generate(name, device, dtype=torch.float32, tokens=6):
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    model = load(name, device, dtype)
    return model.generate(**prompt.to(device), max_new_tokens=tokens, do_sample=False)[0].tolist()


@pytest.mark.parametrize("name", [SMOL, GPT2], scope="module")
def test_greedy_tokens_are_the_cpus(name, mode):
    expected = generate(name, "cpu")
    assert generate(name, "tpu") == expected
    assert torch.tpu.stats()["host_fallbacks"] == {}


def test_smollm2_runs_in_bfloat16(mode):
    tokens = generate(SMOL, "tpu", torch.bfloat16, tokens=2)
    assert AutoTokenizer.from_pretrained(SMOL).decode(tokens) == "The capital of France is Paris."
