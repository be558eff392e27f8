"""Watches a step's Python run, one instruction at a time, and notes all the state that it uses."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch._C._dynamo import eval_frame
from torch.optim.lr_scheduler import LRScheduler

from torchtpu.capture import calls, compiled, host_program
from torchtpu.capture.bytecode import Action, Use, is_in_call, is_resumed, layout_of
from torchtpu.capture.natives import PLAIN, Kind, kind_of
from torchtpu.capture.state import ABSENT, State, Unseen, users_line
from torchtpu.native import core

Frame = types.FrameType

# These only pass calls on, so what they call is observed although they are not.
_PASSING = (
    "torchtpu.integrations.",
    "torchtpu.device.capturing",
    "torchtpu.device.distributed",
    "torchtpu.programs.optimizer_steps:_outside_step",
    "torch._dynamo.eval_frame",
    "torch._dynamo.external_utils",
    "torch._compile",
    "torch.autograd.graph:_engine_run_backward",
    "torch._functorch._aot_autograd.",
    "torch._functorch.aot_autograd",
)
# What these and their callees keep are caches and handles, which no step's result depends on.
_SELF_CONTAINED = (
    "torchtpu.",
    "importlib.",
    "_frozen_importlib",
    "warnings:",
    "_py_warnings:",
    "torch:compile",
    "torch._dynamo.",
    "torch.distributed.tensor._dispatch",
    "torch.distributed.tensor._sharding_prop",
    "torch.utils.hooks:RemovableHandle.__init__",
    "torch._ops:_OpNamespace.__getattr__",
    "torch._ops:OpOverloadPacket.__getattr__",
)
_CALLED_FROM_C = ("__torch_function__", "__torch_dispatch__")
# These read the device's own state.
_CHANGING = (
    "torchtpu.device.memory:",
    "torchtpu.device.random:initial_seed",
    "torchtpu.runtime.statistics:",
)
# Its arguments may be lists of settings.
_KERNEL = "torchtpu.pallas.calling:wrap.<locals>.kernel"
_CONTAINERS = (Kind.DICT, Kind.LIST, Kind.ITERABLE, Kind.ARRAY)
_MUTATORS = frozenset(("append", "extend", "update", "pop", "add", "setattr", "fill", "fill_"))


class Schedulers(Protocol):
    def step_of(self, frame: Frame, function: Any) -> contextlib.AbstractContextManager[None]: ...


class Observer:
    def __init__(self, state: State, schedulers: Schedulers) -> None:
        self._state, self._schedulers = state, schedulers
        # Why the step cannot be replayed, and where.
        self.obstacle: str | None = None
        # A hash of the instructions that have run, in order.
        self.path = 0
        self._unobserved: Frame | None = None
        self._leave_unobserved = contextlib.ExitStack()
        self._sequels: dict[int, Callable[[Frame], None]] = {}
        self._is_in_scheduler = self._scheduler_has_written = False
        self._slots_of = core().slots_of
        self._handlers = {use: getattr(self, f"_{use.name.lower()}") for use in Use}

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A backward pass then runs on this thread, where its hooks are seen."""
        if self.obstacle:
            return function(*args, **kwargs)
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before it starts tracing.
        try:
            calls.note(self._state, function, args, kwargs)
        except Exception as error:
            self._give_up(error, None)
        with torch.autograd.set_multithreading_enabled(False), self._leave_unobserved:
            try:
                sys.settrace(self._enter)
                return function(*args, **kwargs)
            finally:
                tracer = sys.gettrace()
                sys.settrace(previous)
                self._sequels.clear()
                self._state.move_to(None)
                if tracer != self._enter:
                    self.stop("replaces or interrupts Python's trace function", None)

    def stop(self, reason: str, frame: Frame | None) -> None:
        if self.obstacle is None:
            self.obstacle = f"it {reason}" + (f", at {users_line(frame)}" if frame else "")

    def _enter(self, frame: Frame, *_: object) -> Any:
        if self.obstacle:
            return None
        if self._unobserved:
            if self._is_in_scheduler:
                self._scheduler_has_written |= _may_write(frame)
            return None
        name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
        if name.startswith(_PASSING):
            return None
        frame.f_trace_lines = False
        if name.startswith(_CHANGING):
            return self.stop(f"calls {frame.f_code.co_name}(), whose result changes", frame)
        if name.startswith(_SELF_CONTAINED) and name != _KERNEL:
            self._unobserved = frame
            return self._until_return
        try:
            self._state.move_to(frame)
            return self._enter_observed(frame)
        except Exception as error:
            return self._give_up(error, frame)

    def _give_up(self, error: Exception, frame: Frame | None) -> None:
        is_known = isinstance(error, Unseen)
        self.stop(str(error) if is_known else f"could not be observed ({error!r})", frame)

    def _until_return(self, frame: Frame, event: str, _: object) -> Any:
        if event == "return":
            self._leave_unobserved.close()
            self._unobserved, self._is_in_scheduler = None, False
        return self._until_return

    def _enter_observed(self, frame: Frame) -> Any:
        code, state, function = frame.f_code, self._state, core().function_of(frame)
        actions, new_cells, packed = layout_of(code)
        self._state.new.update(
            id(cell) for at in new_cells for cell in self._slots_of(frame, at, 1)
        )
        arguments = self._arguments(frame, 0, code.co_argcount, new_cells)
        if code.co_name == "step" and arguments and issubclass(type(arguments[0]), LRScheduler):
            # Each replay calls it again.
            self._leave_unobserved.enter_context(self._schedulers.step_of(frame, function))
            self._unobserved, self._is_in_scheduler = frame, True
            self._scheduler_has_written |= _may_write(frame)
            return self._until_return
        if code.co_name == "__init__" and arguments and id(arguments[0]) not in state.names:
            self._state.new.add(id(arguments[0]))
        if _is_called_from_c(frame):
            self._find_lasting([*arguments, *(function.__defaults__ or ())], code.co_name)
        if id(function) in state.names:
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                state.use(state.attribute(function, part), is_deep=False)
        for values in self._arguments(frame, packed.start, len(packed), new_cells):
            for value in values.values() if type(values) is dict else values or ():
                state.use(value)
        if guards := compiled.guards_of(code):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if id(cell) not in state.new:
                    state.holder(cell, None, name)
            given = (x for x in frame.f_locals.values() if kind_of(type(x)) not in _CONTAINERS)
            self._find_lasting([*given], code.co_name)
            compiled.repeat_reads(state, guards, frame)
        frame.f_trace = tracer = functools.partial(self._trace, actions)
        frame.f_trace_opcodes = True
        return tracer

    def _arguments(self, frame: Frame, first: int, count: int, cells: tuple[int, ...]) -> list[Any]:
        """When a generator goes on, they may have been deleted or rebound, and were seen before."""
        if is_resumed(frame):
            return []
        values = enumerate(self._slots_of(frame, first, count), first)
        return [value.cell_contents if at in cells else value for at, value in values]

    def _find_lasting(self, values: list[Any], name: str) -> None:
        """C code may have kept these since before the step, as it keeps a hook's own object."""
        for value in values:
            is_made = id(value) in self._state.new or kind_of(type(value)) in (
                Kind.TENSOR,
                Kind.TUPLE,
            )
            if not (is_made or issubclass(type(value), torch._C._FunctionBase)):
                self._state.find(value, f"an argument of {name}")

    def _trace(self, actions: dict[int, Action], frame: Frame, event: str, _: object) -> Any:
        if self.obstacle:
            frame.f_trace_opcodes = False
            return None
        try:
            if self._sequels and (event != "opcode" or not is_in_call(frame)):
                sequel = self._sequels.pop(id(frame), None)
                if sequel and event == "opcode":
                    sequel(frame)
            if event == "opcode" and (action := actions.get(frame.f_lasti)):
                self.path = hash((self.path, id(action)))
                operands = self._slots_of(frame, action.first_slot, action.slots)
                self._state.move_to(frame, action.writes)
                self._handlers[action.use](frame, action, operands)
        except Exception as error:
            self._give_up(error, frame)
        return frame.f_trace

    def _contents(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        for value in operands:
            self._state.use(value)

    def _items(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        self._state.use(operands[0], is_deep=False)

    def _operator(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        for value in operands:
            self._state.use_wholly(value)
        if self._state.is_in_optimizer:
            host_program.pin_unless_followed(operands)

    def _attribute(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        self._note_value(self._state.attribute(operands[0], action.detail), frame)

    _super_attribute = _attribute

    def _subscript(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        *stored, container, key = operands
        self._note_value(self._state.item(container, key), frame)
        self._contents(frame, action, [key, *stored])

    def _membership(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        key, container = operands
        self._state.use(key)
        if kind_of(type(container)) is Kind.DICT:
            self._state.item(container, key)
        else:
            self._state.use(container)

    def _cell(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        if id(cell := operands[0]) not in self._state.new:
            self._note_value(self._state.holder(cell, None, action.detail), frame)

    def _global(self, frame: Frame, action: Action, _: object) -> None:
        name, state = action.detail, self._state
        if (value := state.holder(frame.f_globals, name, name)) is ABSENT:
            state.holder(frame.f_builtins, name, name)
        self._note_value(value, frame)

    def _call(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        if type(operands[0]) is types.FunctionType:
            return
        names = operands.pop() if action.detail is None else action.detail
        function, *args = operands[: len(operands) - len(names)]
        kwargs = dict(zip(names, operands[len(args) + 1 :], strict=True))
        self._note_call(frame, action, function, args, kwargs)

    def _unpacking_call(self, frame: Frame, action: Action, operands: list[Any]) -> None:
        function, args, kwargs, *_ = *operands, {}
        self._contents(frame, action, [args, kwargs])
        is_listed = type(args) in (tuple, list)
        if not is_listed and (function in (getattr, setattr) or type(args) is types.GeneratorType):
            self._state.use(function)
        self._note_call(frame, action, function, args if is_listed else [None], dict(kwargs))

    def _note_call(self, frame: Frame, action: Action, function: Any, *given: Any) -> None:
        if sequel := calls.note(self._state, function, *given):
            slot = action.first_slot
            self._sequels[id(frame)] = lambda it: sequel(self._slots_of(it, slot, 1)[0])

    def _unknown(self, frame: Frame, action: Action, _: object) -> None:
        raise Unseen(f"runs Python's {action.detail} instruction")

    def _note_value(self, value: Any, frame: Frame) -> None:
        """A replay steps its schedulers last, and so would not see what they have written."""
        if not self._scheduler_has_written or _is_pytorchs(frame):
            return
        if isinstance(value, PLAIN) or kind_of(type(value)) in _CONTAINERS:
            raise Unseen("reads state after the step of a scheduler that may have changed it")


# Within a compiled function, Dynamo would compile these too.
for _function in (Observer._enter, Observer._trace, Observer._until_return):
    _SKIP = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(
        _function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )


def _is_pytorchs(frame: Frame) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.", "torchtpu."))


def _is_called_from_c(frame: Frame) -> bool:
    is_hook = frame.f_back is not None and frame.f_back.f_code.co_name == "_engine_run_backward"
    return (is_hook or frame.f_code.co_name in _CALLED_FROM_C) and not _is_pytorchs(frame)


def _may_write(frame: Frame) -> bool:
    code = frame.f_code
    if _is_pytorchs(frame):
        return False
    writes = any(action.writes for action in layout_of(code).actions.values())
    return writes or not _MUTATORS.isdisjoint(code.co_names)
