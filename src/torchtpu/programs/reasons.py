"""Says why a program is needed, from how it differs from the nearest earlier one."""

import collections
from typing import NamedTuple

from torchtpu.graph.program import Interface, Program
from torchtpu.native import core
from torchtpu.native.protocol import Baked, Origin
from torchtpu.programs import calls
from torchtpu.runtime import events, locations
from torchtpu.runtime.events import Event, Kind
from torchtpu.runtime.lru import Lru
from torchtpu.runtime.notices import warn_once
from torchtpu.shapes.buckets import bucket

_KINDS = (Kind.COMPILE, Kind.LOAD)
_MOST_COMPARED, _MOST_NAMED = 32, 2
# A line is still compiling once it has needed a program in this many of so many iterations.
_OFTEN, _LATELY = 32, 1024


class _Needed(NamedTuple):
    digest: int
    baked: Baked
    calls: list[calls.Call]


# By the ops that they have, latest first.
_earlier: Lru[int, collections.deque[_Needed]] = Lru(4096)
_iterations: Lru[tuple[str, str], collections.deque[int]] = Lru(4096)


def tell(program: Program, interface: Interface, origin: Origin | None, is_on_disk: bool) -> Event:
    new = _Needed(program.digest, interface.baked, [*map(calls.of, program.ops)])
    outline = hash((program.name, *(call.kind for call in new.calls)))
    alike = _earlier.get(outline) or _earlier.put(outline, collections.deque(maxlen=_MOST_COMPARED))
    reason, call, settles = _compare(program, new, [*alike])
    alike.appendleft(new)
    if call and call.exact_because:
        reason += f". It cuts the padding off its arguments, since {call.exact_because}"
    lines = call.lines if call and any(call.lines) else locations.users_and_librarys()
    return _tell(Event(_KINDS[is_on_disk], program.name, reason, *lines, origin, settles))


def tell_plainly(what: str, reason: str, is_on_disk: bool) -> Event:
    """For a program that is not made of steps."""
    return _tell(Event(_KINDS[is_on_disk], what, reason, *locations.users_and_librarys()))


def _tell(event: Event) -> Event:
    events.tell(event)
    key = event.where, event.what
    lately = _iterations.get(key) or _iterations.put(key, collections.deque(maxlen=_OFTEN))
    if not event.settles and (now := core().iteration()) not in lately:
        lately.append(now)
        if len(lately) == _OFTEN and now - lately[0] < _LATELY:
            warn_once(
                "still compiling",
                f"This job is still compiling after many steps. The latest is: {event}. "
                "Keep that the same in each step, or pad it to a few fixed sizes. "
                "TORCH_TPU_LOGS=compiles lists every compile.",
            )
    return event


def _compare(
    program: Program, new: _Needed, alike: list[_Needed]
) -> tuple[str, calls.Call | None, bool]:
    """The reason, the call that it is about, and whether such programs soon stop coming."""
    first = new.calls[0] if new.calls else None
    if same := next((each for each in alike if each.digest == new.digest), None):
        if same.baked != new.baked:
            return "a slice's start has changed, and is an operand from now on", first, True
        return (
            "it keeps or overwrites other tensors, has other options, or was dropped",
            first,
            True,
        )
    if not alike:
        is_fused = len(program.steps) > 1
        return "these ops run as one from now on" if is_fused else "it is new", first, False
    nearest = min(alike, key=lambda each: _distance(new, each))
    pairs = [*zip(new.calls, nearest.calls, program.ops, strict=True)]
    lengths = {n for ours, theirs, _ in pairs for n in ours.lengths - theirs.lengths}
    is_bucket = any(call.is_padded for call in new.calls) and {*map(_is_bucket, lengths)} == {True}
    for ours, theirs, step in pairs:
        if changes := _changes(ours, theirs):
            reason = "; ".join(changes[:_MOST_NAMED])
            reason = f"in {step.name}, {reason}" if len(pairs) > 1 else reason
            return f"a new bucket, as {reason}" if is_bucket else reason, ours, is_bucket
    return (
        "its tensors have other strides, buffers or padding, or a setting differs",
        first,
        is_bucket,
    )


def _is_bucket(length: int) -> bool:
    return length == bucket(length, True)


def _distance(new: _Needed, earlier: _Needed) -> tuple[int, int]:
    """A program from the same lines is nearer than any other."""
    pairs = [pair for pair in zip(new.calls, earlier.calls, strict=True) if pair[0] is not pair[1]]
    elsewhere = sum(ours.lines != theirs.lines for ours, theirs in pairs)
    return elsewhere, sum(len(ours.facts.items() ^ theirs.facts.items()) for ours, theirs in pairs)


def _changes(ours: calls.Call, theirs: calls.Call) -> list[str]:
    return [
        f"{name} is {value}, not {theirs.facts[name]}"
        for name, value in ours.facts.items()
        if theirs.facts.get(name, value) != value
    ]
