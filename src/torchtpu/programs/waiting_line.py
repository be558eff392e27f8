"""Tells a user at a terminal that the job is waiting for compiles."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from torchtpu.runtime import environment
from torchtpu.runtime.statistics import totals

_SECONDS_BEFORE_SHOWN = 3.0
# The text goes after the cursor, unwrapped, and the cursor stays put. So it never erases a line
# that the user's program is half way through.
_ERASE = "\x1b[K"
_BEFORE, _AFTER = "\x1b7\x1b[?7l", f"{_ERASE}\x1b[?7h\x1b8"

_seconds_waited = 0.0


@contextlib.contextmanager
def shown() -> Iterator[Callable[[int], None]]:
    """For one wait. Gives the function that draws the line, from the number of programs left."""
    global _seconds_waited
    start, is_drawn = time.monotonic(), False

    def update(programs_left: int) -> None:
        nonlocal is_drawn
        seconds = _seconds_waited + time.monotonic() - start
        if seconds >= _SECONDS_BEFORE_SHOWN and totals.programs["compiled"] and _is_wanted():
            is_drawn = True
            count = f"{totals.programs['compiled']} programs, {programs_left} to go"
            _write(f"{_BEFORE} torchtpu: compiling {count}, waited {seconds:.0f} s{_AFTER}")

    try:
        yield update
    finally:
        _seconds_waited += time.monotonic() - start
        if is_drawn:
            _write(_ERASE)


def _is_wanted() -> bool:
    is_terminal = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    return bool(is_terminal) and is_first_rank and environment.shows_progress()


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
