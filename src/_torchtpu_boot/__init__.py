"""Entry points that must run without importing torchtpu, since that registers the device."""

import importlib
import os
import warnings
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7x",
}

# The command line turns this off: it must work where the device cannot be registered.
registers_on_import = True


def find_chips() -> list[str]:
    """The generation of each TPU chip on the PCI bus. Looking does not claim them."""
    devices = (
        (vendor.parent / "device").read_text().strip()
        for vendor in sorted(_PCI_DEVICES.glob("*/vendor"))
        if vendor.read_text().strip() == _GOOGLE_VENDOR
    )
    return [_GENERATIONS[device] for device in devices if device in _GENERATIONS]


def autoload() -> None:
    """Called by `import torch`, which no failure of ours may break."""
    try:
        if os.environ.get("TORCH_TPU_PLATFORM") or find_chips():
            importlib.import_module("torchtpu")
    except Exception as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # Under -W error a warning would raise.
            warnings.warn(f"torchtpu could not register the tpu device: {error}", stacklevel=2)


def main() -> int:
    global registers_on_import
    registers_on_import = False
    try:
        cli = importlib.import_module("torchtpu.cli")
    finally:
        registers_on_import = True
    status: int = cli.main()
    return status
