"""Lets one of several processes make a file while the others wait for it."""

import _thread
import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_TOUCHES = 0.01, 0.2
# A holder that leaves its lock file untouched for this long has been suspended.
_SECONDS_OF_SILENCE = 3.0


@contextlib.contextmanager
def turn(lock: Path, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits only for a holder that is running, so the block must be safe to run twice at once."""
    with lock.open("a") as file, contextlib.ExitStack() as held:
        if _acquire(file, on_waiting):
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may share the file.
            held.callback(lock.unlink, missing_ok=True)
            held.callback((is_over := threading.Event()).set)
            # `Thread.start` would wait for the thread, where a finalizer may be waiting for us.
            _thread.start_new_thread(_keep_touching, (os.dup(file.fileno()), is_over))
        yield


def _acquire(file: IO[str], on_waiting: Callable[[], None]) -> bool:
    if _try_to_lock(file):
        return True
    on_waiting()
    last_touch, deadline = None, 0.0
    while not _try_to_lock(file):
        # Another host's clock may differ, so only a change counts.
        if (touch := os.fstat(file.fileno()).st_mtime_ns) != last_touch:
            last_touch, deadline = touch, time.monotonic() + _SECONDS_OF_SILENCE
        elif time.monotonic() > deadline:
            return False
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return True


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Released even if we are killed.
    except BlockingIOError:
        return False
    return True


def _keep_touching(descriptor: int, is_over: threading.Event) -> None:
    with open(descriptor, "a"), contextlib.suppress(OSError):
        while not is_over.wait(_SECONDS_BETWEEN_TOUCHES):
            os.utime(descriptor)
