"""python -m sweeps.report OUTCOMES: print docs/operators.md."""

import collections
import json
import sys
from pathlib import Path

import torch

from benchmarks.report import table
from sweeps import exceptions
from sweeps.cases import Outcome
from sweeps.compare import TOLERANCES

# (suite, checks): the shares that should be correct, and correct with no host fallback.
_TARGETS = {
    ("ops", ("float32", "int64", "bool")): ("99%", "95%"),
    ("ops", ("bfloat16", "float16", "float64", "complex64")): ("97%", "93%"),
    ("ops", ("gradient", "out", "in-place", "non-contiguous")): ("98%", ""),
    ("ops", ("errors",)): ("95%", ""),
    ("foreach", None): ("", ""),
    ("modules", None): ("100%", "98%"),
    ("optimizers", None): ("100%", "98%"),
}
_INTRODUCTION = """\
# Operators

`make sweep` writes this page. It runs the test databases of torch {version} (`op_db`, the foreach
databases, `module_db` and `optim_db`) on `tpu` and on the CPU, and compares values, shapes and
dtypes. The device was XLA's CPU client, not a TPU.

A case is one entry under one check. It tries a seeded choice of up to {samples} of the entry's
samples that the CPU supports, or all for `errors`, and fails if any does. Sparse and CUDA-only
entries are left out. Gradients and variants are in float32. For an op that draws random numbers,
the sweep compares shapes and dtypes, and `tests/test_distributions.py` checks the values.
"""


def load(path):
    rows = map(json.loads, Path(path).read_text().splitlines())
    latest = {(row["suite"], row["entry"], row["check"]): Outcome(**row) for row in rows}
    return [outcome for outcome in latest.values() if outcome.status != "skip"]


def summary(outcomes):
    rows = []
    for (suite, checks), targets in _TARGETS.items():
        for check in checks or [None]:
            cases = [o for o in outcomes if o.suite == suite and check in (None, o.check)]
            correct = [case for case in cases if case.is_correct]
            on_device = [case for case in correct if not case.host_fallbacks]
            shares = [f"{len(part) / len(cases):.1%}" for part in (correct, on_device)]
            rows.append(
                [
                    suite,
                    check or "all",
                    str(len(cases)),
                    shares[0],
                    targets[0],
                    shares[1],
                    targets[1],
                ]
            )
    return table(
        ["Suite", "Check", "Cases", "Correct", "Target", "Correct, on the device", "Target"], rows
    )


def exceptions_table(outcomes):
    checks = collections.defaultdict(list)
    for outcome in outcomes:
        if outcome.status == "fail":
            reason = exceptions.known_failure(outcome.entry, outcome.check)
            checks[outcome.entry, "failure", reason or outcome.message[:80]].append(outcome.check)
        elif outcome.status == "cpu less accurate":
            checks[outcome.entry, "correct", "the CPU is further from a float64 run"].append(
                outcome.check
            )
    rows = [
        [f"`{e}`", ", ".join(c), counted, why] for (e, counted, why), c in sorted(checks.items())
    ]
    return table(["Entry", "Checks", "Counted as", "Reason"], rows)


def fallbacks_table(outcomes):
    entries = collections.defaultdict(set)
    for outcome in outcomes:
        for op in outcome.host_fallbacks if outcome.check != "errors" else ():
            entries[op].add(f"`{outcome.entry}`")
    return table(
        ["Op", "Reached by"],
        [[f"`{op}`", ", ".join(sorted(e))] for op, e in sorted(entries.items())],
    )


def page(outcomes):
    samples = max(o.samples for o in outcomes if o.suite == "ops" and o.check != "errors")
    tolerances = [
        [str(dtype).removeprefix("torch."), f"{value:g}"] for dtype, value in TOLERANCES.items()
    ]
    ambiguous = [[f"`{name}`", why] for name, (_, why) in sorted(exceptions.NOT_UNIQUE.items())]
    return "\n".join(
        [
            _INTRODUCTION.format(version=torch.__version__, samples=samples),
            "## Coverage\n",
            summary(outcomes),
            "## Ops that run on the host\n\nEach did so for at least one sample.\n",
            fallbacks_table(outcomes),
            "## Tolerances\n\nEach is both relative and absolute. Other dtypes match exactly.\n",
            table(["Dtype", "Tolerance"], tolerances),
            "## Exceptions\n",
            exceptions_table(outcomes),
            "## Results that are not unique\n\nThese are compared in a canonical form.\n",
            table(["Entry", "Reason"], ambiguous),
        ]
    )


if __name__ == "__main__":
    print(page(load(sys.argv[1])), end="")
