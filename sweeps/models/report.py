"""python -m sweeps.models.report: rewrite the measured block of docs/compatibility.md."""

import importlib.metadata
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.figures import commit, fill, table
from sweeps.cases import load
from sweeps.common_tests.__main__ import FOLDER as COMMON_TESTS
from sweeps.models import LOG
from sweeps.models.building import ARCHITECTURES
from sweeps.report import without_skips

_PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
_MODES = ("strict", "fused", "compiled")


def share(outcomes):
    passed = sum(outcome.is_correct for outcome in outcomes)
    return f"{passed} of {len(outcomes)} ({passed / len(outcomes):.1%})" if outcomes else ""


def summary(outcomes):
    def row(title, chosen):
        return [title, *(share([o for o in chosen if o.check == mode]) for mode in _MODES)]

    families = sorted({outcome.suite for outcome in outcomes})
    rows = [row(family, [o for o in outcomes if o.suite == family]) for family in families]
    rows.append(row("**all**", outcomes))
    return table(["Family", *map(str.title, _MODES)], rows)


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
    return table(["Architecture", "Modes", "Result"], rows)


def verdicts(device):
    """For each test that was not skipped, whether it passed."""
    cases = ElementTree.parse(COMMON_TESTS / f"{device}.xml").iter("testcase")
    return {
        f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}": not any(
            child.tag in ("failure", "error") for child in case
        )
        for case in cases
        if case.find("skipped") is None
    }


def common_tests():
    on_cpu = verdicts("cpu")
    counted = {name: passed for name, passed in verdicts("tpu").items() if on_cpu.get(name, True)}
    failed = [f"- `{name}`\n" for name, passed in sorted(counted.items()) if not passed]
    passed = len(counted) - len(failed)
    rate = f"{passed} of {len(counted)} ({passed / len(counted):.1%})"
    heading = f"Of the `ModelTesterMixin` tests, {rate} pass.{' These fail:' if failed else ''}\n"
    parts = [heading, "".join(failed)] if failed else [heading]
    if missed := sorted(name for name in on_cpu.keys() - counted.keys() if on_cpu[name]):
        names = ", ".join(f"`{name}`" for name in sorted({n.partition(".")[2] for n in missed}))
        text = f"Another {len(missed)} pass on the CPU, and were skipped or not run: {names}."
        parts.append(textwrap.fill(text, 100) + "\n")
    return "\n".join(parts)


def left_out(logged):
    statuses = {(outcome.entry, outcome.check): outcome.status for outcome in logged}
    shrunk = {outcome.entry for outcome in without_skips(logged)}
    missed = {mode: sum((name, mode) not in statuses for name in shrunk) for mode in _MODES}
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
        common_tests(),
        left_out(logged),
    ]
    fill(_PAGE, "\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
