"""Runs XLA's tracer. A process has only one, so profiles that overlap share it, piece by piece."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchtpu.native import core
from torchtpu.native.protocol import Launch
from torchtpu.runtime import events, origins


@dataclasses.dataclass(frozen=True)
class Options:
    host_tracer_level: int = 2
    device_tracer_level: int = 1
    python_tracer_level: int = 0
    advanced: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_advanced_checked: bool = True


def name_of(event: events.Event) -> str:
    """An origin's line is that of a fused program's first op."""
    line = event.origin.line if event.origin else os.path.basename(str(event.location or ""))
    return f"{event.kind.value} {event.what}" + (f" for {line}" if line else "")


class Piece(NamedTuple):
    # A serialized XSpace, or nothing if the tracer was taken.
    trace: bytes
    launches: Sequence[Launch]
    events: Sequence[events.Event]
    # Writes an XSpace, and its JSON, into a new run of a directory.
    export: Callable[[bytes, str], None]


_lock = threading.RLock()
_active: list["Tracing"] = []
_has_device = False
_session: Any = None
_events: list[events.Event] = []


class Tracing:
    """It does not start the device, and traces nothing until something else does."""

    def __init__(self, options: Options) -> None:
        self.options, self.pieces = options, list[Piece]()
        with _lock:
            _end_piece()
            origins.forget_names()
            core().watch_origins(True)
            _active.append(self)
            _begin_piece()

    def stop(self) -> list[Piece]:
        with _lock:
            try:
                _end_piece()
            finally:
                _active.remove(self)
                core().watch_origins(False)
                _begin_piece()
        return self.pieces


def note_device_start() -> None:
    global _has_device
    with _lock:
        if not _has_device:
            _has_device = True
            _begin_piece()


def _begin_piece() -> None:
    global _session
    if not (_active and _has_device):
        return
    import jax

    from torchtpu.runtime import jax_internals

    chosen, options = _active[-1].options, jax.profiler.ProfileOptions()
    options.host_tracer_level = chosen.host_tracer_level
    options.python_tracer_level = chosen.python_tracer_level
    options.advanced_configuration = chosen.advanced
    options.raise_error_on_start_failure = chosen.is_advanced_checked
    _session = jax_internals.start_tracing(options)
    events.listeners.append(_events.append)
    core().exchange_keeps_launches(True)


def _end_piece() -> None:
    """Also before the first piece, since work from before it would be taken for its launches."""
    global _session
    if core().is_started():
        core().drain()
    if _session is None:
        return
    import jax

    events.listeners.remove(_events.append)
    session, _session, noted, _events[:] = _session, None, _events.copy(), []
    launches = core().exchange_keeps_launches(False)
    try:
        trace = session.stop()
    except jax.errors.JaxRuntimeError as error:
        trace = b""
        warnings.warn(
            f"The profile has no times for tpu: {error} If jax.profiler is tracing, stop it first.",
            stacklevel=1,
        )
    for tracing in _active:
        tracing.pieces.append(Piece(trace, launches, noted, session.export))
