"""A seeded slice of `make sweep`."""

import importlib
import random

import pytest
import torch

from sweeps.cases import run_case
from sweeps.exceptions import known_failure
from torchtpu.ops import table

CASES_FROM = {"operators": 400, "modules": 20, "optimizers": 6, "padded": 150}


@pytest.mark.parametrize("suite", CASES_FROM)
def test_a_slice_of_the_database_agrees_with_the_cpu(suite, monkeypatch):
    monkeypatch.delenv("TORCH_TPU_HOST_FALLBACK")
    cases = importlib.import_module(f"sweeps.{suite}").cases()
    cases = [case for case in cases if not known_failure(case.entry, case.check)]
    outcomes = [run_case(case, 1) for case in random.Random(0).sample(cases, CASES_FROM[suite])]
    assert [outcome for outcome in outcomes if outcome.status == "fail"] == []
    on_device = [outcome.is_correct and not outcome.host_fallbacks for outcome in outcomes]
    # Many ops have no rule for padding, and their cases are skipped.
    assert sum(on_device) >= (0.5 if suite == "padded" else 0.9) * len(outcomes)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="ops come and go")
def test_every_op_with_a_rule_exists():
    assert table.aten.absent == set()
