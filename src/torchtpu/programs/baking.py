"""Chooses the words to compile into a program: the slice starts that have not been seen to change.

XLA can then see how a slice is aligned. True sizes stay operands, so that a bucket has one program.
So do other numbers, since XLA merges constants in ways that change results: (x + a) - a becomes x.
"""

from collections.abc import Sequence

from torchtpu.graph.program import Program
from torchtpu.native.protocol import Baked


class Starts:
    """Those of one program. One that has become an operand stays so."""

    def __init__(self, program: Program, words: Sequence[int]) -> None:
        self.baked: Baked = tuple((at, words[at]) for at in program.start_positions)
        self.compiled: set[Baked] = set()

    def see(self, words: Sequence[int]) -> None:
        steady = tuple((at, word) for at, word in self.baked if words[at] == word)
        if steady != self.baked:
            # Starts that begin to move one after another must not cost a compile each.
            self.baked = steady if len(self.compiled) < 2 else ()
