"""Watches a script use the device, and turns what it sees into findings."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torchtpu.device import startup
from torchtpu.graph.step import Step
from torchtpu.native.protocol import Kernel, Plan, PlanRequest, Record, Redirect
from torchtpu.planning import fallback, planner
from torchtpu.preflight import matmuls
from torchtpu.preflight.ledger import Launches, Ledger, observing
from torchtpu.preflight.recompiles import Recompiles
from torchtpu.preflight.report import Finding
from torchtpu.preflight.steps import StepCounter
from torchtpu.programs import tiers
from torchtpu.runtime import locations, transfers
from torchtpu.runtime.chips import format_bytes
from torchtpu.runtime.locations import Location

_READS_IN_A_LOOP = 3
_DOUBLES = (torch.float64, torch.complex128)
_REMEDIES = {
    "refused": "Try another dtype or op there, or move that part to the CPU. Please report it too.",
    "out_of_memory": (
        "Use a smaller batch, bfloat16, activation checkpointing, or FSDP over more chips."
    ),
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


class _Origin(NamedTuple):
    location: Location
    is_backward: bool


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
        self._origins: dict[int, _Origin] = {}
        self._recompiles = Recompiles()
        self._plain_upload = startup.hooks().upload
        self._unpadded: dict[tuple[Location, str], str] = {}
        self._fallbacks: collections.Counter[tuple[Location, str, str]] = collections.Counter()
        self._reads: collections.Counter[Location] = collections.Counter()
        self._last_upload = self._unknown
        self._has_launched_since_read = self._is_falling_back = False

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "make_plan": self._make_plan,
            "run_unclaimed": functools.partial(
                self._fall_back, fallback.run_unclaimed, "it has no lowering"
            ),
            "choose_executable": observing(tiers.choose_and_wait, self._ledger, self._note_launch),
            "upload": self._upload,
            "download": self._download,
        }

    def _here(self) -> Location:
        return locations.here() or self._unknown

    def _make_plan(self, request: PlanRequest) -> Plan:
        op, given, plan = request.op, request.arguments, planner.make_plan(request)
        if isinstance(plan, Redirect) and plan.on_host_because:
            return Redirect(functools.partial(self._fall_back, plan.kernel, plan.on_host_because))
        if not isinstance(plan, Record) or not isinstance(plan.step, Step):
            return plan
        if plan.step.digest not in self._origins:
            plan.step.traced()  # While the graph that it may come from is alive.
            stack = locations.stack()
            origin = _Origin(self._here(), locations.is_in_backward())
            self._origins[plan.step.digest] = origin
            if plan.exact_because:
                self._unpadded.setdefault((origin.location, plan.step.name), plan.exact_because)
            callers = (*stack, *self._counter.running_modules)
            if plan.is_padded:
                self._recompiles.forget(op, callers)
            elif not origin.is_backward:
                self._recompiles.note(op, given, origin.location, callers, self._counter.iteration)
        return plan

    def _fall_back(self, run: Kernel, reason: str, op: OpOverload, given: Sequence[Any]) -> Any:
        self._fallbacks[self._here(), op._schema.name, reason] += 1
        self._is_falling_back = True
        try:
            return run(op, given)
        finally:
            self._is_falling_back = False

    def _note_launch(self, launches: Launches) -> None:
        self._has_launched_since_read = True
        if launches.count == 1:
            self._before_compile(self._refusal(launches, "it ended the process"))
            _ = launches.verdict
            self._before_compile(None)
        if launches.program.steps[0].parts:
            self._counter.note_replay()

    def _upload(self, *description: Any) -> Any:
        most = self._ledger.most_buffer_bytes
        buffer = self._ledger.note_upload(self._plain_upload(*description))
        if self._ledger.most_buffer_bytes > most:
            self._last_upload = self._here()
        return buffer

    def _download(self, buffer: Any) -> Any:
        # Saving a checkpoint reads many tensors at one line, but waits only once.
        if self._has_launched_since_read and not self._is_falling_back:
            self._has_launched_since_read = False
            self._reads[self._here()] += 1
            self._counter.note_read(self._here())
        return transfers.download(buffer)

    def _location_of(self, step: Step) -> Location:
        origin = self._origins.get(step.digest)  # A capture of copies alone has no op.
        return origin.location if origin else self._unknown

    def _refusal(self, launches: Launches, words: str) -> Finding:
        message = f"A {self._ledger.chip.name} refuses {launches.program.name}: {words}"
        return _finding("refused", self._location_of(_op_steps(launches)[0]), message)

    def findings(self) -> Iterator[Finding]:
        runs: collections.Counter[Step] = collections.Counter()
        for launches in self._ledger.launches.values():
            for step in _op_steps(launches):
                runs[step] += launches.count
            if words := launches.verdict.refusal:
                yield self._refusal(launches, words)
        yield from self._memory_findings()
        yield from self._recompiles.findings()
        for (location, name), reason in self._unpadded.items():
            message = f"{name} is compiled for each size that it meets, since {reason}"
            yield _finding("exact_shape", location, message)
        yield from self._host_findings(runs)
        yield from self._float64_findings(runs)
        yield from self._matmul_findings(runs)

    def _memory_findings(self) -> Iterator[Finding]:
        peak, largest = self._ledger.peak()
        if peak > (hbm := self._ledger.chip.hbm_bytes):
            at = self._location_of(_op_steps(largest)[-1]) if largest else self._last_upload
            message = f"It needs {format_bytes(peak)} here, and the chip has {format_bytes(hbm)}"
            yield _finding("out_of_memory", at, message)

    def _host_findings(self, runs: collections.Counter[Step]) -> Iterator[Finding]:
        fallbacks = self._fallbacks.copy()
        for step, count in runs.items():
            if step.host_on_tpu:
                fallbacks[self._location_of(step), step.name, step.host_on_tpu] += count
        for (location, name, reason), count in fallbacks.most_common():
            message = f"{name} runs on the host, since {reason} (calls: {count})"
            yield _finding("host_fallback", location, message)
        for location, count in self._reads.most_common():
            if count >= _READS_IN_A_LOOP:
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
            location, is_backward = self._origins.get(step.digest, (self._unknown, False))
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


def _op_steps(launches: Launches) -> list[Step]:
    return [part for step in launches.program.steps for part in step.parts or [step]]


def _finding(kind: str, location: Location, message: str) -> Finding:
    return Finding(kind, *location, message, _REMEDIES[kind])
