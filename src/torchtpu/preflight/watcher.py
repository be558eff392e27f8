"""Watches a script use the device, and turns what it sees into findings."""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchtpu.device import startup
from torchtpu.graph.step import Step
from torchtpu.preflight import matmuls
from torchtpu.preflight.ledger import Launches, Ledger, observing
from torchtpu.preflight.report import Finding
from torchtpu.preflight.steps import StepCounter
from torchtpu.programs import calls, tiers
from torchtpu.runtime import locations, transfers
from torchtpu.runtime.chips import format_bytes
from torchtpu.runtime.events import Event, Kind
from torchtpu.runtime.locations import Location

_READS_IN_A_LOOP = 3
# An event recurs if it came in half the steps, within these limits.
_FEWEST_RECURRENCES, _ENOUGH_RECURRENCES = 3, 8
_FINDINGS = {
    **dict.fromkeys((Kind.COMPILE, Kind.LOAD, Kind.RETRACE), "recompile"),
    Kind.NO_REPLAY: "no_replay",
    Kind.FALLBACK: "host_fallback",
}
_DOUBLES = (torch.float64, torch.complex128)
_REMEDIES = {
    "refused": "Try another dtype or op there, or move that part to the CPU. Please report it too.",
    "out_of_memory": (
        "Use a smaller batch, bfloat16, activation checkpointing, or FSDP over more chips."
    ),
    "recompile": (
        "Keep that the same in each step. If it is a size, call torch.tpu.mark_dynamic on the "
        "input, or pad it to a few fixed sizes."
    ),
    "no_replay": "Keep what changes in tpu tensors of a few shapes, or move it out of the step.",
    "exact_shape": "Use another op there, or pad its input yourself to a few fixed sizes.",
    "host_fallback": "Use another op, or keep this part out of the loop.",
    "host_read": "Keep the value on the device, or read it only every so many steps.",
    "float64": "Use float32. NumPy makes float64 by default, so convert its arrays with .float().",
    "matmul_precision": (
        'Use torch.autocast("tpu"), or torch.set_float32_matmul_precision("medium") for one pass '
        'or "high" for three.'
    ),
    "mxu_waste": "Use multiples of 128 or 256, as with fewer and wider attention heads.",
}


