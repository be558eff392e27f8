"""The device's events in `torch.profiler`, which `csrc/profile/kineto.cpp` passes on."""

import dataclasses
import json
from collections.abc import Iterator

from torchtpu.native.protocol import Activity
from torchtpu.profiling.tracer import Options, Piece, Tracing, name_of

_PREFIX = "torchtpu:"


def config_text(options: Options, directory: str, rank: str | None) -> str:
    """In hexadecimal, since Kineto gives some characters a meaning."""
    return _PREFIX + json.dumps([dataclasses.asdict(options), directory, rank]).encode().hex()


class Profile:
    def __init__(self, config: str) -> None:
        options, self._directory, self._rank = {}, None, None
        if config.startswith(_PREFIX):
            text = bytes.fromhex(config.removeprefix(_PREFIX))
            options, self._directory, self._rank = json.loads(text)
        self._tracing = Tracing(Options(**options))

    def stop(self) -> list[Activity]:
        pieces = self._tracing.stop()
        if pieces and self._directory:
            from torchtpu.profiling import xprof

            xprof.write(pieces, self._directory, self._rank)
        found = [activity for piece in pieces for activity in _events(piece)]
        if self._tracing.options.device_tracer_level:
            found += [activity for piece in pieces for activity in _programs(piece)]
        return found


def _events(piece: Piece) -> Iterator[Activity]:
    for event in piece.events:
        name, times = f"torchtpu::{name_of(event)}", (event.start, event.end or event.start)
        details = _details(event.origin.scopes if event.origin else ())
        details["reason"] = _plain(event.reason)
        yield Activity(_plain(name), *times, 0, event.thread, details)


def _programs(piece: Piece) -> Iterator[Activity]:
    """One op's time is that op's, and a fused program's is its launch's."""
    from torchtpu.profiling import runs, scopes

    zero, found = runs.read(piece)
    for run in found:
        origins = [origin for _, origin in run.launch.calls] if run.launch else []
        cause = origins[0] if len(origins) == 1 else run.launch
        times = zero + round(run.start), zero + round(run.end)
        details = _details(scopes.shared_by(origins))
        yield Activity(run.program, *times, cause.event if cause else 0, None, details)


def _details(scopes: tuple[str, ...]) -> dict[str, str]:
    return {"scope": _plain(" > ".join(scopes))}


def _plain(text: str) -> str:
    """Kineto turns each backslash into a slash, so nothing can be escaped."""
    return "".join(char if char.isprintable() else " " for char in text.replace('"', "'"))
