"""python -m benchmarks.experts: a mixture-of-experts layer at batch 64, done three ways."""

import statistics
from pathlib import Path

import torch
from transformers import Gemma4TextConfig, Qwen3MoeConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import torchtpu  # noqa: F401
from benchmarks import figures, measure
from torchtpu.preflight.dry_run import DryRun
from torchtpu.runtime import offline, tpu_host
from torchtpu.runtime.chips import CHIPS

BATCH, EXPERTS, CHOSEN = 64, 128, 8
# The module, its configuration, the model's width and each expert's.
MODELS = {
    "Qwen3-30B-A3B": (Qwen3MoeExperts, Qwen3MoeConfig, 2048, 768),
    "Gemma 4 26B-A4B": (Gemma4TextExperts, Gemma4TextConfig, 2816, 704),
}
_REDUCTION, _ROUNDS = 8, 7


def build(model, implementation, reduction=1):
    module, configuration, width, expert_width = MODELS[model]
    sizes = {"hidden_size": width // reduction, "moe_intermediate_size": expert_width // reduction}
    config = configuration(num_experts=EXPERTS, **sizes)
    config._experts_implementation = implementation
    torch.manual_seed(0)
    layer = module(config)
    for weight in layer.parameters():
        weight.normal_(0, 0.05)
    weights, chosen = torch.randn(BATCH, EXPERTS).softmax(1).topk(CHOSEN)
    return layer, torch.randn(BATCH, config.hidden_size), chosen, weights


def compiled_for_v6e(model, implementation):
    """Bytes accessed and temporary bytes, with the layer as one program."""
    with torch.device("meta"):
        layer, x, chosen, weights = build(model, implementation)
    layer, inputs = layer.bfloat16(), (x.bfloat16(), chosen, weights.bfloat16())
    run = DryRun("v6e")
    with run.active() as tensors:
        for tensor in (*layer.parameters(), *inputs):
            tensors.adopt(tensor)
        torch.compiler.reset()
        result = torch.compile(layer, fullgraph=True)(*inputs)  # noqa: F841
        torch.tpu.synchronize()
    (launches,) = run.ledger.launches.values()
    program = offline.compile_function(CHIPS["v6e"], *launches.function)
    return program.cost_analysis()["bytes accessed"], program.memory_analysis().temp_size_in_bytes


def milliseconds(model):
    def step_of(implementation):
        layer, *inputs = (part.to("tpu") for part in build(model, implementation, _REDUCTION))
        step = lambda: layer(*inputs).cpu()  # noqa: E731
        measure.settle("fused", step)
        return step

    steps = [step_of(name) for name in ("grouped_mm", "batched_mm", "eager")]
    for step in steps[1:]:
        torch.testing.assert_close(step(), steps[0](), rtol=1e-4, atol=1e-5)
    rounds = [[1e3 * measure.timed(step)[0] for step in steps] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def print_estimates():
    estimates = []
    for model in MODELS:
        ours, theirs = (compiled_for_v6e(model, name) for name in ("grouped_mm", "batched_mm"))
        for what, own, other in zip(("accessed", "temporary"), ours, theirs, strict=True):
            estimates.append([f"{model}, {what}", f"{own / 1e9:.3f}", f"{other / 1e9:.3f}"])
    print(figures.table(["GB", "`grouped_mm`", "`batched_mm`"], estimates))


@torch.no_grad()
def main():
    torch.tpu.set_eager_mode("fused")
    if tpu_host.has_libtpu():
        print_estimates()
    times = []
    for model in MODELS:
        repeats = [milliseconds(model) for _ in range(figures.REPEATS)]
        times.append([model, *map(figures.with_spread, zip(*repeats, strict=True))])
    table = figures.table(["Milliseconds", "`grouped_mm`", "`batched_mm`", "`eager`"], times)
    figures.fill(
        Path(__file__).parent.parent / "docs" / "kernels.md",
        f"Measured at commit {figures.commit()} on {figures.describe_machine()}.\n\n{table}",
    )


main()
