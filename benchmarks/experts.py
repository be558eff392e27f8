"""python -m benchmarks.experts: a layer of experts done three ways, and its work on a TPU."""

import importlib
import itertools
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from jax.experimental.pallas.ops.tpu import megablox
from transformers import Gemma4TextConfig, Qwen3MoeConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import torchtpu  # noqa: F401
from benchmarks import figures, measure
from sweeps.tpu import launches_of, text_of
from torchtpu.preflight.dry_run import DryRun
from torchtpu.runtime import offline, tpu_host
from torchtpu.runtime.chips import CHIPS

BATCH, EXPERTS, CHOSEN, CHIP_COUNT = 64, 128, 8, 8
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


def kernel_calls(model, batch):
    """The shapes and tiles of each product in one chip's share of the layer, lowered for a v6e."""
    module, configuration, width, expert_width = MODELS[model]
    sizes = {"hidden_size": width, "moe_intermediate_size": expert_width}
    config = configuration(num_experts=EXPERTS // CHIP_COUNT, **sizes)
    config._experts_implementation = "auto"
    with torch.device("meta"):
        layer = module(config).bfloat16()
    layer.to_empty(device="tpu")._is_expert_parallel = True
    x, shares = (torch.empty(batch, n, dtype=torch.bfloat16, device="tpu") for n in (width, CHOSEN))
    chosen, results = torch.empty(batch, CHOSEN, dtype=torch.int64, device="tpu"), []
    with mock.patch.object(megablox, "gmm", wraps=megablox.gmm) as kernel:
        for each in launches_of(lambda: results.append(layer(x, chosen, shares)), computes=False):
            text_of(each)
    calls = {(len(c.args[0]), c.args[1].shape[1:], c.args[4]) for c in kernel.call_args_list}
    assert len(calls) == 2, calls
    return calls


def work_of(calls, counts):
    """Bytes and FLOPs of the kernel's grid, each with the least that these tokens need."""
    plan = importlib.import_module(f"{megablox.__name__}.gmm").make_group_metadata
    options = {"start_group": np.int32(0), "num_nonzero_groups": len(counts)}
    options |= {"group_sizes": counts, "visit_empty_groups": False}
    work = np.zeros(4)
    for rows, (outputs, inputs), (height, depth, width) in calls:
        (_, groups, tiles), visits = plan(m=rows, tm=height, **options)
        visited = [*zip(groups.tolist(), tiles.tolist(), strict=True)][:visits]
        grid = [*itertools.product(range(0, outputs, width), visited, range(0, inputs, depth))]
        blocks = [
            (height * depth, [(tile, k) for _, (_, tile), k in grid]),
            (depth * width, [(group, k, n) for n, (group, _), k in grid]),
            (height * width, [(tile, n) for n, (_, tile), _ in grid]),
        ]
        # Pallas moves a block only if the step before had another.
        moved = sum(size * len([*itertools.groupby(each)]) for size, each in blocks)
        needed = np.count_nonzero(counts) * outputs * inputs + counts.sum() * (inputs + outputs)
        products = len(grid) * height * depth * width, int(counts.sum()) * outputs * inputs
        work += 2 * np.array([moved, needed, *products])
    return work


def lowered_rows():
    for model in MODELS:
        for batch in (1, BATCH):
            torch.manual_seed(0)
            chosen = torch.randn(batch, EXPERTS).topk(CHOSEN).indices
            counts = chosen.flatten().bincount(minlength=EXPERTS).int().view(CHIP_COUNT, -1).numpy()
            calls = kernel_calls(model, batch)
            busiest = max((work_of(calls, each) for each in counts), key=lambda work: work[0])
            yield [f"{model}, batch {batch}", *(f"{x / 1e6:,.0f}" for x in busiest)]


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
    page = Path(__file__).parent.parent / "docs" / "kernels.md"
    commit = figures.commit()  # The first table makes the tree dirty.
    header = ["", "MB moved", "Least MB", "MFLOP", "Least MFLOP"]
    lowered = figures.table(header, [*lowered_rows()])
    figures.fill(page, f"At commit {commit}, lowered.\n\n{lowered}", "lowered")
    torch.tpu.set_eager_mode("fused")
    if tpu_host.has_libtpu():
        print_estimates()
    times = []
    for model in MODELS:
        repeats = [milliseconds(model) for _ in range(figures.REPEATS)]
        times.append([model, *map(figures.with_spread, zip(*repeats, strict=True))])
    table = figures.table(["Milliseconds", "`grouped_mm`", "`batched_mm`", "`eager`"], times)
    figures.fill(
        page,
        f"Measured at commit {commit} on {figures.describe_machine()}.\n\n{table}",
    )


main()
