"""python -m benchmarks.depth: how a start grows with depth. Writes docs/starting.md."""

import json
import statistics
import sys
import tempfile
import time

import torch
import transformers

from benchmarks import figures
from benchmarks.processes import ROOT, run

_STEPS_UNTIL_STEADY, _STEADY_STEPS = 5, 20


def _llama(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=layers, **sizes)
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
    cache.early_initialization(1, 4, 16, torch.float32, torch.device("tpu", 0))

    @wrap_step
    @torch.no_grad()
    def step(ids):
        return forward(ids, past_key_values=cache).logits.argmax(-1)

    return lambda at: step(torch.tensor([[at]]).to("tpu")).item()


def _plain(function):
    return function


def timed(job, how, layers):
    """CPU seconds. `how` is "capture", or a backend of `torch.compile`."""
    import torchtpu  # noqa: F401

    def compiled(model):
        return torch.compile(model, backend=how)

    wrappers = (_plain, torch.tpu.capture) if how == "capture" else (compiled, _plain)
    step = {"training": _training, "decoding": _decoding}[job](_llama(int(layers)), *wrappers)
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
