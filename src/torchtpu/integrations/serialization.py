"""`torch.save` truncates its file before it reads any tensor, and a read may raise a late error.

So the file is opened only once every tensor is known to be readable. An error that has nothing to
do with them waits until the file is whole.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import serialization

from torchtpu.integrations.patching import around
from torchtpu.native import core

# Before PyTorch's own taggers, which end the search.
_PRIORITY = 5


class _Saving:
    def __init__(self) -> None:
        self.late_error: Exception | None = None
        self._has_waited = False

    def admit(self, storage: torch.UntypedStorage) -> None:
        if not self._has_waited and not core().is_capturing():
            self._has_waited = True
            try:
                core().synchronize()
            except Exception as error:
                self.late_error = error
        core().raise_if_unreadable(storage)


_saving: contextvars.ContextVar[_Saving | None] = contextvars.ContextVar("saving", default=None)


class _OpenedLate:
    """Both of PyTorch's formats pickle the object before they do anything else to the file."""

    def __init__(self, open_now: Callable[[], Any]) -> None:
        self._open_now, self._unwritten = open_now, list[bytes]()

    def write(self, data: bytes) -> None:
        (self._file.write if "_file" in vars(self) else self._unwritten.append)(bytes(data))

    @functools.cached_property
    def _file(self) -> Any:
        file = self._open_now()
        for data in self._unwritten:
            file.write(data)
        return file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextlib.contextmanager
def _writing(open_target: Callable[[], Any], target: Any) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        stack.callback(_saving.reset, _saving.set(saving := _Saving()))

        def open_now() -> Any:
            return stack.enter_context(open_target())

        yield _OpenedLate(open_now) if serialization._is_path(target) else open_now()
    if saving.late_error:
        saving.late_error.add_note("torch.save has written its file. An earlier op caused this.")
        raise saving.late_error


@around(serialization, "_open_zipfile_writer")
def _open_archive(original: Any, target: Any) -> Any:
    return _writing(functools.partial(original, target), target)


@around(serialization, "_open_file_like")
def _open_plain_file(original: Any, target: Any, mode: str) -> Any:
    open_target = functools.partial(original, target, mode)
    return _writing(open_target, target) if "w" in mode else open_target()


def _admit(storage: Any) -> None:
    if (saving := _saving.get()) and storage.device.type == "tpu":
        saving.admit(storage)


serialization.register_package(_PRIORITY, _admit, lambda *_: None)
