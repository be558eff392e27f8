"""Reads each run of a program from XLA's trace, and finds the launch that it belongs to."""

import bisect
import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from torchtpu.native.protocol import Launch
from torchtpu.profiling.tracer import Piece
from torchtpu.runtime import origins

# A TPU calls these "jit_mm(123)" and "%fusion.1 = f32[8] fusion(...)".
_BARE_NAME = re.compile(r"%?([\w.\-]*)")


class Span(NamedTuple):
    """In nanoseconds from the start of the trace."""

    start: float
    end: float
    name: str


@dataclasses.dataclass
class Run:
    start: float
    end: float
    program: str
    instructions: list[Span]
    # None for an eager collective, and for the user's own JAX code.
    launch: Launch | None = None


class Timeline(NamedTuple):
    # When the trace began, in nanoseconds since the epoch.
    zero: int
    runs: Sequence[Run]


def read(piece: Piece) -> Timeline:
    planes = [*jax.profiler.ProfileData.from_serialized_xspace(piece.trace).planes]
    facts = {name: value for plane in planes for name, value in plane.stats}
    chips = [plane for plane in planes if plane.name.startswith("/device:TPU")]
    found = [run for chip in chips for run in _on_chip(chip)] if chips else _on_stand_in(planes)
    timeline = Timeline(facts.get("profile_start_time", 0), sorted(found, key=lambda r: r.start))
    _match(timeline.runs, piece.launches)
    return timeline


def _bare(name: str) -> str:
    return _BARE_NAME.findall(name)[0].removeprefix("jit_")


def _on_chip(plane: Any) -> Iterator[Run]:
    lines = {line.name: line.events for line in plane.lines}
    programs, instructions = (
        sorted(Span(event.start_ns, event.end_ns, _bare(event.name)) for event in lines.get(n, ()))
        for n in ("XLA Modules", "XLA Ops")
    )
    for start, end, name in programs:
        first, last = (bisect.bisect_left(instructions, (time,)) for time in (start, end))
        yield Run(start, end, name, instructions[first:last])


def _on_stand_in(planes: Sequence[Any]) -> list[Run]:
    """Only instructions have events. One that ends on another thread has a second event there."""
    events = [(e, dict(e.stats)) for plane in planes for line in plane.lines for e in line.events]
    ends = {facts.get("_c"): e.start_ns for e, facts in events if e.name.startswith("end: ")}
    by_run = collections.defaultdict(list)
    for event, facts in events:
        if "hlo_module" in facts:
            end = max(event.end_ns, ends.get(facts.get("_p", ()), 0))
            run = _bare(facts["hlo_module"]), facts.get("run_id", event.start_ns)
            by_run[run].append(Span(event.start_ns, end, facts.get("hlo_op", event.name)))
    return [
        Run(min(spans).start, max(span.end for span in spans), program, sorted(spans))
        for (program, _), spans in by_run.items()
    ]


def _by_stage(launch: Launch) -> Iterator[Launch]:
    """A chain is one launch of the core's, and a run for each of its stages."""
    stages = getattr(launch.executable, "stages", ())

    for executable, calls in stages:
        ((_, outer),) = launch.calls
        own = [(call.step, origins.within(outer, call.origin)) for call in calls]
        yield launch._replace(executable=executable, calls=own)
    if not stages:
        yield launch


def _match(runs: Sequence[Run], launches: Sequence[Launch]) -> None:
    """The trace has no number in common with a launch, so this goes by name and order."""
    waiting = collections.defaultdict[str, collections.deque[Launch]](collections.deque)
    for launch in itertools.chain.from_iterable(map(_by_stage, launches)):
        waiting[getattr(launch.executable, "name", "")].append(launch)
    for run in runs:
        if waiting[run.program]:
            run.launch = waiting[run.program].popleft()
