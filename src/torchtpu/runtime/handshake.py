"""Waits for libtpu to connect a slice's chips, which it may otherwise do for ever."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist

from torchtpu.runtime import libtpu_flags

_DEFAULT_SECONDS = 300.0
_SECONDS_BETWEEN_LOOKS = 0.1


def finish(start: Callable[[], Any], timeout: float, ended: Callable[[], Collection[int]]) -> Any:
    """The result of `start`. `timeout` is the job's, and `ended` gives the ranks that have gone."""
    if timeout == dist.constants.default_pg_timeout.total_seconds():  # Long, for idle chips.
        timeout = _DEFAULT_SECONDS
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    # Nothing can interrupt libtpu, so the process must be able to exit without this thread.
    threading.Thread(None, _run, "torchtpu-handshake", [start, outcome], daemon=True).start()
    deadline = time.monotonic() + timeout
    while not concurrent.futures.wait([outcome], _SECONDS_BETWEEN_LOOKS).done:
        if time.monotonic() > deadline:
            raise _error(f"timed out after {timeout:g} s, which init_process_group's timeout sets")
        if ranks := ended():
            raise _error(f"cannot finish: rank {min(ranks)} has ended. See its log")
    try:
        return outcome.result()
    except RuntimeError as error:
        raise RuntimeError(f"{error}\n{libtpu_flags.remedy_for_failed_handshake()}") from error


def _run(start: Callable[[], Any], outcome: concurrent.futures.Future[Any]) -> None:
    try:
        outcome.set_result(start())
    except Exception as error:
        outcome.set_exception(error)


def _error(what: str) -> Exception:
    return dist.DistBackendError(
        f"libtpu's handshake between the ranks {what}. {libtpu_flags.remedy_for_failed_handshake()}"
    )
