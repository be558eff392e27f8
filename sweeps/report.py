"""python -m sweeps.report LOG COMMIT: rewrite the section of docs/operators.md that a run made."""

import collections
import importlib.metadata
import re
import sys
from pathlib import Path

import torch

from benchmarks.figures import table
from sweeps import exceptions
from sweeps.cases import load
from sweeps.compare import TOLERANCES

_PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_INTRODUCTION = """\
`make sweep` writes this section, here at commit {commit}. It runs the test databases of torch
{version} (`op_db`, the foreach databases, `module_db` and `optim_db`) on `tpu` and on the CPU, and
compares values, shapes and dtypes. The device was XLA's CPU client, not a TPU.

A case is one entry under one check, and fails at its first sample that disagrees. `float32` and
`errors` try every sample that the CPU supports, and the other checks one, chosen by a seed. Sparse
and CUDA-only entries are left out. Gradients and variants are in float32. For an op that draws
random numbers, the sweep compares shapes and dtypes, and the tests check the distribution.

- `errors`: the device must raise the CPU's class of exception.
- `large`: the sample is stretched to 5,000 elements, and one of them is a NaN or an Inf.
- `scalars`: after a valid call, each Python number is replaced by ones that the CPU refuses, and
  the op itself must raise.
"""
_TPU_INTRODUCTION = """\
`make sweep-tpu` writes this section{condition}, here at commit {commit}.
It takes the programs of one sample of each entry that is not empty, forward and backward, and
{method}. None of them ran on a TPU.
"""


def without_skips(outcomes):
    return [outcome for outcome in outcomes if outcome.status != "skip"]


def summary(outcomes):
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.suite, outcome.check if outcome.suite == "ops" else "all"].append(outcome)
    rows = []
    for names, cases in sorted(groups.items(), key=lambda item: (item[0][0] != "ops", item[0])):
        correct = [case for case in cases if case.is_correct]
        on_device = [case for case in correct if not case.host_fallbacks]
        shares = [f"{len(part) / len(cases):.1%}" for part in (correct, on_device)]
        rows.append([*names, str(len(cases)), f"{sum(c.samples for c in cases):,}", *shares])
    return table(["Suite", "Check", "Cases", "Samples", "Correct", "Correct, on the device"], rows)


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


def against_the_cpu(outcomes, commit):
    tolerances = [
        [str(dtype).removeprefix("torch."), f"{value:g}"] for dtype, value in TOLERANCES.items()
    ]
    left_out = [
        [f"`{entries}`".replace("|", r"\|"), why]
        for entries, why in exceptions.NOT_STRETCHED.items()
    ]
    ambiguous = [[f"`{name}`", why] for name, (_, why) in sorted(exceptions.NOT_UNIQUE.items())]
    return "\n".join(
        [
            _INTRODUCTION.format(version=torch.__version__, commit=commit),
            summary(outcomes),
            "### Ops that run on the host\n\nEach did so for at least one sample. "
            "[Another list](#every-op-with-a-cuda-kernel) has the ops that no sample reaches.\n",
            fallbacks_table(outcomes),
            "### Tolerances\n\nEach is both relative and absolute. Other dtypes match exactly.\n",
            table(["Dtype", "Tolerance"], tolerances),
            "### Exceptions\n",
            exceptions_table(outcomes),
            "The `large` check leaves these out:\n",
            table(["Entries", "Reason"], left_out),
            "### Results that are not unique\n\nThese are compared in a canonical form.\n",
            table(["Entry", "Reason"], ambiguous),
        ]
    )


def tpu_section(outcomes, commit, level):
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.check].append(outcome)
    rows = []
    for dtype, cases in groups.items():
        on_host = sum(case.is_correct and bool(case.host_fallbacks) for case in cases)
        failed = sum(not case.is_correct for case in cases)
        rows.append(
            [dtype, *map(str, (len(cases), len(cases) - on_host - failed, on_host, failed))]
        )
    failures = [[f"`{o.entry}`", o.check, o.message[:120]] for o in outcomes if not o.is_correct]
    condition, method = "", "[lowers](tpus.md#two-levels-of-checking) them for v6e"
    if level == "compiled":
        condition = " where libtpu is installed"
        method = f"compiles them for v6e with libtpu {importlib.metadata.version('libtpu')}"
    narrow = [o for o in outcomes if o.check not in ("float64", "complex128")]
    return "\n".join(
        [
            _TPU_INTRODUCTION.format(condition=condition, commit=commit, method=method),
            table(["Dtype", "Cases", "Accepted", "On the host", "Refused"], rows),
            "Apart from float64 and complex128 samples, these would run on the host:\n",
            fallbacks_table(narrow),
            *([table(["Refused", "Dtype", "Reason"], failures)] if failures else []),
        ]
    )


def main(path, commit):
    outcomes = without_skips(load(path))
    if level := re.search(r"(\w+) for v6e", outcomes[0].suite):
        heading, text = level[0].capitalize(), tpu_section(outcomes, commit, level[1])
    else:
        heading, text = "Against the CPU", against_the_cpu(outcomes, commit)
    replace_section(heading, text)


def replace_section(heading, text):
    before, found, rest = _PAGE.read_text().partition(f"## {heading}\n\n")
    _PAGE.write_text(before + found + text + "".join(rest.partition("\n## ")[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
