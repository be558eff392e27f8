"""Follows optimizers and schedulers through a capture, so that their numbers go on changing."""

import collections
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchtpu.capture.host_program import Compiled, Followed, HostProgram, plain
from torchtpu.capture.state import State
from torchtpu.native import core
from torchtpu.ops.kit.trees import leaves, tensors_in
from torchtpu.programs import host_state, optimizer_steps

_READS_VALUE = {"item", "tolist", "__float__", "__int__", "__index__", "__bool__"}


def settings_of(optimizer: Optimizer) -> dict[tuple[int, str], Any]:
    """The numbers that the host has, by group and name."""
    return {
        (index, name): _value_of(value)
        for index, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, int) or _has_floats(value) or _is_host_scalar(value)
    }


def _value_of(setting: Any) -> Any:
    return setting.item() if type(setting) is torch.Tensor else setting


def _has_floats(value: object) -> bool:
    if type(value) is tuple:
        return all(isinstance(item, float) for item in value)
    return isinstance(value, float)


def _is_host_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1


class _DeviceCall(NamedTuple):
    # The capture's numbers that came from it.
    sites: range
    tracked: Sequence[Followed]
    constants: Sequence[float]


class Stepped(NamedTuple):
    optimizer: Optimizer
    # How many of the capture's checks come before its step.
    checks: int
    # Its own among the tracker's counters.
    counters: range


class HostArithmetic:
    """What the host does in each replay."""

    def __init__(self, tracker: "Tracker", sites: Sequence[int], program: Compiled) -> None:
        self._sites, self._program = sites, program
        self._views = [counter.detach().numpy() for counter in tracker.counters]
        self._settings = tracker.settings
        self.scheduler_steps = tracker.scheduler_steps
        self.stepped = tracker.stepped
        self._counts_before: list[Any] = []

    def saved(self, stepped: Stepped) -> Callable[[], None]:
        """Gives a function that takes back this optimizer's part of the last `advance`."""
        counts, put_back_settings = (
            self._counts_before,
            host_state.saved_settings(stepped.optimizer),
        )

        def put_back() -> None:
            put_back_settings()
            for position in stepped.counters:
                self._views[position].fill(counts[position])

        return put_back

    def settings(self) -> list[Any]:
        return [_value_of(group.get(name)) for group, name in self._settings]

    def advance(self, is_trial: bool = False) -> list[tuple[int, float]] | None:
        """The step's numbers by site. If they cannot be worked out, nothing changes."""
        before = self._counts_before = list(map(np.ndarray.item, self._views))
        try:
            numbers = self._program()
        except (ArithmeticError, LookupError, TypeError):
            numbers = None
        if is_trial or numbers is None:
            for view, value in zip(self._views, before, strict=True):
                view.fill(value)
        return None if numbers is None else list(zip(self._sites, numbers, strict=True))


