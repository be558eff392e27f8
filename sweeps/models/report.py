"""python -m sweeps.models.report: rewrite the measured block of docs/compatibility.md."""

import importlib.metadata
import textwrap
from pathlib import Path

from benchmarks.figures import commit, fill, table
from sweeps.cases import load
from sweeps.models import LOG
from sweeps.models.building import ARCHITECTURES
from sweeps.models.checking import MODES
from sweeps.report import without_skips

_PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"


def share(outcomes):
    passed = sum(outcome.is_correct for outcome in outcomes)
    return f"{passed} of {len(outcomes)} ({passed / len(outcomes):.1%})" if outcomes else ""


def summary(outcomes):
    def row(title, chosen):
        return [title, *(share([o for o in chosen if o.check == mode]) for mode in MODES)]

    families = sorted({outcome.suite for outcome in outcomes})
    rows = [row(family, [o for o in outcomes if o.suite == family]) for family in families]
    rows.append(row("**all**", outcomes))
    return table(["Family", *map(str.title, MODES)], rows)


def exceptions(outcomes):
    found = {}
    for outcome in outcomes:
        on_host = ", ".join(f"`{op}`" for op in outcome.host_fallbacks)
        if not outcome.is_correct:
            reason = f"Fails: {outcome.message.partition(' Mismatched')[0][:120]}"
            found.setdefault((outcome.entry, reason), []).append(outcome.check)
        elif on_host:
            found.setdefault((outcome.entry, f"On the host: {on_host}"), []).append(outcome.check)
    rows = [[name, ", ".join(modes), why] for (name, why), modes in sorted(found.items())]
    return table(["Architecture", "Modes", "Result"], rows) if rows else "No op ran on the host.\n"


def left_out(logged):
    statuses = {(outcome.entry, outcome.check): outcome.status for outcome in logged}
    shrunk = {outcome.entry for outcome in without_skips(logged)}
    missed = {mode: sum((name, mode) not in statuses for name in shrunk) for mode in MODES}
    lines = [f"{mode.title()} was not run on {n} of them." for mode, n in missed.items() if n]
    if untraced := sorted(name for name in shrunk if statuses.get((name, "compiled")) == "skip"):
        lines.append(f"These do not compile on the CPU: {', '.join(untraced)}.")
    unshrunk = ", ".join(sorted({*ARCHITECTURES} - shrunk))
    lines.append(f"These could not be shrunk, and were not tried: {unshrunk}.")
    return textwrap.fill(" ".join([f"{len(shrunk)} architectures were built.", *lines]), 100)


def main():
    logged = load(LOG)
    outcomes = without_skips(logged)
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("transformers", "torch"))
    parts = [
        f"Measured at commit {commit()} with {' and '.join(versions)}, on XLA's CPU client.\n",
        summary(outcomes),
        exceptions(outcomes),
        left_out(logged),
    ]
    fill(_PAGE, "\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
