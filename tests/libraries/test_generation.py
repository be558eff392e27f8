import functools

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    CompileConfig,
    LlamaConfig,
    StaticCache,
)

from sweeps.padded import poisoned
from tests.helpers import forget_programs_in_memory, on_both, to, warm_up
from tests.libraries.tiny import language_model, sequences
from torchtpu.graph.executable import Executable

pytestmark = pytest.mark.slow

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


class Collector:
    """A streamer that keeps the tokens, and the number of compiles before each."""

    def __init__(self):
        self.tokens, self.compiles = [], []

    def put(self, tokens):
        self.tokens.append(tokens.reshape(len(tokens), -1))
        self.compiles.append(torch.tpu.stats().compiles)

    def end(self):
        self.tokens = torch.cat(self.tokens, 1).tolist()


def padded_batch():
    ids = sequences(2, 5)
    ids[1, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"repetition_penalty": 1.5}, {"do_sample": True, "top_k": 1}],
    ids=str,
)
def test_a_padded_batch_gives_the_cpus_tokens(options, fused):
    expected, actual = (
        model.generate(**to(model.device, padded_batch()), max_new_tokens=6, **options).tolist()
        for model in on_both(language_model())
    )
    assert actual == expected


def test_sampling_follows_the_seed():
    model, batch = language_model().to("tpu"), to("tpu", padded_batch())

    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(**batch, max_new_tokens=4, do_sample=True, top_p=0.9).tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("how", ["strict", "replayed", "compiled"])
def test_a_static_cache_streams_and_compiles_nothing_after_its_first_tokens(how):
    """The inputs stay on the host, where Transformers then keeps the sequence that grows."""
    original, model = on_both(language_model())
    options = {"max_new_tokens": 12, "cache_implementation": "static"}
    expected = original.generate(**padded_batch(), **options).tolist()
    options |= {"streamer": (streamer := Collector()), "disable_compile": how == "strict"}
    options |= {"compile_config": CompileConfig()} if how == "compiled" else {}
    model.generate(**padded_batch(), **options)
    assert streamer.tokens == expected
    assert hasattr(model, "_compiled_call") == (how == "compiled")
    settled = 3 if how == "replayed" else 2  # The prompt comes first.
    assert len(set(streamer.compiles[settled:])) == 1


@pytest.mark.parametrize("how", ["strict", "fused"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_sequence_that_grows_compiles_only_on_entering_a_bucket(how, cache):
    original, model = on_both(language_model())
    options = {"max_new_tokens": 56, "cache_implementation": cache}
    expected = original.generate(**padded_batch(), **options).tolist()
    with torch.tpu.set_eager_mode(how), poisoned():
        model.generate(**to("tpu", padded_batch()), streamer=(streamer := Collector()), **options)
    assert streamer.tokens == expected
    prompt = 5
    assert streamer.compiles[22 - prompt] == streamer.compiles[31 - prompt]
    assert streamer.compiles[38 - prompt] == streamer.compiles[-2]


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
    torch.tpu.synchronize()

    needed, original = [], Executable.__init__

    def record(executable, *arguments):
        original(executable, *arguments)
        needed.append(executable.working_bytes)

    monkeypatch.setattr(Executable, "__init__", record)
    forget_programs_in_memory()
    forward = torch.compile(model, fullgraph=True) if how == "compiled" else model
    with torch.tpu.set_eager_mode("fused" if how == "fused" else "strict"):
        warm_up(lambda: forward(token, cache=cache).logits.cpu())
    smallest_weight, one_cache = width * width * 4, length * width * 4
    assert max(needed) < min(smallest_weight, one_cache) / 2
