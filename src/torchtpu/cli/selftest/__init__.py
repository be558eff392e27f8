"""`torchtpu selftest`: tries what only the present device can settle, and writes a report."""

import contextlib
import io
import re
import subprocess
import sys
import time
from pathlib import Path

from torchtpu.cli.doctor import doctor
from torchtpu.cli.selftest import chip, numbers, ranks, timings
from torchtpu.cli.selftest.checks import CHECKS
from torchtpu.cli.selftest.report import without_private_parts
from torchtpu.runtime import tpu_host
from torchtpu.runtime.platform import chosen_platform

__all__ = ["CHECKS", "chip", "numbers", "ranks", "selftest", "timings"]

FINDING = "finding: "
_SECONDS_FOR_EACH, _SECONDS_TO_END = 180, 40
_RANKS = {"cpu": 4, "cuda": 1}
_ERROR = re.compile(r"\w*(Error|Exception): .*|^F\d{4} .*", re.MULTILINE)


def _outcome(name: str) -> tuple[str, str]:
    """In a process of its own, since a TPU's faults include aborts and hangs."""
    command = [sys.executable, "-m", __name__, name]
    if CHECKS[name].needs_ranks:
        count = _RANKS.get(chosen_platform()) or len(tpu_host.visible_chips())
        if count < 2 or count % 2:
            return "skipped", "it needs an even number of chips"
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command[2:2] = [*launcher, f"--nproc-per-node={count}", "-m"]
    pipes = subprocess.PIPE
    with subprocess.Popen(
        command, stdout=pipes, stderr=pipes, text=True, errors="replace"
    ) as child:
        try:
            output, errors = child.communicate(timeout=_SECONDS_FOR_EACH)
        except subprocess.TimeoutExpired:
            child.terminate()  # A launcher then ends its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
            child.kill()
            return "FAILED", f"it did not finish in {_SECONDS_FOR_EACH} s"
    if child.returncode == 0:
        return "ok", output.rpartition(FINDING)[2].partition("\n")[0]
    first = _ERROR.search(errors.rpartition("Traceback")[2] if len(command) == 4 else errors)
    why = errors[first.start() :] if first else errors[-400:]
    return (
        "FAILED",
        f"status {child.returncode}: {' '.join(without_private_parts(why).split())[:400]}",
    )


def selftest(report: Path, only: str = "") -> int:
    if not (names := [name for name in CHECKS if only in name]):
        raise ValueError(f"No check has {only!r} in its name. They are: {'; '.join(CHECKS)}.")
    with report.open("w") as file:

        def say(text: str) -> None:
            for stream in (sys.stdout, file):
                print(without_private_parts(text), file=stream, flush=True)

        with contextlib.redirect_stdout(io.StringIO()) as findings:
            doctor()
        say(findings.getvalue())
        verdicts = []
        for name in names:
            start = time.monotonic()
            verdict, finding = _outcome(name)
            verdicts.append(verdict)
            seconds = time.monotonic() - start
            say(f"{verdict:<8}{name} ({seconds:.0f} s)" + (finding and f"\n{'':<8}{finding}"))
        say(f"\n{verdicts.count('ok')} of {len(names)} checks passed.")
    print(f"The report is in {report}. Paste it into a bug.")
    return int("FAILED" in verdicts)
