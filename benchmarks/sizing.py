"""python -m benchmarks.sizing: size a 9B-parameter model for a chip, and say what that cost."""

import resource
import time

import torch
from transformers import AutoModelForCausalLM, Gemma2Config

import torchtpu


def main():
    start = time.perf_counter()
    config = Gemma2Config(  # Gemma 2 9B
        hidden_size=3584,
        intermediate_size=14336,
        num_hidden_layers=42,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, 2048, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    print(f"{model.num_parameters() / 1e9:.1f} billion parameters")
    for name, step in (("Prefill", torch.no_grad()(lambda: model(ids))), ("Training", train)):
        print(name, torchtpu.estimate(step, chip="v6e"), sep="\n")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"It took {time.perf_counter() - start:.0f} s and {peak:.1f} GB.\n", flush=True)
        start = time.perf_counter()


main()
