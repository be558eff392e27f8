"""python -m sweeps.models: check the architectures, and write a script for each failure."""

import argparse
import dataclasses
import functools
import gc
import json
import logging
import os
import random
import re
import time
from pathlib import Path

from sweeps.cases import Case, load, run_case
from sweeps.models import LOG
from sweeps.models.building import ARCHITECTURES
from sweeps.models.checking import MODES, check
from sweeps.runner import run_all

# A worker's memory grows with each new architecture, to about 10 GB over half of them.
_CASES_PER_WORKER = 120
_SCRIPT = '''"""{message}"""

from sweeps.models.building import build
from sweeps.models.checking import check

model, inputs = build({name!r})
print(model, {{key: value.shape for key, value in inputs.items()}})
check({name!r}, {mode!r})
'''


def parse_arguments():
    parser = argparse.ArgumentParser("python -m sweeps.models", description=__doc__)
    parser.add_argument("--entries", default=".*", help="a regex for the whole of a model's type")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--folder", type=Path, default=LOG.parent)
    parser.add_argument("--resume", action="store_true", help="repeat only what has not passed")
    return parser.parse_args()


def main():
    options = parse_arguments()
    # The programs are tiny and run a few times, so machine code is not worth optimizing.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    logging.disable(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    log = options.folder / LOG.name
    if not options.resume:
        log.write_text("")
    done = {(outcome.entry, outcome.check) for outcome in load(log) if outcome.status != "fail"}
    # In a seeded order, so that a run which is stopped early is a fair sample.
    order = random.Random(0).sample(sorted(ARCHITECTURES.items()), len(ARCHITECTURES))
    cases = [
        Case(family, name, mode, functools.partial(list, [functools.partial(check, name, mode)]))
        for name, (family, _) in order
        for mode in options.modes
        if re.fullmatch(options.entries, name) and (name, mode) not in done
    ]
    gc.freeze()
    start = time.monotonic()
    outcomes = run_all(cases, options.jobs, lambda case: run_case(case, 1), _CASES_PER_WORKER)
    for count, outcome in enumerate(outcomes, 1):
        name, mode = outcome.entry, outcome.check
        progress = f"[{count}/{len(cases)}, {time.monotonic() - start:.0f} s]"
        print(progress, name, mode, outcome.status, outcome.message, *outcome.host_fallbacks)
        script = options.folder / f"{name}_{mode}.py"
        script.unlink(missing_ok=True)
        if outcome.status == "fail":
            message = json.dumps(outcome.message)[1:-1]
            script.write_text(_SCRIPT.format(name=name, mode=mode, message=message))
        with log.open("a") as file:
            print(json.dumps(dataclasses.asdict(outcome)), file=file)


main()
