"""Chooses where to cut a long sequence of ops, so that equal layers become equal pieces."""

import collections
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from torchtpu.native import core

# A cut costs a launch and some fusion, so it must spare this many equations and this share of them.
_FEWEST_SPARED, _LEAST_SHARE_SPARED = 1500, 1 / 3
# A collective overlaps only the work in its own program.
LAYERS_AROUND_COLLECTIVES = 4


class Op(Protocol):
    @property
    def digest(self) -> int: ...
    @property
    def is_pointwise(self) -> bool: ...
    @property
    def equation_count(self) -> int: ...


def cuts_in(ops: Sequence[Op]) -> set[int]:
    """Each is the number of ops before it."""
    return {*core().find_repeats([(op.digest, op.is_pointwise) for op in ops])}


def pieces(ops: Sequence[Op], cuts: Collection[int], layers_in_each: int = 1) -> list[range]:
    """With those of the cuts that are worth making, which may be none."""

    def key(piece: range) -> Hashable:
        return hash((*(ops[at].digest for at in piece),))

    found = _between(cuts, len(ops))
    found = _between(_needed_cuts(found, [*map(key, found)]), len(ops))
    if layers_in_each > 1:
        found = _between(_sparse_cuts(found, [*map(key, found)], layers_in_each), len(ops))
    distinct = {key(piece): piece for piece in found}.values()
    total = sum(op.equation_count for op in ops)
    spared = total - sum(ops[at].equation_count for piece in distinct for at in piece)
    return (
        found if spared >= max(_FEWEST_SPARED, _LEAST_SHARE_SPARED * total) else [range(len(ops))]
    )


def _between(cuts: Collection[int], count: int) -> list[range]:
    return [*itertools.starmap(range, itertools.pairwise(sorted({0, *cuts, count})))]


def _needed_cuts(found: Sequence[range], keys: Sequence[Hashable]) -> list[int]:
    """Two pieces that come only together are one."""
    counts, pairs = collections.Counter(keys), [*itertools.pairwise(keys)]
    together = collections.Counter(pairs)
    return [
        piece.start
        for piece, (first, second) in zip(found[1:], pairs, strict=True)
        if not counts[first] == counts[second] == together[first, second]
    ]


def _sparse_cuts(found: Sequence[range], keys: Sequence[Hashable], most: int) -> list[int]:
    """Also around each stretch of layers. What lies between two, such as a loss, stays whole."""
    cuts, totals = [], collections.Counter(keys)
    for _, run in itertools.groupby(zip(found, keys, strict=True), lambda x: totals[x[1]] > most):
        stretch, counts = [*run], collections.Counter[Hashable]()
        if len({key for _, key in stretch}) * most >= len(stretch):
            continue
        cuts += [stretch[0][0].start, stretch[-1][0].stop]
        for piece, key in stretch:
            if counts[key] == most:
                cuts.append(piece.start)
                counts.clear()
            counts[key] += 1
    return cuts
