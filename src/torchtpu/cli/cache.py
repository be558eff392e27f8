"""`torchtpu cache`. The actions that need the device import JAX only when they run."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtpu.cache import files
from torchtpu.native.folders import program_folder


def add_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="action")
    actions.add_parser("info", help="show its folder and size").set_defaults(run=_info)
    actions.add_parser("clear", help="remove every program").set_defaults(run=_clear)
    warm = actions.add_parser(
        "warm", help="compile common ops, or run a script and keep its programs"
    )
    warm.add_argument("script", type=Path, nargs="?")
    warm.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    warm.set_defaults(run=_warm)
    for name, run, purpose in (
        ("export", _export, "write the programs to one file"),
        ("import", _import, "add the programs of a file, which holds executable code"),
    ):
        action = actions.add_parser(name, help=purpose)
        action.add_argument("file", type=Path)
        action.set_defaults(run=run)


def _program_count() -> int:
    return files.count_programs(entry.path for entry in files.entries())


def _info() -> None:
    entries = files.entries()
    megabytes = sum(entry.nbytes for entry in entries) / 2**20
    print(f"folder:   {program_folder()}")
    print(f"programs: {_program_count()}")
    print(f"size:     {megabytes:.1f} MB of {files.size_limit() >> 20} MB")


def _clear() -> None:
    count = _program_count()
    files.trim(0)
    print(f"Removed {count} programs from {program_folder()}")


def _warm(script: Path | None, arguments: Sequence[str]) -> None:
    from torchtpu import device
    from torchtpu.cli.common_ops import run_common_ops
    from torchtpu.device.registration import register

    if not files.size_limit():
        raise RuntimeError("The disk cache is off. Unset TORCH_TPU_CACHE_MAX_MB, or raise it.")
    if script and not script.is_file():
        raise FileNotFoundError(f"There is no script at {script}.")
    files.check_usable()
    register()
    if script:
        _run_script(script, arguments)
    else:
        run_common_ops()
    device.synchronize()
    device.wait_for_compiles()
    print(f"{program_folder()} now has {_program_count()} programs")


def _run_script(script: Path, arguments: Sequence[str]) -> None:
    sys.argv[:] = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1) from None


def _export(file: Path) -> None:
    from torchtpu.cache import archives

    print(f"Wrote {archives.export_to(file)} programs to {file}")


def _import(file: Path) -> None:
    from torchtpu.cache import archives

    print(f"Added {archives.import_from(file)} programs to {program_folder()}")
