import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

from tests.helpers import warm_up
from torchtpu.eager import tiers
from torchtpu.graph.executable import Executable
from torchtpu.native import core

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


@pytest.mark.parametrize("how", ["strict", "fused", "compiled"])
@torch.no_grad()
def test_decoding_copies_neither_weights_nor_the_cache(how, monkeypatch):
    width, length = 256, 320
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=width,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = AutoModelForCausalLM.from_config(config).to("tpu")
    cache, token = StaticCache(config, max_cache_len=length), torch.ones(1, 1).long().to("tpu")
    model(token, cache=cache)

    needed, original = [], Executable.__init__

    def record(executable, *arguments):
        original(executable, *arguments)
        needed.append(executable.working_bytes)

    monkeypatch.setattr(Executable, "__init__", record)
    tiers.forget()
    core().forget_executables()
    forward = torch.compile(model, fullgraph=True) if how == "compiled" else model
    with torch.tpu.set_eager_mode("fused" if how == "fused" else "strict"):
        warm_up(lambda: forward(token, cache=cache).logits.cpu())
    smallest_weight, one_cache = width * width * 4, length * width * 4
    assert max(needed) < min(smallest_weight, one_cache) / 2
