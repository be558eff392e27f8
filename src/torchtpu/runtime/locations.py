"""Finds the line of the user's own code that led to the present call."""

import contextlib
import functools
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_OURS = str(Path(__file__).parent.parent)
_LIBRARIES = (
    *site.getsitepackages(),
    str(site.getusersitepackages()),
    sysconfig.get_path("stdlib"),
    _OURS,
)
_PLUMBING = (f"{_OURS}/", f"{Path(torch.__file__).parent}/", contextlib.__file__)


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def is_users(file: str) -> bool:
    return Path(file).is_file() and is_users_or_a_cell(file)


@functools.cache
def is_users_or_a_cell(file: str) -> bool:
    """A notebook gives each cell the name of a file that does not exist."""
    path = Path(file).resolve()
    return not file.startswith("<") and not any(
        path.is_relative_to(Path(folder).resolve()) for folder in _LIBRARIES
    )


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def stack() -> list[Location]:
    """Innermost first. Autograd's thread works for the main one, so that one's frames follow."""
    tops = [sys._getframe(1)]  # Its own would be in a cycle, and keep its callers' tensors alive.
    if is_in_backward():
        tops.append(sys._current_frames()[threading.main_thread().ident or 0])
    return [
        Location(frame.f_code.co_filename, line)
        for top in tops
        for frame, line in traceback.walk_stack(top)
        if not frame.f_code.co_filename.startswith("<")
    ]


def innermost(locations: Iterable[Location]) -> Location | None:
    return next((location for location in locations if is_users(location.file)), None)


def here() -> Location | None:
    return innermost(stack())


def users_and_librarys() -> tuple[Location | None, Location | None]:
    """The user's line, and the innermost one of a library that it calls, other than PyTorch."""
    lines = [each for each in stack() if not each.file.startswith(_PLUMBING)]
    users = next((each for each in lines if is_users_or_a_cell(each.file)), None)
    return users, lines[0] if lines and lines[0] != users else None
