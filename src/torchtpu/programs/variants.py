"""One interface of a program, from its compile or its load until its last launch."""

import functools
from typing import Any

from torchtpu.cache import disk
from torchtpu.graph.executable import Executable
from torchtpu.graph.program import Interface, Program
from torchtpu.native.protocol import Origin, Selection
from torchtpu.programs import baking
from torchtpu.programs.compile_pool import Task
from torchtpu.runtime import compiler, events, user_options
from torchtpu.runtime.notices import warn_once
from torchtpu.runtime.statistics import totals


class Variant:
    _task: Task[Executable | None]

    def __init__(self, program: Program, interface: Interface, origin: Origin | None) -> None:
        self._program, self.interface, self._origin = program, interface, origin
        self._options = user_options.current()
        self._key = user_options.name_with(program.digest), interface
        self._recompile: Task[Executable] | None = None
        self._has_been_selected = self._has_baked = False
        # What its executable takes in the host's memory, once there is one.
        self.nbytes = 0

    @functools.cached_property
    def is_on_disk(self) -> bool:
        return disk.has(self._key)

    def start(self, is_awaited: bool, is_recompile: bool = False) -> "Variant":
        """Launches wait for a variant that is awaited. They take any other once it is ready."""
        self._is_awaited = is_awaited
        # Counted now, so that the statistics do not depend on timing.
        self._counts = totals.programs
        self._count_names = ("compiled", "loaded") if not is_recompile else ("recompiled",) * 2
        self._counts[self._count_names[self.is_on_disk]] += 1
        if not self.is_on_disk:
            self._trace()
        self._task = Task(self._obtain, is_awaited)
        return self

    @property
    def has_failed(self) -> bool:
        return self._task.is_done and self._task.result is None

    @property
    def is_usable(self) -> bool:
        return (self._is_awaited or self._task.is_done) and not self.has_failed

    @property
    def may_bake(self) -> bool:
        """Whether it is to be followed, once it is hot, by a variant with words baked in."""
        is_first = not (self.interface.baked or self._has_baked)
        return is_first and bool(baking.positions(self._program))

    def stop_baking(self) -> None:
        self._has_baked = True
        if self._task.result:
            self._task.result.hot_after = 0

    def select(self, is_hot: bool, is_final: bool, origin: Origin | None) -> Selection:
        totals.first_launches += not self._has_been_selected
        self._has_been_selected, baked = True, self.interface.baked
        if not (executable := self._task.result):
            return Selection(None, is_final, self._task, baked)
        if is_hot and executable.hot_after and not (self._recompile or self.may_bake):
            totals.programs["recompiled"] += 1
            self._origin = origin
            self._trace()
            self._recompile = Task(functools.partial(self._compile, False), is_awaited=False)
        if not self._recompile:
            return Selection(executable, is_final, None, baked)
        if self._recompile.is_done:
            executable.hot_after = 0
            self._task.result = executable = self._recompile.result or executable
        return Selection(executable, is_final and not executable.hot_after)

    def _event(self, kind: events.Kind) -> events.Event:
        events.tell(event := events.here(kind, self._program.name, "it is new", self._origin))
        return event

    def _trace(self) -> None:
        """Here, since by the time the pool gets to it a step's graph may be gone."""
        self._program.trace_steps()

    def _obtain(self) -> Executable | None:
        try:
            return self._load_or_compile()
        except Exception as error:
            error.add_note(f"tpu could not compile {self._program.name}")
            if len(self._program.steps) == 1 and "recompiled" not in self._count_names:
                raise
            warn_once("fusion", f"A fused program failed to compile, and runs op by op: {error}")
            return None

    def _load_or_compile(self) -> Executable:
        if self.is_on_disk and (loaded := self._load()):
            return loaded
        with disk.turn_to_compile(self._key):
            loaded = self._load()
            if bool(loaded) != self.is_on_disk:
                self._counts[self._count_names[self.is_on_disk]] -= 1
                self._counts[self._count_names[bool(loaded)]] += 1
            steps = self._program.steps
            return loaded or self._compile(len(steps) == 1 and not steps[0].runs_alone)

    def _load(self) -> Executable | None:
        if not disk.has(self._key):
            return None
        with self._event(events.Kind.LOAD).timed():
            found = disk.load(self._key)
        return found and self._executable(*found)

    def _compile(self, may_be_quick: bool) -> Executable:
        function = self._program.function(self.interface.outputs, self.interface.baked)
        described = function, self._program.argument_types(), self.interface.donated
        with self._event(events.Kind.COMPILE).timed():
            loaded, hot_after = compiler.compile_function(*described, may_be_quick, self._options)
        return self._executable(hot_after, loaded, disk.store(self._key, hot_after, loaded))

    def _executable(self, hot_after: int, loaded: Any, serialized_bytes: int) -> Executable:
        self.nbytes = serialized_bytes
        hot_after = baking.LAUNCHES_BEFORE_BAKING if self.may_bake else hot_after
        launch = loaded.execute_sharded, loaded.get_compiled_memory_stats().temp_size_in_bytes
        return Executable(self._program, self.interface, *launch, hot_after, loaded)
