"""python -m benchmarks: measure every contender in one sitting, and rewrite the figures."""

import argparse
import json
import subprocess
import sys

from benchmarks import figures, report, targets, workloads
from benchmarks.processes import ROOT, run

RIVALS = {"torch-xla": ["torch_xla==2.9.0"], "torchax": ["torchax==0.0.13", "jax", "flax"]}
_USUAL = ("cpu", "strict", "fused", "compile", "compile-model", "capture", "jax")
_ONLY_ON = {"jax": workloads.IN_JAX, "compile-model": workloads.SMALL_GPTS}
# Large blocks then go back to the system when freed, so that resident memory follows tensors.
_EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def python_for(contender):
    if contender not in RIVALS:
        return sys.executable
    folder = ROOT / "build" / "rivals" / contender
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["torch==2.9.0", "transformers", *RIVALS[contender]]
        subprocess.run([folder / "bin" / "pip", "install", *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def measure_steps(workload, contenders):
    """Each contender's repeats. They take turns, so that a slow minute hits them all."""
    chosen = [name for name in contenders if workload in _ONLY_ON.get(name, workloads.NAMES)]
    row = {name: [] for name in chosen}
    for _ in range(figures.REPEATS):
        for name in chosen:
            row[name].append(run("measure", name, workload, python=python_for(name)))
    return row


def peak(*arguments):
    return run("overheads", *arguments, **_EXACT_MEMORY)


def measure_peaks():
    names = ("cpu", "strict", "fused", "capture")
    return {name: [peak("training_peak", name) for _ in range(figures.REPEATS)] for name in names}


def measure_overheads():
    def probe(*arguments):
        return run("overheads", *arguments)

    modes = ("strict", "fused")
    return {
        "recording": probe("recording"),
        "compile_seconds": {
            kind: [probe("compile_seconds", kind, layers) for layers in (4, 24)]
            for kind in ("inference", "training")
        },
        "accumulation_peak": {
            mode: [peak("accumulation_peak", mode, count) for count in (1, 8)] for mode in modes
        },
        "new_scalars": {mode: probe("new_scalars", mode) for mode in modes},
        "new_shapes": probe("new_shapes"),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--report-only", action="store_true", help="use the last run's results")
    parser.add_argument(
        "--all", action="store_true", help="add Debug, Inductor, the rivals and the long probes"
    )
    options, saved = parser.parse_args(), ROOT / "build" / "benchmarks.json"
    if not options.report_only:
        results = {"machine": figures.describe_machine(), "commit": figures.commit(), "steps": {}}
        saved.parent.mkdir(exist_ok=True)
        for workload in workloads.NAMES:
            contenders = report.CONTENDERS if options.all else _USUAL
            results["steps"][workload] = measure_steps(workload, contenders)
            saved.write_text(json.dumps(results))
        results["peaks"] = measure_peaks()
        results["overheads"] = measure_overheads() if options.all else None
        saved.write_text(json.dumps(results))
    results = json.loads(saved.read_text())
    problem = report.write(results, ROOT / "docs")
    print(*targets.verdicts(results), sep="\n")
    return problem


sys.exit(main())
