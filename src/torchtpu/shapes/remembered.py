"""Keeps which dimensions vary in the disk cache, so that a restart pads from its first step."""

import functools
import json
from typing import Any

import torch

from torchtpu.cache import disk
from torchtpu.shapes.history import Lesson

_MOST_DIMENSIONS = 4096


def recall(name: int) -> Lesson | None:
    """None unless an earlier process found that this dimension varies."""
    if torch.are_deterministic_algorithms_enabled():  # Padding changes the order of sums.
        return None
    found = _from_earlier_processes().get(str(name))
    return Lesson(*found) if found else None


def keep(name: int, lesson: Lesson) -> None:
    """If two processes write at once, what one of them learned is learned again later."""
    _from_earlier_processes()  # Or it would take in what this process has learned.
    known = _read()
    known.pop(str(name), None)
    latest = [*known.items(), (str(name), lesson)][-_MOST_DIMENSIONS:]
    disk.store_notes(json.dumps(dict(latest)).encode())


def _read() -> dict[str, Any]:
    return dict(json.loads(disk.load_notes() or "{}"))


_from_earlier_processes = functools.cache(_read)
