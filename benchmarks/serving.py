"""python -m benchmarks.serving: `generate` and a server, beside the CPU. Writes docs/serving.md."""

import itertools
import json
import random
import statistics
import sys
import time

import torch
import transformers

from benchmarks import figures
from benchmarks.jobs import SMOLLM2
from benchmarks.processes import ROOT, run
from benchmarks.server import CLIENTS, serving

_CALLS, _TOKENS, _WORDS = 12, 128, 512
_TOPICS = ("rivers", "chess", "bread", "the moon", "bicycles", "whales", "glass", "the violin")
_ASKED = ("Tell me about {}.", "Write a short story about {}, for a child who cannot sleep.")
# Left to itself, the CPU's engine takes most of the host's memory, and is slower for it.
_CPU_BLOCKS = 32


def _narrow_llama(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=_WORDS, num_hidden_layers=32, eos_token_id=None, pad_token_id=0, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval().to(device)


def _in_batches(model, prompts, **options):
    lengths = transformers.GenerationConfig(max_new_tokens=_TOKENS, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**options)
    return model.generate_batch(prompts, lengths, batching, record_timestamps=True).values()


def _prompts(generator, count):
    return [generator.choices(range(1, _WORDS), k=generator.randint(5, 40)) for _ in range(count)]


def timed(job, device):
    """The seconds of the first call, of the usual one, and of all."""
    model, generator, seconds = _narrow_llama(device), random.Random(0), []
    for _ in range(_CALLS):
        start = time.perf_counter()
        if job == "generate":
            ids = torch.tensor(_prompts(generator, 1)).to(device)
            model.generate(ids, max_new_tokens=_TOKENS).tolist()
        else:
            pool = {"num_blocks": _CPU_BLOCKS, "max_batch_tokens": 1024} if device == "cpu" else {}
            _in_batches(model, _prompts(generator, CLIENTS), **pool)
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "usual": statistics.median(seconds), "all": sum(seconds)}


def _step_by_pool():
    model, prompts = _narrow_llama("tpu"), _prompts(random.Random(0), CLIENTS)
    block = 256 * 2 * 64 * 4 * 32

    def step(megabytes):
        times = next(
            iter(_in_batches(model, prompts, num_blocks=(megabytes << 20) // block))
        ).timestamps
        return statistics.median(b - a for a, b in itertools.pairwise(times))

    rounds = [(step(4096), step(64)) for _ in range(5)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def _served(device, dtype):
    pool = ["--cb-num-blocks", str(_CPU_BLOCKS)] if device == "cpu" else []
    start = time.perf_counter()
    with serving(SMOLLM2, "--device", device, "--dtype", dtype, *pool) as server:
        found = {"start": time.perf_counter() - start}
        found |= server.under_load([each.format(x) for each in _ASKED for x in _TOPICS], 64)
        if (device, dtype) == ("tpu", "auto"):
            generator, before = random.Random(0), server.programs()
            lengths = (int(300 ** generator.random()) for _ in range(200))
            server.under_load([" ".join(generator.choices(_TOPICS, k=n)) for n in lengths], 3)
            found["compiles"] = server.programs() - before
            assert before, "the log names no program"
    print(device, dtype, {name: x for name, x in found.items() if name != "texts"}, flush=True)
    return found


def main():
    rows, verdicts = [], []

    def add(what, ours, cpus, unit, **target):
        rows.append([what, f"{ours:.3g}{unit}", f"{cpus:.3g}{unit}"])
        if target:
            is_time = unit == " s" and "lowest" in target
            verdicts.append(
                figures.verdict(what, cpus / ours if is_time else ours / cpus, **target)
            )

    for job, variables in (("generate", {"TORCH_TPU_MODE": "fused"}), ("generate_batch", {})):
        ours, cpus = (run("serving", job, device, **variables) for device in ("tpu", "cpu"))
        add(f"`{job}`: the first call", ours["first"], cpus["first"], " s")
        add(f"`{job}`: the median call", ours["usual"], cpus["usual"], " s", lowest=3)
        add(f"`{job}`: all {_CALLS} calls", ours["all"], cpus["all"], " s")
    for dtype, name in (("float32", "float32"), ("auto", "bfloat16")):
        ours, cpus = (_served(device, dtype) for device in ("tpu", "cpu"))
        assert dtype == "auto" or ours["texts"] == cpus["texts"], (ours["texts"], cpus["texts"])
        add(f"Server, {name}: until the first answer", ours["start"], cpus["start"], " s")
        for what, unit, target in (
            ("tokens a second", "", {"lowest": 1.3}),
            ("longest gap", " s", {"highest": 1.5}),
        ):
            add(f"Server, {name}: {what}", ours[what], cpus[what], unit, **target)
    rows.append(["Server: new programs in 200 more requests", str(ours["compiles"]), ""])
    large, small = run("serving", "pools")
    rows.append(["A step with a pool of 4 GB, over one of 64 MB", f"{large / small:.2f}", ""])
    verdicts.append(figures.verdict("A large pool", large / small, highest=1.1))
    machine = f"{figures.describe_machine()}, with XLA's CPU client"
    heading = f"Measured at commit {figures.commit()} on {machine}.\n\n"
    figures.fill(ROOT / "docs" / "serving.md", heading + figures.table(["", "`tpu`", "CPU"], rows))
    print(*verdicts, sep="\n")


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(_step_by_pool() if sys.argv[1] == "pools" else timed(*sys.argv[1:])))
elif __name__ == "__main__":
    main()
