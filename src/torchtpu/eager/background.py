"""The thread that compiles fused programs while the loop goes on. XLA releases the GIL."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

# At exit, queued programs are still worth this long: the next run finds them on disk.
_SECONDS_AT_EXIT = 10.0

# The pool joins its thread at exit. A daemon thread that is compiling then aborts the process.
_pool = concurrent.futures.ThreadPoolExecutor(1, "torchtpu-compile")
_unfinished: set[concurrent.futures.Future[None]] = set()
_exit_deadline = float("inf")


def submit(job: Callable[..., None], *arguments: Any) -> None:
    def run() -> None:
        if time.monotonic() < _exit_deadline:
            job(*arguments)

    with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
        future = _pool.submit(run)
        _unfinished.add(future)
        future.add_done_callback(_unfinished.discard)


def wait() -> None:
    concurrent.futures.wait(_unfinished.copy())


def _start_exit_clock() -> None:
    global _exit_deadline
    _exit_deadline = time.monotonic() + _SECONDS_AT_EXIT


# Unlike `atexit`, this runs before the pool is joined.
threading._register_atexit(_start_exit_clock)  # type: ignore[attr-defined]
