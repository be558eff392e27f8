"""The threads that compile and load programs while recording goes on. XLA releases the GIL."""

import functools
import math
import queue
import threading
import time
import typing
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from torchtpu.programs import waiting_line
from torchtpu.runtime import environment

T = TypeVar("T")

# At exit, queued programs are still worth this long: the next run finds them on disk.
_SECONDS_AT_EXIT = 10.0
_SECONDS_BETWEEN_UPDATES = 0.1
_THREAD_NAME = "torchtpu-compile"

_unfinished: set["Task"] = set()
_exit_deadline = math.inf


@functools.cache
def _pool(is_awaited: bool) -> queue.SimpleQueue[Callable[[], None]]:
    """A program that nothing waits for must not hold up one that the device needs.

    A `ThreadPoolExecutor` refuses work once the main thread has ended, although others run on.
    """
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            jobs.get()()

    workers = environment.compile_workers()
    for _ in range(workers if is_awaited else max(1, workers // 2)):
        threading.Thread(target=work, name=_THREAD_NAME, daemon=True).start()
    return jobs


class Task(Generic[T]):
    """Work that has been handed to a pool: `protocol.Pending`."""

    def __init__(
        self, work: Callable[[], T], is_awaited: bool, after: Sequence["Task"] = ()
    ) -> None:
        """`after` are earlier tasks of the same pool."""
        self.result: T | None = None
        self.error: BaseException | None = None
        self.is_done = False
        self._work, self._after = work, after
        self._has_left_pool = threading.Event()
        _unfinished.add(self)
        try:
            _pool(is_awaited).put(self._run_in_pool)
        except RuntimeError:  # No thread can start, since the interpreter is shutting down.
            self._leave_pool()

    def wait(self) -> None:
        # A finalizer on a pool's thread may be in the way of the very work that it waits for.
        if not threading.current_thread().name.startswith(_THREAD_NAME):
            with waiting_line.shown() as update:
                while not self._has_left_pool.is_set():
                    update(len(_unfinished))
                    self._has_left_pool.wait(_SECONDS_BETWEEN_UPDATES)
        self._run()

    def get(self) -> T:
        self.wait()
        if self.error:
            raise self.error
        return typing.cast(T, self.result)

    def _run(self) -> None:
        if self.is_done:
            return
        try:
            self.result = self._work()
        except Exception as error:
            self.error = error
        self.is_done = True

    def _run_in_pool(self) -> None:
        try:
            for earlier in self._after:
                earlier._has_left_pool.wait()
            if time.monotonic() < _exit_deadline:
                self._run()
        finally:
            self._leave_pool()

    def _leave_pool(self) -> None:
        _unfinished.discard(self)
        self._has_left_pool.set()


def wait() -> None:
    for task in _unfinished.copy():
        task.wait()


def close() -> None:
    """A thread that is compiling at exit would abort the process. Later, only a wait does work."""
    global _exit_deadline
    _exit_deadline = time.monotonic() + _SECONDS_AT_EXIT
    for task in _unfinished.copy():
        task._has_left_pool.wait()
    _exit_deadline = -math.inf
