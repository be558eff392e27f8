"""What is known about sizes before any op has met them: the setting, token ids, and marks."""

import collections
import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from torchtpu.native import core
from torchtpu.native.protocol import Padding
from torchtpu.runtime.notices import warn_once
from torchtpu.shapes import callers
from torchtpu.shapes.buckets import bucket

# A loader may run some batches ahead.
_BATCHES_KEPT = 16
_STEADY_ITERATIONS, _MUCH_WASTE, _SHORT_LENGTH = 50, 1.25, 32
_ID_TYPES = (torch.int64, torch.int32, torch.bool)


class Setting(enum.Enum):
    OFF = False
    WHEN_SIZES_VARY = True
    ALWAYS = "always"


class Length(NamedTuple):
    # 0 stands for its bucket.
    bound: int
    # Whether an equal size is padded at first sight, or only once it is seen to vary.
    spreads: bool = True


_setting = Setting.WHEN_SIZES_VARY
_recent: collections.deque[dict[int, Length]] = collections.deque(maxlen=_BATCHES_KEPT)
# By their sizes, the lengths of the latest batches.
lengths: dict[int, Length] = {}
# The length of the latest ids, and the iterations in which it has come since another did.
_steady: tuple[int, set[int]] = 0, set()


def setting() -> Setting:
    return _setting


def switch(new: Setting) -> None:
    global _setting
    core().set_padding(Padding.DROP if new is Setting.OFF else Padding.SEEK)
    if Setting.ALWAYS in (_setting, new) and new is not _setting:
        forget_lengths()
        core().forget_plans(None)
    _setting = new


@contextlib.contextmanager
def exact_shapes() -> Iterator[None]:
    """For this thread alone, so that the user's setting is never touched."""
    did = core().exchange_drops_padding(True)
    try:
        yield
    finally:
        core().exchange_drops_padding(did)


def input_axes(dtype: torch.dtype, rank: int) -> range:
    """Those of an input that are padded from the first step, by the usual layouts."""
    if _setting is not Setting.ALWAYS:
        return range(1, 2 if rank == 2 and dtype in _ID_TYPES else 1)
    if not (dtype.is_floating_point or dtype.is_complex):
        return range(min(rank, 2))
    return range({0: 0, 1: 0, 3: 2}.get(rank, 1))


def pads_only_lengths(size: int) -> bool:
    """Whether a batch of this size is left alone, although ids have had it as their length."""
    return _setting is not Setting.ALWAYS and not (size in lengths and lengths[size].bound)


def note_ids(batch: int, length: int) -> None:
    sizes = [size for size in (batch * (_setting is Setting.ALWAYS), length) if size > 1]
    if all(size in lengths for size in sizes) or not callers.current().is_building_module:
        note_inputs(sizes)
        _warn_if_wasteful(length)


def note_inputs(sizes: Iterable[int]) -> None:
    _note({size: Length(0) for size in sizes})


def note_mark(tensor: torch.Tensor, size: int, bound: int) -> None:
    """The bound itself is on the tensor's buffer. This is for sizes that change along with it."""
    is_input = size in lengths and lengths[size].spreads and bound <= bucket(size)
    _note(entry := {size: Length(bound, is_input or _setting is Setting.ALWAYS)})
    weakref.finalize(tensor, _drop, entry).atexit = False


def announce(bounds: Mapping[int, int]) -> None:
    """For sizes that are known to vary, so that no place has to learn that."""
    _note({size: Length(bound) for size, bound in bounds.items()})


def forget_lengths() -> None:
    _recent.clear()
    _merge()


def _note(entry: dict[int, Length]) -> None:
    # A mark must outlast the upload of its batch's other tensors.
    is_new = any(size not in lengths or length.bound for size, length in entry.items())
    if is_new:
        _recent.append(entry)
        _merge()


def _drop(entry: dict[int, Length]) -> None:
    entry.clear()
    _merge()


def _merge() -> None:
    global lengths
    lengths = {size: length for entry in [*_recent] for size, length in [*entry.items()]}
    core().set_lengths({size: length.bound for size, length in lengths.items()})


def _warn_if_wasteful(length: int) -> None:
    global _steady
    if length > 1 and length != _steady[0]:
        _steady = length, set()
    is_wasteful = length > _SHORT_LENGTH and bucket(length) > _MUCH_WASTE * length
    if is_wasteful and len(iterations := _steady[1]) < _STEADY_ITERATIONS:
        iterations.add(core().iteration())
        if len(iterations) == _STEADY_ITERATIONS and _setting is Setting.WHEN_SIZES_VARY:
            warn_once(
                "steady length",
                f"This job's ids and masks keep the length {length}, which tpu pads to "
                f"{bucket(length)}. If no shape varies, torch.tpu.set_dynamic_shapes(False) or "
                "TORCH_TPU_DYNAMIC_SHAPES=0 keeps it exact.",
            )
