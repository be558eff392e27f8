"""Parses the command line and runs a command."""

import argparse
import sys

from torchtpu import native
from torchtpu.native.folders import program_folder
from torchtpu.runtime import cache_files


def _build() -> None:
    print(native.build())


def _cache_info() -> None:
    entries = cache_files.entries()
    megabytes = sum(entry.nbytes for entry in entries) / 2**20
    print(f"folder:   {program_folder()}")
    print(f"programs: {len(entries)}")
    print(f"size:     {megabytes:.1f} MB of {cache_files.size_limit() >> 20} MB")


def _cache_clear() -> None:
    count = len(cache_files.entries())
    cache_files.trim(0)
    print(f"Removed {count} programs from {program_folder()}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchtpu", description="Tools for PyTorch's tpu device.")
    commands = parser.add_subparsers(required=True, metavar="command")
    build = commands.add_parser("build", help="build the C++ core now, and not at first import")
    build.set_defaults(run=_build)
    cache = commands.add_parser("cache", help="inspect or empty the cache of compiled programs")
    actions = cache.add_subparsers(required=True, metavar="action")
    actions.add_parser("info", help="show its folder and size").set_defaults(run=_cache_info)
    actions.add_parser("clear", help="remove every program").set_defaults(run=_cache_clear)
    return parser


def main() -> int:
    try:
        _parser().parse_args().run()
    except (OSError, RuntimeError, ValueError) as error:
        print(f"torchtpu: error: {error}", file=sys.stderr)
        return 1
    return 0
