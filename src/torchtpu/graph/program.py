"""A sequence of steps with their wiring, and the JAX function that runs it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torchtpu.graph import tidying
from torchtpu.graph.guarding import Health, Share
from torchtpu.graph.step import Step
from torchtpu.graph.views import abstract
from torchtpu.native.protocol import Baked, BufferType
from torchtpu.runtime.digest import digest

POSITION_MARK = "#"
FLAG = jax.ShapeDtypeStruct((), np.bool_)


class Interface(NamedTuple):
    """Which slots a program returns, and which inputs lend their memory to the first of them."""

    outputs: tuple[int, ...]
    donated: tuple[int, ...]
    baked: Baked = ()


class Program:
    """Slots number the values: input i is -1 - i, and the steps' outputs count up from 0."""

    # Whether it can do that, if it has several steps and fails to compile.
    may_run_op_by_op = True

    def __init__(self, calls: Sequence[tuple[Step, Sequence[int]]]) -> None:
        self.calls = calls
        self.steps = [step for step, _ in calls]
        self.digest = digest([(s.digest, slots, s.guards, s.repeats_checks) for s, slots in calls])

    @functools.cached_property
    def input_types(self) -> list[BufferType]:
        types = {
            slot: buffer_type
            for step, slots in self.calls
            for slot, buffer_type in zip(slots, step.input_types, strict=True)
        }
        return [types[-1 - index] for index in range(sum(slot < 0 for slot in types))]

    @functools.cached_property
    def slot_types(self) -> list[BufferType]:
        return [buffer_type for step in self.steps for buffer_type in step.output_types]

    @functools.cached_property
    def scalar_counts(self) -> tuple[int, int]:
        """The lengths of the two arrays of scalar operands: 32-bit words, and doubles."""
        types = [dtype for step in self.steps for dtype in step.scalar_types]
        words = sum(dtype.itemsize // 4 for dtype in types if dtype != np.float64)
        return words, sum(dtype == np.float64 for dtype in types)

    @functools.cached_property
    def used_scalars(self) -> list[tuple[np.dtype, int]]:
        """Those that the steps take, each with its position in its array."""
        found, word, double = [], 0, 0
        for step in self.steps:
            for dtype, is_used in zip(step.scalar_types, step.scalars_used, strict=True):
                is_double = dtype == np.float64
                found += [(dtype, double if is_double else word)] if is_used else []
                double += is_double
                word += 0 if is_double else dtype.itemsize // 4
        return found

    @property
    def ops(self) -> list[Step]:
        """The steps, with those within a capture in its place."""
        return [part for step in self.steps for part in step.parts or [step]]

    @property
    def is_one_op(self) -> bool:
        """A graph or a capture is one step, but many ops."""
        first = self.steps[0]
        return len(self.steps) == 1 and (not first.runs_alone or bool(first.host_on_tpu))

    @property
    def start_positions(self) -> Iterator[int]:
        """Of the words that may be baked. One op has none, so that it keeps its program."""
        word = 0
        for step in () if self.is_one_op else self.ops:
            yield from (word + at for at in range(step.start_count) if step.scalars_used[at])
            word += sum(dtype.itemsize // 4 for dtype in step.scalar_types if dtype != np.float64)

    def trace_steps(self) -> None:
        """Those from the disk cache, while the graphs that they may come from are alive."""
        for step in self.ops:
            step.traced()

    @property
    def check_count(self) -> int:
        return sum(len(step.checks) for step in self.steps)

    @property
    def takes_flag(self) -> bool:
        """Whether its last argument says if all earlier checks have passed."""
        return any(step.checks or step.guards for step in self.steps)

    def interface(self, live: Sequence[int], donatable: Sequence[int]) -> Interface:
        """Pair each donatable input with the live value that ends up in its storage."""
        origins: list[int] = []
        for step, slots in self.calls:
            for position in step.overwritten_inputs:
                slot = slots[position] if position >= 0 else None
                origins.append(0 if slot is None else slot if slot < 0 else origins[slot])
        allowed = set(donatable)
        slot_by_donor = {
            index: slot
            for slot in sorted(live)
            if (index := -1 - origins[slot]) in allowed
            and self.input_types[index] == self.slot_types[slot]
        }
        # JAX gives each output in turn the first donated input of its type.
        donated = sorted(slot_by_donor)
        others = sorted(set(live) - set(slot_by_donor.values()))
        return Interface((*(slot_by_donor[index] for index in donated), *others), tuple(donated))

    def argument_types(self) -> list[jax.ShapeDtypeStruct]:
        packed = zip(self.scalar_counts, (np.uint32, np.float64), strict=True)
        return [
            *(abstract(buffer_type) for buffer_type in self.input_types),
            *(jax.ShapeDtypeStruct((count,), dtype) for count, dtype in packed if count),
            *([FLAG] if self.takes_flag else []),
        ]

    def result_types(self, outputs: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        verdicts = jax.ShapeDtypeStruct((self.check_count,), np.bool_)
        checks = [verdicts, FLAG] if self.check_count else []
        return [abstract(self.slot_types[slot]) for slot in outputs] + checks

    def evaluate(
        self,
        health: Health,
        inputs: Sequence[Array],
        scalars: Iterator[Array],
        outputs: Sequence[int],
    ) -> tuple[list[Array], list[Array]]:
        """From the inputs and the used scalars to these slots, and whether each check passed."""
        values: list[Array] = []
        passed: list[Array] = []

        def at(slots: Sequence[int]) -> list[Array]:
            return [values[slot] if slot >= 0 else inputs[-1 - slot] for slot in slots]

        for position, (step, slots) in enumerate(self.calls):
            given = at(slots), [*itertools.islice(scalars, sum(step.scalars_used))]
            # Many modules share a program, so a profile finds an op's scopes by its position.
            with jax.named_scope(f"{step.name}{POSITION_MARK}{position}"):
                if step.run_parts:
                    results, verdicts = step.run_parts(health, *given)
                else:
                    results, verdicts = health.run(step, *given)
            values += results
            passed += verdicts
        return at(outputs), passed

    def function(
        self, outputs: Sequence[int], baked: Baked = (), share: Share | None = None
    ) -> Callable[..., list[Array]]:
        """Takes `argument_types`. If any step checks, the outputs are followed by which checks
        passed, and by whether they and all earlier ones did."""
        constants = {position: np.uint32(word).view(np.int32) for position, word in baked}

        def run(*arguments: Array) -> list[Array]:
            health = Health(arguments[-1] if self.takes_flag else None, share)
            arguments = arguments[:-1] if self.takes_flag else arguments
            inputs, packed = arguments[: len(self.input_types)], arguments[len(self.input_types) :]
            scalars: Iterator[Any] = (
                constants[at]
                if dtype == np.int32 and at in constants
                else _unpack(packed, dtype, at)
                for dtype, at in self.used_scalars
            )
            results, passed = self.evaluate(health, inputs, scalars, outputs)
            return results + ([jnp.stack(passed), jnp.asarray(health.is_fine)] if passed else [])

        function = run if self.is_one_op else tidying.tidied(run)
        function.__name__ = self.name
        return function

    @property
    def name(self) -> str:
        return self.steps[0].name if len(self.steps) == 1 else f"fused_{len(self.steps)}_ops"


def _unpack(packed: Sequence[Array], dtype: np.dtype, position: int) -> Array:
    if dtype == np.float64:
        return lax.index_in_dim(packed[-1], position, keepdims=False)
    low = lax.index_in_dim(packed[0], position, keepdims=False)
    if dtype.itemsize == 4:
        return lax.bitcast_convert_type(low, dtype)
    high = lax.index_in_dim(packed[0], position + 1, keepdims=False)
    return lax.bitwise_or(lax.shift_left(high.astype(dtype), np.int64(32)), low.astype(dtype))
