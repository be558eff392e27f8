"""The TPU generations that programs can be checked for, and that the stand-in can emulate."""

from typing import NamedTuple

_GIB = 1 << 30


class Chip(NamedTuple):
    name: str
    # libtpu's name for the generation.
    family: str
    # The number of dimensions of a slice.
    rank: int
    # What the compiler lets one device use. A v7x chip is two devices.
    hbm_bytes: int
    # The side of the square matrix unit.
    mxu_size: int
    # JAX's name for it, and the cores of one device.
    kind: str
    cores: int = 1
    # The most that a float32 reciprocal is off, in units of the last place, by JAX's own table.
    reciprocal_error: float = 1.5


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "v5e", 2, int(15.75 * _GIB), 128, "TPU v5 lite", 1, 198),
        Chip("v5p", "v5p", 3, int(95.74 * _GIB), 128, "TPU v5", 2, 40),
        Chip("v6e", "v6e", 2, int(31.25 * _GIB), 256, "TPU v6 lite"),
        Chip("v7x", "tpu7x", 3, int(94.75 * _GIB), 256, "TPU7x"),
    )
}


def chip_named(name: str) -> Chip:
    key = str(name).strip().lower()
    for chip in CHIPS.values():
        if key in (chip.name, chip.family):
            return chip
    raise ValueError(f"Unknown chip {name!r}. Use one of {', '.join(CHIPS)}.")


def format_bytes(nbytes: int) -> str:
    unit, size = ("GiB", _GIB) if nbytes >= _GIB else ("MiB", 1 << 20)
    return f"{nbytes / size:.2f} {unit}"
