"""Decides from the sizes that one dimension has had whether it varies. Then it always does."""

# A loop with no host read is all one iteration. A loop over layers has fewer sizes than these.
_SIZES_IN_A_ROW, _MANY_SIZES = 4, 32
_ITERATIONS_OF_FULL_BATCH = 16


class History:
    def __init__(self) -> None:
        self.varies = False
        # Until then: the iteration in which each size first came, and those that were not padded.
        self.arrivals: dict[int, int] = {}
        self.exact: set[int] = set()
        # A size that it kept for long before the second came, as a batch does until the last.
        self.full_size = 0

    def note(self, size: int, iteration: int, is_source: bool) -> None:
        """A source is an upload, or a size that the program names. Its second size is enough.

        What is computed needs a third, since a first step often differs from all later ones. But a
        second size that is one more than the first is that of a growing cache.
        """
        arrivals = self.arrivals
        if self.varies or size in arrivals:
            return
        arrivals[size] = iteration
        first, *others = arrivals
        if others == [size] and iteration - arrivals[first] >= _ITERATIONS_OF_FULL_BATCH:
            self.full_size = first
        needed = 2 if is_source or [*arrivals] == [size - 1, size] else 3
        self.varies = (
            len({*arrivals.values()}) >= needed
            or all(size - back in arrivals for back in range(_SIZES_IN_A_ROW))
            or len(arrivals) >= _MANY_SIZES
        )
