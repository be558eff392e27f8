"""python -m benchmarks.depth: how a start grows with depth. Writes docs/starting.md."""

import json
import statistics
import sys
import tempfile
import time

import torch
import transformers

from benchmarks import figures
from benchmarks.jobs import SMOLLM2
from benchmarks.processes import ROOT, run

_STEPS_UNTIL_STEADY, _STEADY_STEPS = 5, 20


def _llama(layers):
    if layers == "SmolLM2":
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(SMOLLM2, dtype=torch.float32).to("tpu")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=int(layers), **sizes)
    return transformers.LlamaForCausalLM(config).to("tpu")


def _training(model, wrap_model, wrap_step):
    optimizer, forward = torch.optim.AdamW(model.parameters()), wrap_model(model)

    @wrap_step
    def step(ids):
        loss = forward(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return lambda _: step(torch.randint(512, (2, 32)).to("tpu")).item()


def _decoding(model, wrap_model, wrap_step):
    cache, forward = transformers.StaticCache(model.eval().config, 64), wrap_model(model)
    heads = model.config.num_key_value_heads, model.config.head_dim
    cache.early_initialization(1, *heads, torch.float32, torch.device("tpu", 0))

    @wrap_step
    @torch.no_grad()
    def step(ids):
        return forward(ids, past_key_values=cache).logits.argmax(-1)

    return lambda at: step(torch.tensor([[at]]).to("tpu")).item()


def _plain(function):
    return function


def timed(job, how, layers):
    """CPU seconds. `how` is "capture", "fused", or a backend of `torch.compile`."""
    import torchtpu  # noqa: F401

    def compiled(model):
        return torch.compile(model, backend=how)

    uncompiled = {"capture": (_plain, torch.tpu.capture), "fused": (_plain, _plain)}
    wrappers = uncompiled.get(how, (compiled, _plain))
    step = {"training": _training, "decoding": _decoding}[job](_llama(layers), *wrappers)
    torch.tpu.reset_stats()
    ends = [time.process_time()]
    for at in range(_STEPS_UNTIL_STEADY + _STEADY_STEPS):
        step(at), torch.tpu.synchronize()
        ends.append(time.process_time())
    steady = (
        b - a for a, b in zip(ends[-_STEADY_STEPS - 1 :], ends[-_STEADY_STEPS:], strict=False)
    )
    return {
        "first": ends[1] - ends[0],
        "until steady": ends[_STEPS_UNTIL_STEADY] - ends[0],
        "steady": statistics.median(steady),
        "compiling": torch.tpu.stats().compile_seconds,
    }


def _rows():
    def ratio(top, bottom):
        return f"{top / bottom:.2f} ({top:.1f}, {bottom:.1f})"

    for job in ("training", "decoding"):
        deep, shallow = (run("depth", job, "capture", n)["until steady"] for n in (24, 3))
        yield f"Captured {job}, first five steps: 24 layers over 3", ratio(deep, shallow)
    captured = run("depth", "decoding", "capture", "SmolLM2")["until steady"]
    fused = run("depth", "decoding", "fused", "SmolLM2", TORCH_TPU_MODE="fused")["until steady"]
    yield "SmolLM2, first five tokens: captured over Fused", ratio(captured, fused)
    replayed, fused = (run("measure", x, "smollm2")["host"] * 1e3 for x in ("capture", "fused"))
    yield (
        "SmolLM2, a token's host time in milliseconds: replayed over Fused",
        ratio(replayed, fused),
    )
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        cold, warm = (run("depth", "decoding", "tpu", 32, cache=ours) for _ in range(2))
        aot, eager = (run("depth", "decoding", x, 32, cache=theirs) for x in ("aot_eager", "eager"))
    shallow = run("depth", "decoding", "tpu", 4)
    what = "Compiled decoding"
    yield (
        f"{what}, lowering and XLA: 32 layers over 4",
        ratio(cold["compiling"], shallow["compiling"]),
    )
    yield f'{what}, first call, cold, over `"aot_eager"`', ratio(cold["first"], aot["first"])
    yield f'{what}, first call, warm, over `"eager"`', ratio(warm["first"], eager["first"])


def main():
    rows = [[*row] for row in _rows()]
    machine = f"{figures.describe_machine()}, with XLA's CPU client"
    heading = f"Measured at commit {figures.commit()} on {machine}.\n\n"
    table = figures.table(["", "Measured"], rows)
    figures.fill(ROOT / "docs" / "starting.md", heading + table, "depth")


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(timed(*sys.argv[1:])))
elif __name__ == "__main__":
    main()
