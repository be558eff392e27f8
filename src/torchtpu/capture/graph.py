"""`torch.accelerator.Graph` on `tpu`: `protocol.Graph`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtpu.capture.optimizers import settings_of
from torchtpu.native import core
from torchtpu.native.protocol import Replay, Segment
from torchtpu.programs import host_state, optimizer_steps

_OR_CAPTURE = "Or use torch.tpu.capture(step), which takes any optimizer and schedule."


class Graph:
    def __init__(self, keep_graph: bool, start_compile: Callable[[Segment], object]) -> None:
        self._keeps_graph, self._start_compile = keep_graph, start_compile
        self._replay: Replay | None = None
        self._capturing: contextlib.ExitStack | None = None
        self._settings: dict[Optimizer, Any] = {}
        self._epochs: dict[LRScheduler, int] = {}

    def capture_begin(self) -> None:
        if self._replay:
            raise RuntimeError("This graph is already captured. Call reset(), or make a new one.")
        core().begin_capture(False)
        self._capturing = contextlib.ExitStack()
        self._capturing.enter_context(optimizer_steps.captured(self._before_optimizer))

    def capture_end(self) -> None:
        if not self._capturing:
            raise RuntimeError("This graph is not capturing. Call capture_begin() first.")
        replay = core().end_capture([], [], [])
        self._capturing.close()
        self._capturing, epochs, self._epochs = None, self._epochs, {}
        if any(scheduler.last_epoch != epoch for scheduler, epoch in epochs.items()):
            raise RuntimeError(
                "A scheduler's step cannot be captured, since a replay would repeat one learning "
                f"rate. Make lr a tpu tensor, and step the scheduler between replays. {_OR_CAPTURE}"
            )
        self._replay = replay
        if not (self._keeps_graph or replay.has_refused()):
            self.instantiate()

    def instantiate(self) -> None:
        """Starts the compile, for which the first replay waits."""
        if segment := self._captured().segment():
            self._start_compile(segment)

    def replay(self) -> None:
        replay = self._captured()
        for optimizer, captured in self._settings.items():
            _require_unchanged(optimizer, captured)
        replay.append([], [], False, None)
        core().launch_due()

    def reset(self) -> None:
        if self._capturing:
            core().end_capture([], [], [])
            self._capturing.close()
            self._capturing, self._epochs = None, {}
        self._replay, self._settings = None, {}

    def debug_dump(self, path: str) -> None:
        segment = self._captured().segment()
        Path(path).write_text(str(segment.calls[0][0].traced().jaxpr) if segment else "")

    def _captured(self) -> Replay:
        if not self._replay or self._replay.has_refused():
            raise RuntimeError(
                "This graph has no successful capture. Call reset(), and then capture it."
            )
        return self._replay

    def _before_optimizer(self, optimizer: Optimizer) -> None:
        _require_capturable(optimizer)
        self._settings[optimizer] = settings_of(optimizer)
        schedulers = host_state.find_schedulers(optimizer)
        self._epochs = {each: each.last_epoch for each in schedulers} | self._epochs


def _require_capturable(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        states = [optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None]
        values = [value for state in states for value in state.values() if value is not None]
        is_on_host = any(not torch.is_tensor(value) or value.is_cpu for value in values)
        if is_on_host or not (group.get("capturable", True) or group.get("fused")):
            core().refuse_in_capture(
                f"The step count that this {name} keeps on the host",
                f"Make it with capturable=True. {_OR_CAPTURE}",
            )
        has_state = not isinstance(optimizer, torch.optim.SGD) or group["momentum"] != 0
        if has_state and type(optimizer).__module__.startswith("torch.") and not all(states):
            core().refuse_in_capture(
                f"The first step of this {name}, which makes its state,",
                f"Run one step before the capture. {_OR_CAPTURE}",
            )


def _require_unchanged(optimizer: Optimizer, captured: dict[tuple[int, str], Any]) -> None:
    for (group, name), value in settings_of(optimizer).items():
        if captured.get((group, name), value) != value:
            raise RuntimeError(
                f"This graph was captured with {name}={captured[group, name]}, and its "
                f"{type(optimizer).__name__} now has {name}={value}, which a replay would ignore. "
                f"Make {name} a tpu tensor and change that in place, or capture again. "
                + _OR_CAPTURE
            )
