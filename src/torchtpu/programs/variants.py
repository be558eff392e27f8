"""One interface of a program, from its compile or its load until its last launch."""

import functools
from typing import Any

from torchtpu.cache import disk
from torchtpu.graph.executable import Executable
from torchtpu.graph.program import Interface, Program
from torchtpu.native.protocol import Origin, Selection
from torchtpu.programs import reasons
from torchtpu.programs.compile_pool import Task
from torchtpu.runtime import compiler, user_options
from torchtpu.runtime.notices import warn_once
from torchtpu.runtime.statistics import totals

_COUNTS = ("compiled", "loaded")


class Variant:
    def __init__(self, program: Program, interface: Interface) -> None:
        self._program, self.interface = program, interface
        self._options = user_options.current()
        self._key = user_options.name_with(program.digest), interface
        self._has_been_selected = False
        # What its executable takes in the host's memory, once there is one.
        self.nbytes = 0

    @functools.cached_property
    def is_on_disk(self) -> bool:
        return disk.has(self._key)

    def start(self, origin: Origin | None, is_awaited: bool) -> "Variant":
        """Launches wait for a variant that is awaited. They take any other once it is ready."""
        self._is_awaited = is_awaited
        self._event = reasons.tell(self._program, self.interface, origin, self.is_on_disk)
        # Counted now, so that the statistics do not depend on timing.
        self._counts = totals.programs
        self._counts[_COUNTS[self.is_on_disk]] += 1
        if not self.is_on_disk:  # By the time the pool gets to it, a step's graph may be gone.
            self._program.trace_steps()
        self.task: Task[Any] = Task(self._obtain, is_awaited)
        return self

    @property
    def has_failed(self) -> bool:
        return self.task.is_done and self.task.result is None

    @property
    def is_usable(self) -> bool:
        return (self._is_awaited or self.task.is_done) and not self.has_failed

    def select(self, is_final: bool) -> Selection:
        totals.first_launches += not self._has_been_selected
        self._has_been_selected, executable = True, self.task.result
        return Selection(
            executable, is_final, None if executable else self.task, self.interface.baked
        )

    def _obtain(self) -> Executable | None:
        try:
            with self._event.timed():
                loaded, self.nbytes = self._load_or_compile()
            launch = loaded.execute_sharded, loaded.get_compiled_memory_stats().temp_size_in_bytes
            return Executable(self._program, self.interface, *launch, loaded)
        except Exception as error:
            error.add_note(f"tpu could not compile {self._program.name}")
            if len(self._program.steps) == 1 or not self._program.may_run_op_by_op:
                raise
            warn_once("fusion", f"A fused program failed to compile, and runs op by op: {error}")
            return None

    def _load_or_compile(self) -> tuple[Any, int]:
        if self.is_on_disk and (found := disk.load(self._key)):
            return found
        with disk.turn_to_compile(self._key):
            found = disk.load(self._key)
            if bool(found) != self.is_on_disk:
                self._counts[_COUNTS[self.is_on_disk]] -= 1
                self._counts[_COUNTS[bool(found)]] += 1
            return found or self._compile()

    def _compile(self) -> tuple[Any, int]:
        function = self._program.function(self.interface.outputs, self.interface.baked)
        described = function, self._program.argument_types(), self.interface.donated
        loaded = compiler.compile_function(*described, self._program.is_one_op, self._options)
        return loaded, disk.store(self._key, loaded)
