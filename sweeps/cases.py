"""What a sweep is made of, and how one case is judged."""

import dataclasses
import json
import random
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import torchtpu  # noqa: F401
from sweeps.compare import CpuIsLessAccurate
from torchtpu.planning import known_values

# The checks that try all their samples, and not a choice of them.
RUN_WHOLE = "errors|float32"


class NotApplicable(Exception):
    """The CPU does not support this sample, so it proves nothing either way."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One database entry under one check. `trials` gives a function to call for each sample."""

    suite: str
    entry: str
    check: str
    trials: Callable[[], Iterable[Callable[[], None]]]


@dataclasses.dataclass(frozen=True)
class Outcome:
    suite: str
    entry: str
    check: str
    # "pass", "cpu less accurate", "fail", or "skip" when the CPU ran no sample.
    status: str
    samples: int = 0
    host_fallbacks: tuple[str, ...] = ()
    message: str = ""

    @property
    def is_correct(self):
        return self.status in ("pass", "cpu less accurate")


def load(path):
    """Each case's latest outcome in a log."""
    rows = map(json.loads, Path(path).read_text().splitlines())
    latest = {(row["suite"], row["entry"], row["check"]): Outcome(**row) for row in rows}
    return list(latest.values())


def on_cpu(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise NotApplicable from error


def run_case(case, most_samples, seed=0, verbose=False):
    """Try a seeded choice of the case's samples, and stop at the first failure."""
    case_seed = zlib.crc32(f"{seed} {case.entry} {case.check}".encode())
    torch.manual_seed(case_seed)
    torch.tpu.reset_stats()
    status, message, count = "pass", "", 0
    # The samples are small, so the host would work out most of those on integers.
    with warnings.catch_warnings(), known_values.switched(case.suite == "fuzz"):
        warnings.simplefilter("ignore")
        trials = list(case.trials())
        random.Random(case_seed).shuffle(trials)
        for trial in trials:
            if count == most_samples or status == "fail":
                break
            try:
                trial()
            except NotApplicable:
                continue
            except CpuIsLessAccurate:
                status = "cpu less accurate"
            except Exception as error:
                status = "fail"
                message = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                message += "".join(f" [{note[:1000]}]" for note in getattr(error, "__notes__", ()))
                if verbose:
                    traceback.print_exc()
            count += 1
    fallbacks = tuple(torch.tpu.stats()["host_fallbacks"])
    status = status if count else "skip"
    return Outcome(case.suite, case.entry, case.check, status, count, fallbacks, message)
