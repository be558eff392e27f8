"""Frees, or else ends, a process whose collective can never finish, wherever its main thread is."""

import atexit
import collections
import functools
import os
import sys
import threading
import time
from typing import Any

from torchtpu.native import core
from torchtpu.runtime import jax_internals
from torchtpu.runtime.job import Job

_SECONDS_BETWEEN_ROUNDS = 0.25
# A script that has been told may still tidy up, even where the device's queue is stuck for good.
_SECONDS_TO_NOTICE, _SECONDS_TO_TIDY_UP = 2.0, 30.0

_unfinished: collections.deque[Any] = collections.deque()
_is_reported = False


def watch(collective: Any) -> None:
    _unfinished.append(collective)


def note_reported() -> None:
    global _is_reported
    _is_reported = True


def is_healthy() -> bool:
    """False after a fault, and while an exception unwinds, when peers may never answer."""
    return not (_is_reported or hasattr(sys, "last_value") or sys.exception())


@functools.cache
def start(job: Job) -> None:
    stop = threading.Event()
    thread = threading.Thread(None, _patrol, "torchtpu-watchdog", [job, stop], daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(stop.set)
    atexit.register(_leave, job)


def _patrol(job: Job, stop: threading.Event) -> None:
    while not stop.wait(_SECONDS_BETWEEN_ROUNDS):
        job.peers.receive()
        while _unfinished and _unfinished[0].is_finished():
            _unfinished.popleft()
        if _unfinished and (stall := _unfinished[0].stall()):
            _resolve(_unfinished[0], stall, job, stop)


def _resolve(launch: Any, stall: Exception, job: Job, stop: threading.Event) -> None:
    """A rank that has lost a peer is told at its next read, however long it takes to make one."""
    if not launch.has_lost_peer():
        if stop.wait(_SECONDS_TO_NOTICE):
            return
        if not _is_reported:
            _end(stall)
    deadline = time.monotonic() + _SECONDS_TO_TIDY_UP
    while not launch.is_finished():
        if time.monotonic() > deadline and launch.seconds_overdue() > 0:
            _end(stall)
        job.abandon_collectives()
        if stop.wait(_SECONDS_BETWEEN_ROUNDS):
            return


def _end(error: BaseException) -> None:
    print(f"torchtpu: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1)


def _leave(job: Job) -> None:
    """Peers may still be waiting for what this rank has launched."""
    if core().is_in_bad_fork():
        return
    jax_internals.never_destroy(job.devices[0].client)  # That would wait for a stuck collective.
    try:
        if is_healthy():
            core().drain()
    finally:
        job.leave(is_healthy())
