"""A seeded slice of `make sweep`."""

import collections
import functools
import importlib
import itertools
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sweeps import cuda_ops
from sweeps.cases import load, run_case
from sweeps.exceptions import KNOWN_FAILURES, ROUNDING, known_failure

pytestmark = pytest.mark.slow

CASES_FROM = {"operators": 400, "modules": 20, "optimizers": 6, "padded": 150}
CASES_FROM |= {"large": 40, "scalars": 60, "strides": 30, "values": 120, "known": 80}
# Many ops have no rule for padding, no bad number or no tensor to stretch, and are skipped.
LEAST_SHARE = {"padded": 0.5, "large": 0.5, "scalars": 0.1, "strides": 0.5, "values": 0.05}
LEAST_SHARE |= {"known": 0.7}


class Fails(Exception):
    """Each of the checks fails, as is known."""


@pytest.mark.parametrize("suite", CASES_FROM)
def test_a_slice_of_the_database_agrees_with_the_cpu(suite, monkeypatch):
    monkeypatch.delenv("TORCH_TPU_HOST_FALLBACK")
    cases = importlib.import_module(f"sweeps.{suite}").cases()
    cases = [case for case in cases if not known_failure(case.entry, case.check)]
    outcomes = [run_case(case, 1) for case in random.Random(0).sample(cases, CASES_FROM[suite])]
    assert [outcome for outcome in outcomes if outcome.status == "fail"] == []
    on_device = [outcome.is_correct and not outcome.host_fallbacks for outcome in outcomes]
    assert sum(on_device) >= LEAST_SHARE.get(suite, 0.9) * len(outcomes)


@functools.cache
def cases_by_entry():
    suites = (
        importlib.import_module(f"sweeps.{name}")
        for name in CASES_FROM.keys() - {"padded", "values", "known"}
    )
    found = collections.defaultdict(list)
    for case in itertools.chain.from_iterable(suite.cases() for suite in suites):
        found[case.entry].append(case)
    return found


def fails(case):
    # Which samples fail by rounding depends on the host's processor.
    seeds = 16 if known_failure(case.entry, case.check) == ROUNDING else 1
    return any(run_case(case, None, seed).status == "fail" for seed in range(seeds))


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="samples come and go")
@pytest.mark.parametrize(
    ("entry", "checks"),
    [
        pytest.param(entry, checks, marks=pytest.mark.xfail(strict=True, raises=Fails, reason=why))
        for entry, checks, why in KNOWN_FAILURES
    ],
)
def test_a_known_failure_still_fails(entry, checks, monkeypatch):
    monkeypatch.delenv("TORCH_TPU_HOST_FALLBACK")
    cases = [case for case in cases_by_entry()[entry] if re.fullmatch(checks, case.check)]
    if cases and all(fails(case) for case in cases):
        raise Fails


def test_an_interrupted_sweep_goes_on_where_it_stopped(tmp_path):
    def sweep(checks):
        options = ["--suites", "operators", "--entries", "neg", "--checks", checks, "--jobs", "1"]
        command = [sys.executable, "-m", "sweeps", *options, "--output", tmp_path / "log"]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)

    assert sweep("int64") == sweep("int64|float32") == "1 cases, 0 failed\n"
    assert [outcome.check for outcome in load(tmp_path / "log")] == ["int64", "float32"]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="ops come and go")
def test_the_docs_list_each_cuda_op_that_does_not_run_on_the_device():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert f"## {cuda_ops.HEADING}\n\n{cuda_ops.section()}" in page.read_text()
