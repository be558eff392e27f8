"""Follows launches, and adds up what they would hold in a chip's memory."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torchtpu.graph import chains
from torchtpu.graph.program import Interface, Program
from torchtpu.graph.views import abstract
from torchtpu.native.protocol import Segment, Selection
from torchtpu.preflight.targets import Function, Target, Verdict, target_for
from torchtpu.runtime.chips import Chip


@dataclasses.dataclass(eq=False)
class Launches:
    """All the launches of one executable."""

    target: Target
    program: Program
    interface: Interface
    count: int = 0
    # The most that buffers took at any of them, its own results included.
    buffer_bytes: int = 0

    @functools.cached_property
    def result_bytes(self) -> int:
        new = self.interface.outputs[len(self.interface.donated) :]
        return sum(self.target.bytes_of(abstract(self.program.slot_types[s])) for s in new)

    @property
    def function(self) -> Function:
        function = self.program.function(self.interface.outputs)
        return Function(function, self.program.argument_types(), self.interface.donated)

    @functools.cached_property
    def chain(self) -> chains.Chain | None:
        return chains.split(self.program, self.interface)

    @functools.cached_property
    def stages(self) -> dict[chains.Key, "Launches"]:
        links = self.chain.distinct.items() if self.chain else ()
        return {key: Launches(self.target, link.stage, link.interface) for key, link in links}

    @functools.cached_property
    def verdict(self) -> Verdict:
        if any(step.host_on_tpu for step in self.program.steps):
            return Verdict()
        if not self.chain:
            return self.target.verdict_on(self.function, self.result_bytes)
        verdicts = {key: stage.verdict for key, stage in self.stages.items()}
        temporaries = self.chain.temporary_bytes(
            {key: verdict.temporary_bytes for key, verdict in verdicts.items()},
            lambda buffer: self.target.bytes_of(abstract(buffer)),
        )
        return Verdict(
            temporaries, next(filter(None, (v.refusal for v in verdicts.values())), None)
        )

    @property
    def peak_bytes(self) -> int:
        return self.buffer_bytes + self.verdict.temporary_bytes


class Ledger:
    def __init__(self, chip: Chip, is_quick: bool = True) -> None:
        self.chip, self.target = chip, target_for(chip, is_quick)
        self.launches: dict[tuple[int, Interface], Launches] = {}
        self.buffer_bytes = self.most_buffer_bytes = 0

    def hold(self, buffer: Any) -> Any:
        """Count the buffer for as long as it lives."""
        self._add(nbytes := self.target.bytes_of(buffer))
        weakref.finalize(buffer, self._add, -nbytes).atexit = False
        return buffer

    def _add(self, nbytes: int) -> None:
        self.buffer_bytes += nbytes

    def note_upload(self, buffer: Any) -> Any:
        self.hold(buffer)
        self.most_buffer_bytes = max(self.most_buffer_bytes, self.buffer_bytes)
        return buffer

    def note_launch(self, program: Program, interface: Interface) -> Launches:
        key = program.digest, interface
        if key not in self.launches:
            self.launches[key] = Launches(self.target, program, interface)
        launches = self.launches[key]
        launches.count += 1
        needed = self.buffer_bytes + launches.result_bytes
        launches.buffer_bytes = max(launches.buffer_bytes, needed)
        return launches

    def peak(self) -> tuple[int, Launches | None]:
        """The bytes, and the launch that needs them unless an upload does."""
        largest = max(self.launches.values(), key=lambda entry: entry.peak_bytes, default=None)
        if largest and largest.peak_bytes >= self.most_buffer_bytes:
            return largest.peak_bytes, largest
        return self.most_buffer_bytes, None


class Observed:
    """An executable that enters each of its launches in a ledger."""

    def __init__(
        self, executable: Any, program: Program, ledger: Ledger, notify: Callable[[Launches], None]
    ) -> None:
        self._executable, self._program = executable, program
        self._ledger, self._notify = ledger, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    def execute(self, arguments: list[Any]) -> "Observed":
        interface = Interface(self._executable.outputs, self._executable.donated)
        self._notify(self._ledger.note_launch(self._program, interface))
        self._results = self._executable.execute(arguments)
        return self

    def consume_with_handlers(self, handlers: Any) -> list[Any]:
        buffers = vars(self).pop("_results").consume_with_handlers(handlers)
        for buffer in buffers:  # Or the launcher would keep one alive for a time that varies.
            buffer.block_until_ready()
        return [self._ledger.hold(buffer) for buffer in buffers]


def observing(
    choose: Callable[[Segment], Selection],
    ledger: Ledger,
    notify: Callable[[Launches], None] = lambda _: None,
) -> Callable[[Segment], Selection]:
    """Wrap the launcher's `choose_executable` hook."""

    def choose_observed(segment: Segment) -> Selection:
        executable, is_final, _, baked = choose(segment)
        observed = executable and Observed(executable, Program(segment.calls), ledger, notify)
        return Selection(observed, is_final, baked=baked)

    return choose_observed
