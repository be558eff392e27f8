"""Entry points that must run without importing torchtpu, since that registers the device."""

import importlib
import os
import warnings

import _torchtpu_early
from _torchtpu_early.chips import is_tpu_vm


def autoload() -> None:
    """Called by `import torch`, which no failure of ours may break."""
    try:
        if os.environ.get("TORCH_TPU_PLATFORM") or is_tpu_vm():
            importlib.import_module("torchtpu")
    except Exception as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # Under -W error a warning would raise.
            warnings.warn(f"torchtpu could not register the tpu device: {error}", stacklevel=2)


def main() -> int:
    _torchtpu_early.registers_on_import = False
    try:
        cli = importlib.import_module("torchtpu.cli")
    finally:
        _torchtpu_early.registers_on_import = True
    status: int = cli.main()
    return status
