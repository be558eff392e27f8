"""Finds TPU chips on the PCI bus."""

from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = Path("/dev")
_GOOGLE_VENDOR = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7x",
    "0x007c": "8t",
    "0x0083": "8i",
}


def find_chips() -> list[str]:
    """The generation of each TPU chip that this process can reach. Looking does not claim them."""
    return list(chips_by_address().values())


def chips_by_address() -> dict[str, str]:
    return {folder.name: kind for folder, kind in _on_the_bus().items() if _has_device_file(folder)}


def is_tpu_vm() -> bool:
    """Whether the machine has chips, even if this process can reach none."""
    return bool(_on_the_bus())


def _on_the_bus() -> dict[Path, str]:
    kinds = {
        vendor.parent: (vendor.parent / "device").read_text().strip()
        for vendor in sorted(_PCI_DEVICES.glob("*/vendor"))
        if vendor.read_text().strip() == _GOOGLE_VENDOR
    }
    return {folder: _GENERATIONS[kind] for folder, kind in kinds.items() if kind in _GENERATIONS}


def _has_device_file(folder: Path) -> bool:
    """A container sees the host's whole PCI bus, but has files only for the chips it was given."""
    files = [_DEVICE_FILES / accel.name for accel in folder.glob("accel/accel*")]
    if (group := folder / "iommu_group").is_symlink():
        files.append(_DEVICE_FILES / "vfio" / group.readlink().name)
    return not files or any(map(Path.exists, files))
