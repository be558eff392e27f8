"""python -m benchmarks.hybrids: tiny models with recurrences. Writes docs/compatibility.md."""

import json
import statistics
import sys
import time

import torch
import transformers

from benchmarks import figures
from benchmarks.processes import ROOT, run

SIZES = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 4}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS = {
    "Qwen3.5": ("qwen3_5_text", {"intermediate_size": 128, **_HEADS, **_LINEAR}),
    "Mamba2": ("mamba2", {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 16}),
    "Mamba": ("mamba", {}),
}
_UNTIL_WARM, _WARM = 8, 9


def training(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        ids = torch.randint(SIZES["vocab_size"], (4, 192)).to(model.device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return step


def generating(model):
    def step():
        ids = torch.randint(SIZES["vocab_size"], (1, 12)).to(model.device)
        return model.eval().generate(ids, max_new_tokens=16)[0].tolist()

    return step


def timed(name, job, mode):
    """Seconds on the clock."""
    import torchtpu  # noqa: F401

    kind, fields = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, eos_token_id=None, **SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if mode != "cpu":
        torch.tpu.set_eager_mode(mode)
        model.to("tpu")
    step, seconds, results = {"training": training, "generate": generating}[job](model), [], []
    for number in range(_UNTIL_WARM + _WARM):
        if number == _UNTIL_WARM and mode != "cpu":
            torch.tpu.wait_for_compiles()
        start = time.perf_counter()
        results.append(step())
        seconds.append(time.perf_counter() - start)
    return {
        "first": seconds[0],
        "warm": statistics.median(seconds[_UNTIL_WARM:]),
        "programs": torch.tpu.stats().compiles,
        "result": results[1],
    }


def _rows():
    for name in MODELS:
        for job in ("training", "generate"):
            cpu, strict, fused = (run("hybrids", name, job, x) for x in ("cpu", "strict", "fused"))
            for ours in (strict, fused):
                torch.testing.assert_close(ours["result"], cpu["result"], rtol=1e-3, atol=0)
            warm = (f"{ours['warm'] / cpu['warm']:.2f}" for ours in (strict, fused))
            first = f"{strict['first']:.1f} ({cpu['first']:.2f})"
            yield [f"{name}, {job}", str(strict["programs"]), first, *warm]


def main():
    header = ["", "Programs", "First call, seconds", "Warm, Strict", "Warm, Fused"]
    machine = f"{figures.describe_machine()}, with XLA's CPU client"
    heading = f"Measured at commit {figures.commit()} on {machine}.\n\n"
    table = figures.table(header, [*_rows()])
    figures.fill(ROOT / "docs" / "compatibility.md", heading + table, "hybrids")


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(timed(*sys.argv[1:])))
elif __name__ == "__main__":
    main()
