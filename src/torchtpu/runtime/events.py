"""Each decision that costs time is one event, with the user's line and a reason.

The log, `torchtpu check` and the profiler all read these. It imports no JAX.
"""

import contextlib
import dataclasses
import enum
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from torchtpu.native.protocol import Origin
from torchtpu.runtime import environment, locations
from torchtpu.runtime.locations import Location


class Kind(enum.Enum):
    COMPILE = "compile"
    LOAD = "load"
    CUT = "cut"
    PADDING = "padding"
    FALLBACK = "fallback"
    RETRACE = "retrace"
    NO_REPLAY = "no replay"


@dataclasses.dataclass
class Event:
    kind: Kind
    what: str
    reason: str
    # The user's line, and the line of the library that it called. Either may be missing.
    location: Location | None
    within: Location | None
    # Only during a profile.
    origin: Origin | None = None
    # Whether a healthy job has a few of these at any time, as when it enters a new bucket.
    settles: bool = False
    # When it happened and on which thread, or else when and where its work was done.
    start: int = dataclasses.field(default_factory=time.time_ns)
    end: int = 0
    thread: int = dataclasses.field(default_factory=threading.get_native_id)

    @property
    def where(self) -> str:
        return " in ".join(str(each) for each in (self.location, self.within) if each)

    def __str__(self) -> str:
        text = f"{self.kind.value} {self.what} at {self.where or 'no line'}: {self.reason}"
        return "".join(char if char.isprintable() else " " for char in text)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        self.start, self.thread = time.time_ns(), threading.get_native_id()
        try:
            yield
        finally:
            self.end = time.time_ns()


logger = logging.getLogger("torchtpu")
listeners: list[Callable[[Event], None]] = []
_is_printed = functools.cache(environment.logs_compiles)


def note(kind: Kind, what: str, reason: str) -> None:
    if listeners or _is_printed() or logger.isEnabledFor(logging.DEBUG):
        tell(Event(kind, what, reason, *locations.users_and_librarys()))


def tell(event: Event) -> None:
    for listener in listeners:
        listener(event)
    logger.debug("%s", event, extra={"event": event})
    # Not through the logger, which a server may have disabled or robbed of its handlers.
    if _is_printed() and sys.stderr:
        sys.stderr.write(f"torchtpu: {event}\n")
