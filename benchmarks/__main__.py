"""python -m benchmarks: measure every contender in one sitting, and rewrite the figures."""

import argparse
import json
import subprocess
import sys
import tempfile

from benchmarks import report, workloads
from benchmarks.processes import ROOT, run

RIVALS = {"torch-xla": ["torch_xla==2.9.0"], "torchax": ["torchax==0.0.13", "jax", "flax"]}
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


def measure_steps(workload):
    row = {}
    for contender in report.CONTENDERS:
        if contender == "jax" and workload not in workloads.SYNTHETIC:
            continue
        with tempfile.TemporaryDirectory() as cache:
            options = {"python": python_for(contender), "cache": cache}
            row[contender] = run("measure", contender, workload, **options)
            if contender == "fused" and workload in workloads.SYNTHETIC:
                row["fused again"] = run("measure", contender, workload, **options)
    return row


def measure_overheads():
    def probe(*arguments):
        return run("overheads", *arguments)

    def peak(*arguments):
        return run("overheads", *arguments, **_EXACT_MEMORY)

    modes = ("strict", "fused")
    return {
        "recording": probe("recording"),
        "compile_seconds": {
            kind: [probe("compile_seconds", kind, layers) for layers in (4, 24)]
            for kind in ("inference", "training")
        },
        "training_peak": {name: peak("training_peak", name) for name in ("cpu", *modes)},
        "accumulation_peak": {
            mode: [peak("accumulation_peak", mode, count) for count in (1, 8)] for mode in modes
        },
        "new_scalars": {mode: probe("new_scalars", mode) for mode in modes},
        "new_shapes": probe("new_shapes"),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--report-only", action="store_true", help="use the last run's results")
    saved = ROOT / "build" / "benchmarks.json"
    if not parser.parse_args().report_only:
        results = {"machine": report.describe_machine(), "steps": {}}
        saved.parent.mkdir(exist_ok=True)
        for workload in workloads.NAMES:
            results["steps"][workload] = measure_steps(workload)
            saved.write_text(json.dumps(results))
        saved.write_text(json.dumps(results | {"overheads": measure_overheads()}))
    return report.write(json.loads(saved.read_text()), ROOT / "docs")


sys.exit(main())
