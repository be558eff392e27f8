"""Turns a run's results into the tables and the plot of docs/performance.md."""

import math
import statistics

import matplotlib.pyplot as plt

from benchmarks.figures import fill, table, with_spread
from benchmarks.workloads import HOST_BOUND, REAL, SMALL_GPTS, SYNTHETIC

CONTENDERS = {
    "cpu": "PyTorch CPU eager",
    "debug": "Debug",
    "strict": "Strict",
    "fused": "Fused",
    "compile": "`torch.compile`",
    "compile-model": "`torch.compile`, loss outside",
    "capture": "`torch.tpu.capture`",
    "inductor": "Inductor, CPU",
    "jax": "Hand-written JAX",
    "torch-xla": "PyTorch/XLA 2.9, lazy",
    "torchax": "torchax 0.0.13, eager",
}
_OURS = ("debug", "strict", "fused", "compile", "compile-model", "capture")
_AGREEMENT = 2e-3


def agrees(row, contender):
    """Whether every repeat ran, and its first results are the CPU's."""
    if not all(row.get(contender, [None])):
        return False
    expected = row["cpu"][0]["results"]
    pairs = (pair for run in row[contender] for pair in zip(run["results"], expected, strict=True))
    return all(math.isclose(ours, theirs, rel_tol=_AGREEMENT) for ours, theirs in pairs)


def measured_contenders(steps, field="step"):
    def has_field(name):
        return any(not run or field in run for row in steps.values() for run in row.get(name, ()))

    return list(filter(has_field, CONTENDERS))


def times_table(steps, field, scale):
    def cell(row, contender):
        if contender not in row:
            return ""
        if not agrees(row, contender):
            return "disagrees" if all(row[contender]) else "fails"
        return with_spread([run[field] * scale for run in row[contender]])

    names = measured_contenders(steps, field)
    rows = [[workload, *(cell(row, name) for name in names)] for workload, row in steps.items()]
    return table(["", *map(CONTENDERS.get, names)], rows)


def speedups(steps, faster, slower, workloads, field="step"):
    """For each repeat, the geometric mean over the workloads."""
    rows = [steps[workload] for workload in workloads]
    if not all(agrees(row, name) for row in rows for name in (faster, slower)):
        return [math.nan]
    ratios = (
        [b[field] / a[field] for a, b in zip(r[faster], r[slower], strict=True)] for r in rows
    )
    return [statistics.geometric_mean(repeat) for repeat in zip(*ratios, strict=True)]


def speedup(*arguments, **options):
    return statistics.median(speedups(*arguments, **options))


def summary_table(steps):
    groups = {name: [name] for name in REAL} | {
        "These three": REAL,
        "The two small GPTs": SMALL_GPTS,
        "Synthetic, without pointwise": [name for name in SYNTHETIC if name != "pointwise"],
    }
    names = ("strict", "fused", "compile", "capture")
    rows = [
        [title, *(with_spread(speedups(steps, name, "cpu", group)) for name in names)]
        for title, group in groups.items()
    ]
    return table(["", *map(CONTENDERS.get, names)], rows)


def peaks_table(peaks):
    cells = [with_spread([nbytes / 2**20 for nbytes in runs]) for runs in peaks.values()]
    return table([*map(CONTENDERS.get, peaks)], [cells])


def plot(steps, path):
    figure, axes = plt.subplots(figsize=(10, 4), layout="constrained")
    others = [name for name in measured_contenders(steps) if name != "cpu"]
    for position, name in enumerate(others):
        places = [
            index + (position + 0.5) / (len(others) + 1) - 0.45 for index in range(len(steps))
        ]
        heights = [speedup(steps, name, "cpu", [workload]) - 1 for workload in steps]
        axes.bar(
            places,
            heights,
            1 / (len(others) + 1),
            bottom=1,
            label=CONTENDERS[name].replace("`", ""),
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        yscale="log", ylabel="Speed over PyTorch CPU eager", title="Measured on a CPU, not on a TPU"
    )
    axes.set_xticks(range(len(steps)), steps, rotation=20)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)


def write(results, docs):
    """Returns what went wrong with our own contenders, or None."""
    steps = results["steps"]
    measured = "\n".join(
        [
            f"Measured at commit {results['commit']} on {results['machine']}, with XLA's CPU "
            "client.\n",
            "### Speed over PyTorch CPU eager\n",
            summary_table(steps),
            "![Speed of each contender over PyTorch CPU eager](performance.png)\n",
            "### Milliseconds for a step\n",
            times_table(steps, "step", 1e3),
            "### Seconds for the first five steps, with empty caches\n",
            times_table(steps, "first_steps", 1),
            "### Milliseconds of host time for a step\n",
            times_table({name: steps[name] for name in HOST_BOUND}, "host", 1e3),
            "### MiB at the peak of a training step\n",
            peaks_table(results["peaks"]),
        ]
    )
    fill(docs / "performance.md", measured)
    plot(steps, docs / "performance.png")
    wrong = [
        f"{name} on {w}"
        for w, row in steps.items()
        for name in _OURS
        if name in row and not agrees(row, name)
    ]
    return f"These failed, or disagree with the CPU: {', '.join(wrong)}" if wrong else None
