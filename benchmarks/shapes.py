"""python -m benchmarks.shapes: what padding and a precompiled cache save. Writes docs/shapes.md."""

import copy
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import torchtpu  # noqa: F401
from benchmarks import figures, measure
from benchmarks.processes import ROOT, run
from torchtpu.shapes.buckets import bucket

GENERATORS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
BERT = "distilbert/distilbert-base-uncased"
TOKENS, STEPS = 256, 200
# A bucket's programs are compiled over its first tokens, and fused when they have recurred.
TOKENS_OF_ENTRY = 5
FIXED = ("mlp", "small-blocks", "forward", "gpt")


class _CompilesByToken:
    def __init__(self):
        self.totals = []

    def put(self, _):
        self.totals.append(torch.tpu.stats().compiles)

    def end(self):
        pass


def generation(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The history of", return_tensors="pt")
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    expected = model.generate(**prompt, **options)
    model.to("tpu"), torch.tpu.synchronize()
    start, counter = time.perf_counter(), _CompilesByToken()
    tokens = model.generate(**prompt.to("tpu"), streamer=counter, **options).cpu()
    seconds, first = time.perf_counter() - start, prompt.input_ids.shape[1]
    assert torch.equal(tokens, expected)
    elsewhere = sum(
        counter.totals[token] - counter.totals[token - 1]
        for token in range(9, TOKENS + 1)
        if bucket(first + token) == bucket(first + token - TOKENS_OF_ENTRY)
    )
    return {"seconds": seconds, "compiles": counter.totals[-1], "elsewhere": elsewhere}


def _batch(count, length):
    lengths = torch.tensor([length, *(random.randint(2, length) for _ in range(count - 1))])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return transformers.BatchEncoding(
        {"input_ids": torch.randint(1000, 2000, mask.shape) * mask, "attention_mask": mask}
    )


def _compiles_in(work):
    before = torch.tpu.stats().compiles
    work()
    return torch.tpu.stats().compiles - before


@torch.no_grad()
def compiled_lengths():
    """How many of the calls compiled anything."""
    original = transformers.AutoModel.from_pretrained(BERT)
    model = torch.compile(copy.deepcopy(original).to("tpu"))

    def call():
        batch = _batch(1, random.randint(8, 512))
        expected = original(**batch).last_hidden_state
        actual = model(**batch.to("tpu")).last_hidden_state.cpu()
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

    return sum(_compiles_in(call) > 0 for _ in range(100))


def fine_tuning(mode):
    """Compiles in each half."""
    sizes = {"vocab_size": 2000, "dim": 128, "hidden_dim": 512, "n_heads": 4, "n_layers": 2}
    no_dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0)
    config = transformers.DistilBertConfig(**sizes, **no_dropout)
    original = transformers.DistilBertForSequenceClassification(config)
    models = original, copy.deepcopy(original).to("tpu")
    optimizers = [torch.optim.AdamW(model.parameters(), 5e-5) for model in models]
    torch.tpu.set_eager_mode(mode)

    def half():
        for _ in range(STEPS // 2):
            batch, labels, losses = _batch(8, random.randint(8, 128)), torch.randint(2, (8,)), []
            for model, optimizer in zip(models, optimizers, strict=True):
                loss = model(**batch.to(model.device), labels=labels.to(model.device)).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
            torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)

    return [_compiles_in(half) for _ in range(2)]


def lora(*lengths):
    """Compiles in each step."""
    options = {"dtype": torch.float32, "num_hidden_layers": 3}
    base = transformers.AutoModelForCausalLM.from_pretrained(GENERATORS["SmolLM2"], **options)
    original = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    models = original, copy.deepcopy(original).to("tpu")
    optimizers = [torch.optim.AdamW(model.parameters(), 5e-5) for model in models]

    def step(length):
        batch, losses = _batch(4, int(length)), []
        for model, optimizer in zip(models, optimizers, strict=True):
            inputs = batch.to(model.device)
            loss = model(**inputs, labels=inputs.input_ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)

    return [_compiles_in(functools.partial(step, length)) for length in lengths]


def fixed_shapes(mode, workload):
    """Time with padding on over off. They take turns, since processes differ by more than they."""
    steps = {on: measure.build(mode, workload) for on in (True, False)}
    times = {on: [] for on in steps}
    for on, step in steps.items():
        with torch.tpu.set_dynamic_shapes(on):
            measure.settle(mode, step), measure.settle(mode, step)
    for _ in range(STEPS):
        for on, step in steps.items():
            with torch.tpu.set_dynamic_shapes(on):
                times[on].append(measure.timed(step)[0])
    return statistics.median(times[True]) / statistics.median(times[False])


