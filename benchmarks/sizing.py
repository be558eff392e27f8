"""python -m benchmarks.sizing: size large models for a chip, and say what that cost."""

import resource
import time

import torch
from transformers import (
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    Gemma2Config,
    GptOssConfig,
    Mxfp4Config,
    Qwen3_5TextConfig,
    Qwen3MoeConfig,
    StaticCache,
)
from transformers.quantizers import AutoHfQuantizer

import torchtpu

TOKENS, CACHE = 2048, 4096


def without_weights(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
    print(f"{config.model_type}: {model.num_parameters() / 1e9:.1f} billion parameters")
    return model, ids


def report(name, step, chip="v6e"):
    start = time.perf_counter()
    print(name, torchtpu.estimate(step, chip=chip), sep="\n")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"It took {time.perf_counter() - start:.0f} s and {peak:.1f} GB.\n", flush=True)


def gemma():
    sizes = {"hidden_size": 3584, "intermediate_size": 14336, "num_hidden_layers": 42}
    model, ids = without_weights(
        Gemma2Config(num_attention_heads=16, num_key_value_heads=8, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    report("Prefill", torch.no_grad()(lambda: model(ids)))
    report("Training", train)


@torch.no_grad()
def qwen():
    model, ids = without_weights(Qwen3_5TextConfig())  # The defaults are those of the 9B model.

    def generate(*prompts):
        cache = StaticCache(model.config, max_cache_len=CACHE)
        for prompt in prompts:
            model(prompt, cache=cache, logits_to_keep=1)

    report("Prefill", lambda: generate(ids))
    report("Decode", lambda: generate(ids[:, :1], ids[:, :1]))  # The first token makes the cache.


@torch.no_grad()
def packed(config, quantization):
    """As `from_pretrained` prepares a model for its file."""
    model, ids = without_weights(config)
    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
    quantizer.validate_environment(device_map={"": "tpu"})
    quantizer.preprocess_model(model)
    quantizer.postprocess_model(model)

    def prefill():
        model(ids, cache=StaticCache(model.config, max_cache_len=CACHE), logits_to_keep=1)

    for chip in ("v5e", "v6e"):
        report(f"Prefill on {chip}", prefill, chip)


gemma()
qwen()
packed(GptOssConfig(num_hidden_layers=24, num_local_experts=32), Mxfp4Config())
sizes = {"num_hidden_layers": 48, "head_dim": 128}
packed(Qwen3MoeConfig(**sizes), FineGrainedFP8Config(modules_to_not_convert=["lm_head"]))
