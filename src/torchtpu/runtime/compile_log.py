"""When each program was compiled or loaded, and for which op, while a profile wants to know."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

from torchtpu.native.protocol import Origin


@dataclasses.dataclass
class Entry:
    name: str
    origin: Origin
    thread: int
    start: int
    # None while it goes on.
    end: int | None = None


entries: list[Entry] | None = None


@contextlib.contextmanager
def noting(verb: str, program: str, origin: Origin | None) -> Iterator[None]:
    if origin is None or (log := entries) is None:
        yield
        return
    name = f"{verb} {program} for {origin.line}" if origin.line else f"{verb} {program}"
    log.append(entry := Entry(name, origin, threading.get_native_id(), time.time_ns()))
    try:
        yield
    finally:
        entry.end = time.time_ns()
