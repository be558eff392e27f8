"""One program of a chain. Equal layers run the same one."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array, lax

from torchtpu.graph import captured
from torchtpu.graph.guarding import Health, Share
from torchtpu.graph.program import FLAG, Program
from torchtpu.graph.views import abstract
from torchtpu.native.protocol import Baked
from torchtpu.runtime.digest import digest


class Stage(Program):
    """After its inputs come its positions, the flag, and those of the chain's words, doubles and
    verdicts that it needs. The positions say which are its own, so a step uploads them once.

    Its outputs are followed by the flag, which keeps the stages in order, and by any verdicts.
    """

    may_run_op_by_op = False

    def __init__(self, calls: captured.Calls, whole: Program) -> None:
        super().__init__(calls)
        self._totals = *whole.scalar_counts, whole.check_count
        self.digest = digest("stage", self.digest, self._totals)

    @functools.cached_property
    def counts(self) -> tuple[int, int, int]:
        return *self.scalar_counts, self.check_count

    def _shared_types(self) -> list[jax.ShapeDtypeStruct]:
        kinds = zip(self.counts, self._totals, (np.uint32, np.float64, np.bool_), strict=True)
        return [jax.ShapeDtypeStruct((total,), dtype) for own, total, dtype in kinds if own]

    def argument_types(self) -> list[jax.ShapeDtypeStruct]:
        positions = jax.ShapeDtypeStruct((sum(self.counts),), np.int32)
        return [*map(abstract, self.input_types), positions, FLAG, *self._shared_types()]

    def result_types(self, outputs: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        verdicts = self._shared_types()[-1:] if self.check_count else []
        return [*(abstract(self.slot_types[slot]) for slot in outputs), FLAG, *verdicts]

    def evaluate(
        self,
        health: Health,
        inputs: Sequence[Array],
        scalars: Iterator[Array],
        outputs: Sequence[int],
    ) -> tuple[list[Array], list[Array]]:
        program = Program(captured.with_fewer_guards(self.calls))
        return program.evaluate(health, inputs, scalars, outputs)

    def function(
        self, outputs: Sequence[int], baked: Baked = (), share: Share | None = None
    ) -> Callable[..., list[Array]]:
        alone, count = super().function(outputs, baked, share), len(self.input_types)

        def run(*arguments: Array) -> list[Array]:
            positions, is_fine, *shared = arguments[count:]
            own = lax.split(positions, self.counts)
            own = [part for part in own if part.size]
            verdicts = shared.pop() if self.check_count else None
            pairs = zip(shared, own, strict=False)
            packed = [array.at[part].get(mode="clip") for array, part in pairs]
            results = alone(*arguments[:count], *packed, *[is_fine][: self.takes_flag])
            if verdicts is None:
                return [*results, is_fine]
            *results, passed, is_fine = results
            return [*results, is_fine, verdicts.at[own[-1]].set(passed, mode="clip")]

        run.__name__ = self.name
        return run

    @property
    def name(self) -> str:
        """It is in the code that ranks compare, so it leaves out their digests."""
        return f"stage_of_{sum(step.equation_count for step in self.steps)}_equations"
