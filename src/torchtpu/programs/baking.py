"""Chooses the words to compile into a program: slice starts and sizes that have never changed.

XLA can then see how a slice is aligned. Other numbers stay operands, since XLA merges constants
in ways that change results: it turns (x + a) - a into x.
"""

from collections.abc import Iterable

import numpy as np

from torchtpu.graph.program import Program
from torchtpu.native.protocol import Baked, Segment

# A second compile should not be spent on a program that a job soon leaves behind.
LAUNCHES_BEFORE_BAKING = 256


def positions(program: Program) -> list[int]:
    """One op keeps its program for good, since its results must not change in a run."""
    if len(program.steps) == 1 and not program.steps[0].runs_alone:
        return []
    return [position for dtype, position in program.used_scalars if dtype == np.int32]


def matches(baked: Baked, segment: Segment) -> bool:
    return all(segment.words[position] == word for position, word in baked)


def when_hot(program: Program, segment: Segment) -> Baked:
    changed = set(segment.changed_words or ())
    return tuple((at, segment.words[at]) for at in positions(program) if at not in changed)


def from_the_start(program: Program, segment: Segment, earlier: Iterable[Baked]) -> Baked:
    """For a replay, the words on which it agrees with the earlier variants of its program."""
    if not all(step.has_steady_starts for step in program.steps):
        return ()
    return tuple(sorted(set(when_hot(program, segment)).intersection(*earlier)))
