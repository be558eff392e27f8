"""Parses the command line and runs a command."""

import argparse
import sys
from pathlib import Path

from torchtpu import native
from torchtpu.cli import cache
from torchtpu.cli.check import check
from torchtpu.cli.doctor import doctor
from torchtpu.runtime.chips import CHIPS


def _build() -> None:
    print(native.build())


def _selftest(report: Path, only: str) -> int:
    from torchtpu.cli.selftest import selftest  # Builds the core, which the others do not need.

    return selftest(report, only)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchtpu", description="Tools for PyTorch's tpu device.")
    commands = parser.add_subparsers(required=True, metavar="command")
    build = commands.add_parser("build", help="build the C++ core now, and not at first import")
    build.set_defaults(run=_build)
    cache.add_actions(commands.add_parser("cache", help="manage the cache of compiled programs"))
    commands.add_parser("doctor", help="show the set-up and its faults").set_defaults(run=doctor)
    test = commands.add_parser("selftest", help="check and time the device that is present")
    test.add_argument("--report", type=Path, default="torchtpu-selftest.txt", help="where to write")
    test.add_argument("--only", default="", help="run just the checks with this in their names")
    test.set_defaults(run=_selftest)

    checker = commands.add_parser("check", help="find what a script would meet on a TPU")
    checker.add_argument("--chip", default="v6e", help=f"{', '.join(CHIPS)} (default: v6e)")
    checker.add_argument(
        "--steps", type=int, default=20, help="stop after this many; 0 for no limit (default: 20)"
    )
    checker.add_argument("--json", action="store_true", help="print the report as JSON")
    checker.add_argument("script", type=Path)
    checker.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    checker.set_defaults(run=check)
    return parser


def main() -> int:
    options = vars(_parser().parse_args())
    try:
        return options.pop("run")(**options) or 0
    except (OSError, RuntimeError, ValueError) as error:
        print(f"torchtpu: error: {error}", file=sys.stderr)
        return 2
