"""Keeps signal handlers, such as Ctrl-C's, from raising while a capture begins or ends."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Signals:
    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: list[tuple[int, Any]] = []
        self._may_raise = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Those that arrive are handled at the end, or else within `allowed`."""
        is_main = threading.current_thread() is threading.main_thread()
        try:
            for number in signal.valid_signals() if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._arrive)
            yield
        finally:
            for taken, handler in self._handlers.items():
                if signal.getsignal(taken) == self._arrive:
                    signal.signal(taken, handler)
            self._handle_waiting()

    @contextlib.contextmanager
    def allowed(self, may_raise: bool = True) -> Iterator[None]:
        could, self._may_raise = self._may_raise, may_raise
        try:
            yield
        finally:
            self._may_raise = could

    def _arrive(self, number: int, frame: Any) -> None:
        self._waiting.append((number, frame))
        # In our own code it could leave an optimizer half tracked. The next signal cannot wait.
        if self._may_raise and (len(self._waiting) > 1 or not _is_in_ours(frame)):
            self._may_raise = False
            self._handle_waiting()
            self._may_raise = True

    def _handle_waiting(self) -> None:
        while self._waiting:
            number, frame = self._waiting.pop(0)
            self._handlers[number](number, frame)


def _is_in_ours(frame: Any) -> bool:
    """Whether any of our code runs between the frame and the call of the step."""
    frame = frame if frame and frame.f_code.co_qualname != "Observer.call" else None
    while frame and not frame.f_globals.get("__name__", "").startswith("torchtpu."):
        frame = frame.f_back
    return not frame or frame.f_code.co_qualname != "Observer.call"