def _llama_step(mode, width=64):
    """A function that trains on one batch of a length, and gives the seconds that it took."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    torch.tpu.set_eager_mode("strict" if mode == "compile" else mode)
    forward = torch.compile(model) if mode == "compile" else model

    def step(batch):
        loss = forward(**batch.to("tpu"), labels=batch.input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return lambda length: measure.timed(functools.partial(step, _batch(2, length)))[0]


def new_length(mode):
    """The time of a step at a new length within a bucket, over the next at that length."""
    step, lengths = _llama_step(mode), random.sample(range(35, 63), 28)
    for length in lengths[:6]:
        step(length), torch.tpu.wait_for_compiles()
    new, repeated = zip(*((step(length), step(length)) for length in lengths[6:]), strict=True)
    return statistics.median(new) / statistics.median(repeated)


def steady_length(length):
    """Time with padding on over off."""
    steps = {on: functools.partial(_llama_step("strict", 256), int(length)) for on in (True, False)}
    times = {on: [] for on in steps}
    for on in [*steps] * 30:
        with torch.tpu.set_dynamic_shapes(on):
            times[on].append(steps[on]())
    return statistics.median(times[True]) / statistics.median(times[False])


def first_step():
    seconds, _ = measure.timed(measure.build("strict", "gpt"))
    return {"seconds": seconds, "compiles": torch.tpu.stats().compiles}


def _precompiled():
    """The first step with an empty cache, and in a new folder that has imported that cache."""
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        cold = run("shapes", "first_step", cache=old)
        for folder, action in ((old, "export"), (new, "import")):
            command = [Path(sys.executable).with_name("torchtpu"), "cache", action, f"{old}/file"]
            subprocess.run(["env", f"TORCH_TPU_CACHE_DIR={folder}", *command], check=True)
        return cold, run("shapes", "first_step", cache=new)


def _rows():
    for label, name in GENERATORS.items():
        on, off = (
            run("shapes", "generation", name, timeout=1800, TORCH_TPU_DYNAMIC_SHAPES=setting)
            for setting in "10"
        )
        what = f"{label}, {TOKENS} tokens"
        times = (
            f"{off['seconds'] / on['seconds']:.1f} ({on['seconds']:.1f} s, {off['seconds']:.0f} s)"
        )
        yield f"{what}: speed with padding over without", times
        yield f"{what}: compiles with, and without", f"{on['compiles']}, {off['compiles']}"
        yield f"{what}: compiles after the 8th, not on entering a bucket", on["elsewhere"]
    calls = run("shapes", "compiled_lengths", timeout=1800)
    yield "Compiled DistilBERT, 100 lengths from 8 to 512: calls that compile", calls
    for mode in ("strict", "fused"):
        first, second = run("shapes", "fine_tuning", mode)
        what = f"Fine-tuning in {mode.title()}: compiles in the second half of {STEPS} steps"
        yield what, f"{second} ({first} in the first)"
    with tempfile.TemporaryDirectory() as cache:
        for what, lengths in (
            ("LoRA", (41, 50, 37, 60, 45)),
            ("LoRA, restarted with other lengths", (43, 55, 39, 58, 47)),
        ):
            counts = run("shapes", "lora", *lengths, cache=cache)
            yield f"{what}: compiles in each of the first five steps", ", ".join(map(str, counts))
    for mode in ("strict", "fused"):
        ratio = statistics.geometric_mean(run("shapes", "fixed_shapes", mode, w) for w in FIXED)
        yield f"Fixed shapes in {mode.title()}: time with padding on over off", f"{ratio:.2f}"
    for mode, name in (("strict", "in Strict"), ("fused", "in Fused"), ("compile", "compiled")):
        ratio = run("shapes", "new_length", mode)
        yield f"Llama, {name}: time at a new length over a repeated one", f"{ratio:.2f}"
    for lengths in ((128, 384, 512), (129, 257, 513)):
        ratios = ", ".join(f"{run('shapes', 'steady_length', n):.2f}" for n in lengths)
        what = f"Llama at the steady lengths {', '.join(map(str, lengths))}"
        yield f"{what}: time with padding on over off", ratios
    cold, warm = _precompiled()
    ratio = cold["seconds"] / warm["seconds"]
    yield "First step: speed with an imported cache over none", f"{ratio:.1f}"
    yield "First step: compiles with an imported cache", warm["compiles"]


def main():
    rows = [[what, str(measured)] for what, measured in _rows()]
    where = f"at commit {figures.commit()} on {figures.describe_machine()}"
    heading = f"Measured {where}, with XLA's CPU client.\n\n"
    figures.fill(ROOT / "docs" / "shapes.md", heading + figures.table(["", "Measured"], rows))


if __name__ == "__main__" and sys.argv[1:]:
    random.seed(0), torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
elif __name__ == "__main__":
    main()