class Tracker(TorchFunctionMode):
    """It is a mode only within an optimizer's step."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state
        # The groups' entries and the CPU tensors that the host's program reads.
        self.settings: list[tuple[dict[str, Any], str]] = []
        self.counters: list[torch.Tensor] = []
        self.scheduler_steps: list[Callable[[], None]] = []
        self.stepped: list[Stepped] = []
        # For each of those, what puts the host's state back as it was before its step.
        self.undos: list[Callable[[], None]] = []
        self.obstacle: str | None = None
        # As `HostArithmetic.settings` would have given them before the step.
        self.first_settings: list[Any] = []
        self._program = HostProgram()
        self._calls: list[_DeviceCall] = []
        self._depth = 0
        self._in_step = contextlib.ExitStack()
        self._expected: dict[Optimizer, Any] = {}
        self.scheduled: set[Optimizer] = set()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with optimizer_steps.captured(self._before_step, self._after_step), self._in_step:
            yield
        for optimizer in self._expected:
            self._expect_settings(optimizer)

    def finish(self, numbers: Sequence[float]) -> HostArithmetic:
        """Finds which of the capture's numbers came from the host's program."""
        found: dict[int, Followed] = {}
        for call in self._calls:
            by_value = collections.defaultdict(list)
            for tracked in call.tracked:
                by_value[plain(tracked)].append(tracked)
            for value, (first, *others) in by_value.items():
                sites = [site for site in call.sites if numbers[site] == value]
                # Equal numbers cannot be told apart, so they must stay equal.
                for other in others:
                    self._program.require_equal(first.variable, other)
                if not sites or value in call.constants:
                    self._program.require_equal(first.variable, value)
                else:
                    found |= dict.fromkeys(sites, first)
        return HostArithmetic(self, list(found), self._program.compile(list(found.values())))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = core().captured_so_far()[1] if core().is_capturing() else 0
        result = func(*args, **kwargs)
        if not core().is_capturing():  # A read of the device has ended it.
            return result
        given = list(leaves([args, [*kwargs.values()]]))
        if not (tensors := tensors_in([given, result])):
            return result
        if not all(tensor.is_cpu for tensor in tensors):
            tracked = [x for x in given if isinstance(x, Followed)]
            tracked += [self._program.call(float, x) for x in given if _is_host_scalar(x)]
            constants = [x for x in given if type(x) in (int, float)]
            sites = range(first, core().captured_so_far()[1])
            self._calls += [_DeviceCall(sites, tracked, constants)] if tracked else []
        elif func is torch.Tensor.item and isinstance(result, float):
            return self._program.note_read(result, args[0])
        elif result is None or tensors_in(result) or func.__name__ in _READS_VALUE:
            return self._program.note(result, func, *args, **kwargs)
        return result

    def _before_step(self, optimizer: Optimizer) -> None:
        if optimizer in self.scheduled:
            self.obstacle = "it steps a scheduler before its optimizer"
        self._depth += 1
        if self._depth > 1:  # A subclass or a wrapper calls the step within.
            return
        self._expect_settings(optimizer)
        self.undos.append(host_state.saved(optimizer))
        self._state.is_in_optimizer = True
        self._in_step.callback(setattr, self._state, "is_in_optimizer", False)
        first_counter = len(self.counters)
        values = (value for state in optimizer.state.values() for value in state.values())
        self.counters += filter(_is_host_scalar, values)
        for group in optimizer.param_groups:
            for name, value in list(group.items()):
                if _has_floats(value):
                    self._in_step.enter_context(self._tracked_setting(group, name))
                elif _is_host_scalar(value):
                    self.counters.append(value)
                else:
                    continue
                self.settings.append((group, name))
                self.first_settings.append(_value_of(value))
        counters = range(first_counter, len(self.counters))
        self.stepped.append(Stepped(optimizer, core().captured_so_far()[3], counters))
        self._in_step.enter_context(self)

    def _after_step(self, _: Optimizer) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._in_step.close()

    @contextlib.contextmanager
    def _tracked_setting(self, group: dict[str, Any], name: str) -> Iterator[None]:
        value, read = group[name], self._program.call
        self._state.holder(group, name, f"the optimizer's {name}")
        tracked = group[name] = (
            tuple(read(_item, group, name, index) for index in range(len(value)))
            if isinstance(value, tuple)
            else read(_item, group, name)
        )
        try:
            yield
        finally:
            group[name] = value if group[name] is tracked else plain(group[name])

    @contextlib.contextmanager
    def step_of(self, frame: types.FrameType, function: Any) -> Iterator[None]:
        """Around a scheduler's step, which runs in that frame."""
        code, before = frame.f_code, core().captured_so_far()
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        scheduler, *given = map(frame.f_locals.__getitem__, names)
        self._expect_settings(scheduler.optimizer)
        yield
        has_written = not core().is_capturing() or core().captured_so_far() != before
        if has_written or any(value is not None for value in given) or self._depth:
            self.obstacle = "it steps a scheduler that takes arguments or writes a tpu tensor"
        self.scheduler_steps.append(functools.partial(function, scheduler))
        self.scheduled.add(scheduler.optimizer)
        self._expected[scheduler.optimizer] = settings_of(scheduler.optimizer)

    def _expect_settings(self, optimizer: Optimizer) -> None:
        settings = settings_of(optimizer)
        for (group, name), value in self._expected.setdefault(optimizer, settings).items():
            if settings.get((group, name)) != value:
                self.obstacle = f"it sets the {name} of {type(optimizer).__name__}"


def _item(group: dict[str, Any], *keys: Any) -> float:
    value = functools.reduce(operator.getitem, keys, group)
    if not isinstance(value, int | float):
        raise TypeError("The setting is no longer a number.")
    return float(value)
