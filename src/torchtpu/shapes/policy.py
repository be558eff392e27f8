"""What the user has said about padding: the process's setting, and the marks on tensors."""

import collections
import enum
import weakref
from collections.abc import Iterable

import torch

from torchtpu.native import core
from torchtpu.native.protocol import Padding
from torchtpu.runtime.lru import Lru

# A batch has a few tensors, of a few dimensions each.
_INPUT_SIZES_KEPT = 16
# Sizes up to the first, and multiples of the second, are more likely a batch's or a layer's.
_USUAL_BATCH, _USUAL_WIDTH = 16, 128


class Setting(enum.Enum):
    OFF = False
    WHEN_SIZES_VARY = True
    ALWAYS = "always"


_setting = Setting.WHEN_SIZES_VARY
_announced: Lru[int, int] = Lru(4096)
_marks: dict[object, tuple[int, int]] = {}
_input_sizes: collections.deque[int] = collections.deque(maxlen=_INPUT_SIZES_KEPT)


def setting() -> Setting:
    return _setting


def switch(new: Setting) -> None:
    global _setting
    core().set_padding(Padding.DROP if new is Setting.OFF else Padding.SEEK)
    if Setting.ALWAYS in (_setting, new) and new is not _setting:
        core().forget_unsettled_plans()
        _input_sizes.clear()
    _setting = new


def note_mark(tensor: torch.Tensor, size: int, bound: int) -> None:
    """The bound itself is on the tensor's buffer. This is for sizes that change along with it."""
    _marks[key := object()] = size, bound
    weakref.finalize(tensor, _marks.pop, key).atexit = False
    core().forget_host_work()
    note_input_sizes([size])


def marked_bound(size: int) -> int:
    """That of the latest live mark on a dimension of this size, or 0."""
    return dict(list(_marks.values())).get(size, 0)


def announce(size: int, bound: int) -> None:
    """For a number of rows that is known to vary, so that no place has to learn that."""
    if size > _USUAL_BATCH and size % _USUAL_WIDTH:
        _announced.put(size, bound)


def announced_bound(size: int) -> int:
    return _announced.get(size) or 0


def note_input_sizes(sizes: Iterable[int]) -> None:
    if _setting is Setting.ALWAYS:
        _input_sizes.extend(size for size in sizes if size not in _input_sizes)


def note_upload(dtype: torch.dtype, shape: Iterable[int]) -> None:
    """Ids and masks show a step's sizes before any op does. Floats may be weights."""
    if dtype in (torch.int64, torch.int32, torch.bool):
        note_input_sizes(shape)


def is_input_size(size: int) -> bool:
    return size in _input_sizes


def input_axes(dtype: torch.dtype, rank: int) -> range:
    """Where an input has its batch and its sequence, by the usual layouts."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return range(min(rank, 2))
    return range({0: 0, 1: 0, 3: 2}.get(rank, 1))
