"""python -m sweeps: run the databases, print what fails, and keep the outcomes for the report."""

import argparse
import dataclasses
import importlib
import json
import os
import re
from pathlib import Path

from sweeps.cases import run_case
from sweeps.runner import run_all

SUITES = ("operators", "modules", "optimizers")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m sweeps", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=(*SUITES, "tpu", "padded"), default=SUITES)
    parser.add_argument("--entries", default=".*", help="a regex for the whole of an entry's name")
    parser.add_argument("--checks", default=".*", help="a regex such as 'float32|gradient'")
    parser.add_argument("--samples", type=int, default=3, help="for each case; errors run all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, help="append the outcomes to this JSON Lines file")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    return parser.parse_args()


def main():
    options = parse_arguments()
    cases = [
        case
        for suite in options.suites
        for case in importlib.import_module(f"sweeps.{suite}").cases()
        if re.fullmatch(options.entries, case.entry) and re.fullmatch(options.checks, case.check)
    ]

    def run(case):
        samples = None if case.check == "errors" else options.samples
        return run_case(case, samples, options.seed, options.verbose)

    failures = 0
    for done, outcome in enumerate(run_all(cases, options.jobs, run), 1):
        failures += outcome.status == "fail"
        prefix = f"[{done}/{len(cases)}] {outcome.entry} {outcome.check}:"
        if outcome.status == "fail":
            print(prefix, "FAIL", outcome.message, flush=True)
        elif outcome.host_fallbacks:
            print(prefix, "on the host:", *outcome.host_fallbacks, flush=True)
        if options.output:
            with options.output.open("a") as file:
                print(json.dumps(dataclasses.asdict(outcome)), file=file)
    print(f"{len(cases)} cases, {failures} failed")


main()
