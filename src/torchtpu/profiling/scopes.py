"""Says which modules and named scopes the device was working for, at each moment."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torchtpu.graph.program import POSITION_MARK
from torchtpu.native.protocol import Origin
from torchtpu.profiling.runs import Run, Span

Scopes = tuple[str, ...]

_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%?([\w.\-]+) = .*\bop_name="((?:[^"\\]|\\.)*)"', re.M)
_POSITION = re.compile(rf"\w+{POSITION_MARK}(\d+)")


def shared_by(origins: Sequence[Origin | None]) -> Scopes:
    return _shared(*(origin.scopes for origin in origins if origin))


def _shared(*paths: Scopes) -> Scopes:
    levels = itertools.takewhile(lambda names: len({*names}) == 1, zip(*paths, strict=False))
    return (*(names[0] for names in levels),)


def nested_spans(runs: Sequence[Run]) -> Iterator[Span]:
    """A scope lasts for as long as the instructions, one after another, are within it."""
    opened: list[Span] = []
    now = 0.0
    for start, end, scopes in _instructions(runs):
        kept = len(_shared(scopes, (*(span.name for span in opened),)))
        yield from (span._replace(end=min(now, start)) for span in opened[kept:])
        opened[kept:] = [Span(start, end, name) for name in scopes[kept:]]
        now = max(end, now)
    yield from (span._replace(end=now) for span in opened)


def _instructions(runs: Sequence[Run]) -> list[tuple[float, float, Scopes]]:
    paths_in = functools.cache(_paths)
    found: list[tuple[float, float, Scopes]] = []
    for run in runs:
        if not run.launch:
            found.append((run.start, run.end, (run.program,)))
            continue
        paths, calls = paths_in(run.launch.executable), run.launch.calls
        own = [(a, b, _follow(paths.get(name, ()), calls)) for a, b, name in run.instructions]
        # XLA's own copies belong to no op, and should not interrupt a scope.
        whole = run.start, run.end, (*shared_by([origin for _, origin in calls]), run.program)
        found += [instruction for instruction in own if instruction[2]] or [whole]
    return sorted(found)


def _paths(executable: Any) -> dict[str, list[str]]:
    """For each instruction, the names that JAX had open when it was traced."""
    modules = executable.loaded.hlo_modules() if executable.loaded else ()
    text = "".join(module.to_string() for module in modules)
    # XLA writes other bytes than ASCII's as C does.
    return {
        name: path.encode().decode("unicode_escape").encode("latin-1").decode().split("/")
        for name, path in _INSTRUCTION.findall(text)
    }


def _follow(path: Sequence[str], calls: Sequence[tuple[Any, Origin | None]]) -> Scopes:
    """From a position in the program to its op, and on into a replay's parts or a graph's names."""
    marks = (_POSITION.fullmatch(name) for name in path)
    at, position = next(((i, int(m[1])) for i, m in enumerate(marks) if m), (len(path), 0))
    if (at == len(path) and len(calls) > 1) or position >= len(calls):
        return ()
    (step, origin), rest = calls[position], path[at + 1 :]
    outer = origin.scopes if origin else ()
    if step.parts:
        inner = _follow(rest, [*zip(step.parts, step.origins_of_parts, strict=True)])
        return *outer, *inner[len(_shared(outer, inner)) :]
    if step.scopes_within:
        mark = next(filter(None, map(_POSITION.fullmatch, rest)), None)
        return *outer, *(step.scopes_within[int(mark[1])] if mark else ())
    if not step.runs_alone:
        return *outer, step.name
    # The last name is a primitive's, and JAX's own functions come before it.
    return (
        *outer,
        *itertools.takewhile(lambda name: not name.startswith("jit("), rest[:-1]),
        *rest[-1:],
    )
