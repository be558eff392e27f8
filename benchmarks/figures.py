"""Formats figures, says where they were measured, and writes them into the docs."""

import importlib.metadata
import os
import re
import statistics
import subprocess
from pathlib import Path

REPEATS = 3


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax"))
    return (
        f"{os.cpu_count()} cores of {processor[1] if processor else 'a CPU'}, {', '.join(versions)}"
    )


def commit():
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def verdict(what, ratio, lowest=None, highest=None):
    """Targets are printed, and stay out of the docs."""
    is_met = ratio >= lowest if lowest else ratio <= highest
    target = f"at least {lowest}" if lowest else f"at most {highest}"
    return f"{what}: {ratio:.2f}, for {target}: {'met' if is_met else 'MISSED'}"


def with_spread(values):
    """The median of the repeats, then the least and the greatest."""
    middle, low, high = (
        f"{value:.3g}" if value < 100 else f"{value:.0f}"
        for value in (statistics.median(values), min(values), max(values))
    )
    return middle if low == high else f"{middle} ({low}\N{EN DASH}{high})"


def fill(page, measured, block="measured"):
    """Replace one of the page's marked blocks."""
    begin, end = (f"<!-- {block}: {edge} -->\n" for edge in ("begin", "end"))
    before, rest = page.read_text().split(begin)
    page.write_text(before + begin + measured + end + rest.split(end)[1])
    print(measured)