class Watcher:
    """`before_compile` gets the finding that would hold if the compiler ended the process."""

    def __init__(
        self,
        ledger: Ledger,
        counter: StepCounter,
        script: str,
        before_compile: Callable[[Finding | None], None],
    ) -> None:
        self._ledger, self._counter, self._before_compile = ledger, counter, before_compile
        self._unknown = Location(script, 1)
        self._plain_upload = startup.hooks().upload
        # By their finding, line and subject. Each comes with the iteration that it was in.
        self._events: dict[tuple[str, Location, str], list[tuple[int, Event]]] = {}
        self._reads: collections.Counter[Location] = collections.Counter()
        self._last_upload = self._unknown
        self._uploads = weakref.WeakValueDictionary[int, Any]()
        self._has_launched_since_read = False
        self._is_call_counted = True

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "choose_executable": observing(tiers.choose_and_wait, self._ledger, self._note_launch),
            "upload": self._upload,
            "download": self._download,
        }

    def _here(self) -> Location:
        return locations.here() or self._unknown

    def listen(self, event: Event) -> None:
        if (kind := _FINDINGS.get(event.kind)) and not event.settles:
            key = kind, event.location or self._unknown, f"{event.what} {event.within}"
            self._events.setdefault(key, []).append((self._counter.iteration, event))
        if event.kind is Kind.NO_REPLAY:  # A step that has given up launches no capture to count.
            was_counted, self._is_call_counted = self._is_call_counted, False
            if not was_counted:
                self._counter.note_replay()

    def _note_launch(self, launches: Launches) -> None:
        self._has_launched_since_read = True
        if launches.count == 1:
            launches.program.trace_steps()
            self._before_compile(self._refusal(launches, "it ended the process"))
            _ = launches.verdict
            self._before_compile(None)
        if launches.program.steps[0].parts:
            self._is_call_counted = True
            self._counter.note_replay()

    def _upload(self, *description: Any) -> Any:
        most = self._ledger.most_buffer_bytes
        buffer = self._ledger.note_upload(self._plain_upload(*description))
        self._uploads[id(buffer)] = buffer
        if self._ledger.most_buffer_bytes > most:
            self._last_upload = self._here()
        return buffer

    def _download(self, buffer: Any) -> Any:
        # Saving a checkpoint reads many tensors at one line, but waits only once. An upload that
        # is read back, as for padding it, waits for no program.
        if self._has_launched_since_read and id(buffer) not in self._uploads:
            self._has_launched_since_read = False
            self._reads[self._here()] += 1
            self._counter.note_read(self._here())
        return transfers.download(buffer)

    def _location_of(self, step: Step) -> Location:
        return calls.of(step).lines[0] or self._unknown

    def _refusal(self, launches: Launches, words: str) -> Finding:
        message = f"A {self._ledger.chip.name} refuses {launches.program.name}: {words}"
        return _finding("refused", self._location_of(launches.program.ops[0]), message)

    def findings(self) -> Iterator[Finding]:
        runs: collections.Counter[Step] = collections.Counter()
        for launches in self._ledger.launches.values():
            for step in launches.program.ops:
                runs[step] += launches.count
            if words := launches.verdict.refusal:
                yield self._refusal(launches, words)
        yield from self._memory_findings()
        yield from self._recurring_findings()
        cut = {
            (self._location_of(s), s.name): why for s in runs if (why := calls.of(s).exact_because)
        }
        for (location, name), reason in cut.items():
            message = f"{name} is compiled for each size that it meets, since {reason}"
            yield _finding("exact_shape", location, message)
        yield from self._host_findings(runs)
        yield from self._float64_findings(runs)
        yield from self._matmul_findings(runs)

    def _memory_findings(self) -> Iterator[Finding]:
        peak, largest = self._ledger.peak()
        if peak > (hbm := self._ledger.chip.hbm_bytes):
            at = self._location_of(largest.program.ops[-1]) if largest else self._last_upload
            message = f"It needs {format_bytes(peak)} here, and the chip has {format_bytes(hbm)}"
            yield _finding("out_of_memory", at, message)

    def _recurring_findings(self) -> Iterator[Finding]:
        """One for each line. A script with no steps has only the number of events to go by."""
        steps, found = self._counter.steps, dict[tuple[str, Location], Finding]()
        needed = max(_FEWEST_RECURRENCES, min(steps // 2, _ENOUGH_RECURRENCES))
        for (kind, at, _), noted in sorted(self._events.items(), key=lambda item: -len(item[1])):
            iterations, last = {iteration for iteration, _ in noted}, noted[-1][1]
            recurs = len(iterations) >= needed if steps else len(noted) >= _ENOUGH_RECURRENCES
            if recurs and kind != "host_fallback":
                within = f" in {last.within}" if last.within else ""
                verb = "compile" if last.kind is Kind.LOAD else last.kind.value
                message = f"{verb} {last.what}{within}, {len(noted)} times. Last, {last.reason}"
                found.setdefault((kind, at), _finding(kind, at, message))
        yield from found.values()

    def _host_findings(self, runs: collections.Counter[Step]) -> Iterator[Finding]:
        fallbacks = collections.Counter(
            (location, event.what, event.reason)
            for (kind, location, _), noted in self._events.items()
            for _, event in noted
            if kind == "host_fallback"
        )
        falling_back = {location for location, _, _ in fallbacks}
        for step, count in runs.items():
            if step.host_on_tpu:
                fallbacks[self._location_of(step), step.name, step.host_on_tpu] += count
        for (location, name, reason), count in fallbacks.most_common():
            message = f"{name} runs on the host, since {reason} (calls: {count})"
            yield _finding("host_fallback", location, message)
        for location, count in self._reads.most_common():
            if count >= _READS_IN_A_LOOP and location not in falling_back:
                message = f"The host waited for the device {count} times"
                yield _finding("host_read", location, message)

    def _float64_findings(self, runs: collections.Counter[Step]) -> Iterator[Finding]:
        names: dict[Location, str] = {}
        for step in runs:
            if any(t.dtype in _DOUBLES for t in (*step.input_types, *step.output_types)):
                names.setdefault(self._location_of(step), step.name)
        for location, name in names.items():
            message = f"{name} uses float64, which a TPU emulates slowly and less precisely"
            yield _finding("float64", location, message)

    def _matmul_findings(self, runs: collections.Counter[Step]) -> Iterator[Finding]:
        """Only of forward passes, which have the user's lines."""
        size = self._ledger.chip.mxu_size
        precise: collections.Counter[Location] = collections.Counter()
        wasted: collections.Counter[tuple[Location, str, str]] = collections.Counter()
        total = 0
        for step, count in runs.items():
            location, is_backward = self._location_of(step), calls.of(step).is_backward
            for product in () if is_backward else matmuls.products_in(step.traced().jaxpr):
                total += count * (product.flops + product.wasted_flops(size))
                if product.is_six_passes:
                    precise[location] += count * product.flops
                if sizes := " and ".join(map(str, product.odd_sizes)):
                    name = "attention" if "attention" in step.name else step.name
                    wasted[location, name, sizes] += count * product.wasted_flops(size)
        for location, _ in precise.most_common():
            message = "A float32 matrix product costs about six bfloat16 passes"
            yield _finding("matmul_precision", location, message)
        for (location, name, sizes), flops in wasted.most_common():
            message = (
                f"{name} pads a width of {sizes} to fit the {size}x{size} matrix unit, which "
                f"wastes {flops / total:.1%} of all its forward work"
            )
            yield _finding("mxu_waste", location, message)


def _finding(kind: str, location: Location, message: str) -> Finding:
    return Finding(kind, *location, message, _REMEDIES[kind])
