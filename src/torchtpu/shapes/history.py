"""Decides from the sizes that one dimension has had whether to pad its next one."""

from collections.abc import Sequence
from typing import NamedTuple

# A loop with no host read is all one iteration. A loop over layers has fewer sizes than these.
_SIZES_IN_A_ROW, _MANY_SIZES = 4, 32
# A loop over layers brings its fixed sizes back within this many iterations.
_ITERATIONS_TO_RECUR = 3
# A batch, a last smaller one and one for evaluation each repay programs of their own in the end.
_FEW_SIZES, _ITERATIONS_OF_USUAL_SIZE = 3, 50


class Lesson(NamedTuple):
    """What a later process needs to know about a dimension that varies."""

    fixed: Sequence[int]
    usual: Sequence[int]
    # The sizes that came before it was seen to vary, each with its visit. A run that repeats them
    # leaves them exact again, since those are the programs that have been compiled.
    exact_visits: Sequence[tuple[int, int]]


class History:
    def __init__(self, recalled: Lesson | None = None) -> None:
        self.varies = recalled is not None
        # These stay exact although others vary.
        self.fixed = set(recalled.fixed if recalled else ())
        # Those of them that were padded at first, until they had come often enough.
        self.usual = set(recalled.usual if recalled else ())
        self._exact_visits = {
            (size, at) for size, at in (recalled.exact_visits if recalled else ())
        }
        # These were taken for a batch's or a sequence's at first sight.
        self._presumed: set[int] = set()
        # Whether each size so far was also that of a marked dimension.
        self.follows_marks = True
        # In a backward pass: the bounds so far, for when the forward pass needs no planning.
        self.backward_bounds: dict[int, int] = {}
        # How many iterations have reached the dimension, and the last of them.
        self._visits, self._latest = 0, -1
        # Until it varies: the visit in which each size first came.
        self._arrivals: dict[int, int] = {}
        # From then until there are more than a few: the visits in which each size was padded.
        self._uses: dict[int, set[int]] | None = {}

    def note(self, size: int, iteration: int, is_source: bool, looks_like_input: bool) -> None:
        """A source is an upload, or a size that the program names. Its second size is enough.

        What is computed needs a third, since a first step often differs from all later ones. But a
        second size that is one more than the first is that of a growing cache.
        """
        self._visit(iteration)
        if looks_like_input and self._visits == 1:
            self._presumed.add(size)
        if self._recurs_among_others(size):
            self.fixed.add(size)
        if not self.varies:
            self._note_arrival(size, visits_needed=2 if is_source else 3)
        if not self.varies:
            self._exact_visits.add((size, self._arrivals[size]))
        elif size not in self.fixed:
            self._note_use(size)

    def note_unpadded(self, size: int, iteration: int) -> None:
        """For a size that is not padded elsewhere. In the first iteration, nothing is."""
        self._visit(iteration)
        if self._visits == 1:
            self._arrivals[size] = 1
        else:
            self.fixed.add(size)

    def pads(self, size: int) -> bool:
        is_exact = size in self.fixed or (size, self._visits) in self._exact_visits
        return size in self._presumed or (self.varies and not is_exact)

    @property
    def lesson(self) -> Lesson:
        return Lesson(sorted(self.fixed), sorted(self.usual), sorted(self._exact_visits))

    def keep_padding(self) -> None:
        """No size is to go back to exact for being the usual one."""
        self._uses = None

    @property
    def is_new(self) -> bool:
        return self._visits == 0

    @property
    def is_counting_uses(self) -> bool:
        return self._uses is not None

    def _visit(self, iteration: int) -> None:
        self._visits += iteration != self._latest
        self._latest = iteration

    def _recurs_among_others(self, size: int) -> bool:
        is_early = 1 < self._visits <= _ITERATIONS_TO_RECUR
        return (
            is_early and self._arrivals.get(size) == 1 and [*self._arrivals.values()].count(1) > 1
        )

    def _note_arrival(self, size: int, visits_needed: int) -> None:
        arrivals = self._arrivals
        arrivals.setdefault(size, self._visits)
        has_grown_by_one = self._visits > 1 and [*arrivals] == [size - 1, size]
        self.varies = len({*arrivals.values()}) >= visits_needed or has_grown_by_one
        is_growing = all(size - back in arrivals for back in range(_SIZES_IN_A_ROW))
        if not self.varies and (is_growing or len(arrivals) >= _MANY_SIZES):
            self.varies = True
            arrivals.clear()  # None of them is a layer's width.

    def _note_use(self, size: int) -> None:
        if self._uses is None:
            return
        self._uses.setdefault(size, set()).add(self._visits)
        if len(self._uses) > _FEW_SIZES:
            self._uses = None
        elif len(self._uses[size]) > _ITERATIONS_OF_USUAL_SIZE:
            self.fixed.add(size)
            self.usual.add(size)
