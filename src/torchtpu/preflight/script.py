"""python -m torchtpu.preflight.script REPORT CHIP STEPS SCRIPT [ARGUMENT...]

The process in which `torchtpu check` runs a script. It writes the report to a file.
"""

import contextlib
import os
import runpy
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from torchtpu import device
from torchtpu.device import startup
from torchtpu.preflight import cuda_only
from torchtpu.preflight.ledger import Ledger
from torchtpu.preflight.report import Finding, Report
from torchtpu.preflight.steps import LimitReached, StepCounter
from torchtpu.preflight.watcher import Watcher
from torchtpu.runtime import events, locations
from torchtpu.runtime.chips import chip_named
from torchtpu.runtime.locations import Location

_SECONDS_BETWEEN_PROGRESS = 2.0


class _Check:
    def __init__(self, destination: Path, chip: str, limit: int, script: str) -> None:
        self._destination, self._script = destination, script
        self._ledger = Ledger(chip_named(chip))
        self._counter = StepCounter(limit, self._show_progress)
        self._watcher = Watcher(self._ledger, self._counter, script, self._before_compile)
        self._last_progress = 0.0
        self._is_stopped = False

    def _show_progress(self) -> None:
        if time.monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = time.monotonic()
            done = f"steps: {self._counter.steps}, programs: {len(self._ledger.launches)}"
            print(f"torchtpu check: {done}", file=sys.__stderr__, flush=True)

    def _before_compile(self, if_it_aborts: Finding | None) -> None:
        self._show_progress()
        if if_it_aborts:
            self._write([if_it_aborts], peak_bytes=0)
        else:
            self._destination.unlink()

    def _write(self, findings: list[Finding], peak_bytes: int) -> None:
        chip, programs = self._ledger.chip, len(self._ledger.launches)
        progress = programs, self._counter.steps, self._is_stopped
        report = Report(chip.name, chip.hbm_bytes, findings, peak_bytes, *progress)
        self._destination.write_text(report.as_json())

    def run(self) -> None:
        self._counter.install()
        events.listeners.append(self._watcher.listen)
        process = os.getpid()
        with startup.replaced_hooks(**self._watcher.hooks()):
            findings = list(self._run_script())
        findings += [*self._watcher.findings(), *self._source_findings()]
        if os.getpid() == process:
            self._write(findings, self._ledger.peak()[0])

    def _run_script(self) -> Iterator[Finding]:
        try:
            try:
                runpy.run_path(self._script, run_name="__main__")
            except LimitReached:
                self._is_stopped = True
            except SystemExit as error:
                if error.code:
                    raise
            device.synchronize()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            yield self._failure(error)
        else:
            if not self._ledger.launches:
                message = "The script computed nothing on the tpu device"
                remedy = 'Move its model and data with .to("tpu").'
                yield Finding("unused_device", self._script, 1, message, remedy)

    def _failure(self, error: BaseException) -> Finding:
        frames = traceback.extract_tb(error.__traceback__)[::-1]
        at = locations.innermost(Location(f.filename, f.lineno or 1) for f in frames)
        if isinstance(error, SyntaxError) and error.filename:
            at = Location(error.filename, error.lineno or 1)
        remedy = "Fix the error, whose traceback is above, and check again."
        if isinstance(error, torch.OutOfMemoryError):
            remedy = "It is too large for this machine. Size it with torchtpu.estimate."
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
        return Finding("script_error", *(at or (self._script, 1)), message, remedy)

    def _source_findings(self) -> Iterator[Finding]:
        folder = Path(self._script).parent
        files = {
            vars(module).get("__file__") or "" for module in list(sys.modules.values()) if module
        }
        own = {f for f in files if f.endswith(".py") and Path(f).is_relative_to(folder)}
        for file in (self._script, *sorted(filter(locations.is_users, own - {self._script}))):
            with contextlib.suppress(SyntaxError):  # Running it has reported that.
                yield from cuda_only.findings_in(file)


def main() -> None:
    _, destination, chip, limit, *sys.argv[:] = sys.argv
    script = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(script)
    _Check(Path(destination), chip, int(limit), script).run()


if __name__ == "__main__":
    main()
