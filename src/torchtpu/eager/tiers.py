"""Chooses the executable for a segment of the tape.

One op, or the ops of a compiled graph, are compiled at once. Any other segment runs op by op until
it recurs; it is then compiled in the background, and takes over when ready.
"""

import dataclasses
from collections.abc import Sequence

import torch

from torchtpu.eager import background
from torchtpu.graph.executable import Executable
from torchtpu.graph.program import Interface, Program
from torchtpu.graph.step import Step
from torchtpu.runtime import compiler, disk_cache
from torchtpu.runtime.lru import Lru
from torchtpu.runtime.notices import warn_once
from torchtpu.runtime.statistics import totals

# Repeats within one iteration say little: a growing cache gives each token its own shapes.
_HOT_EPOCHS, _HOT_SIGHTINGS = 2, 64
_VARIANTS_KEPT = 4


@dataclasses.dataclass
class _History:
    executables: list[Executable] = dataclasses.field(default_factory=list)
    sightings: int = 0
    epochs: int = 0
    last_epoch: int = -1
    is_graph: bool = False
    is_compiling: bool = False
    has_failed: bool = False

    def add(self, executable: Executable) -> Executable:
        self.executables = [executable, *self.executables][:_VARIANTS_KEPT]
        return executable

    def note_sighting(self, epoch: int) -> None:
        self.sightings += 1
        self.epochs += epoch != self.last_epoch
        self.last_epoch = epoch

    @property
    def is_hot(self) -> bool:
        return self.is_graph or self.epochs >= _HOT_EPOCHS or self.sightings >= _HOT_SIGHTINGS

    def best_for(self, wanted: Interface, donatable: Sequence[int]) -> Executable | None:
        """Which values are live varies with garbage collection, so extra outputs are fine."""
        usable = (
            executable
            for executable in self.executables
            if set(wanted.outputs) <= set(executable.outputs)
            and set(executable.donated) <= set(donatable)
        )
        return max(usable, key=lambda executable: len(executable.donated), default=None)


_histories: Lru[int, _History] = Lru(1024)


def choose_executable(
    calls: Sequence[tuple[Step, Sequence[int]]],
    live: Sequence[int],
    donatable: Sequence[int],
    epoch: int,
    is_graph: bool,
    on_schedule: bool = False,
) -> tuple[Executable | None, bool]:
    """The executable, or None to run op by op, and whether the launcher may keep the answer."""
    program = Program(calls)
    history = _histories.get(program.digest) or _histories.put(program.digest, _History())
    history.note_sighting(epoch)
    history.is_graph |= is_graph
    wanted = program.interface(live, donatable)
    executable = history.best_for(wanted, donatable)
    if not _is_ideal(executable, wanted):
        # Fusion changes rounding, so in these the switch must not depend on timing or on the disk.
        on_schedule |= is_graph or torch.are_deterministic_algorithms_enabled() or _is_distributed()
        executable = _improve(program, history, wanted, donatable, on_schedule) or executable
    if executable and not executable.has_launched:
        executable.has_launched = True
        totals.first_launches += 1
    return executable, _is_ideal(executable, wanted)


def _is_ideal(executable: Executable | None, wanted: Interface) -> bool:
    return executable is not None and set(wanted.donated) <= set(executable.donated)


def _improve(
    program: Program,
    history: _History,
    wanted: Interface,
    donatable: Sequence[int],
    on_schedule: bool,
) -> Executable | None:
    is_single = len(program.steps) == 1
    must_wait = history.is_compiling or (on_schedule and not history.is_hot)
    if not is_single and (history.has_failed or must_wait):
        return None
    if found := disk_cache.load((program.digest, wanted)):
        totals.disk_hits += 1
        (outputs, donated), loaded = found
        return history.add(Executable(program, Interface(tuple(outputs), tuple(donated)), loaded))
    if not (is_single or history.is_hot):
        return None

    earlier = (slot for executable in history.executables for slot in executable.outputs)
    interface = program.interface([*{*wanted.outputs, *earlier}], wanted.donated)
    totals.compiles += 1
    if is_single:
        return history.add(_compile(program, interface, wanted))
    history.is_compiling = True
    if on_schedule:
        _compile_fused(program, history, interface, wanted)
        return history.best_for(wanted, donatable)
    background.submit(_compile_fused, program, history, interface, wanted)
    return None


def _compile(program: Program, interface: Interface, wanted: Interface) -> Executable:
    function = program.function(interface.outputs)
    try:
        loaded = compiler.compile_function(function, program.argument_types(), interface.donated)
    except Exception as error:
        error.add_note(f"tpu could not compile {program.name}")
        raise
    disk_cache.store((program.digest, wanted), interface, loaded)
    return Executable(program, interface, loaded)


def _compile_fused(
    program: Program, history: _History, interface: Interface, wanted: Interface
) -> None:
    try:
        history.add(_compile(program, interface, wanted))
    except Exception as error:
        history.has_failed = True
        warn_once("fusion", f"A fused program failed to compile, and runs op by op: {error}")
    finally:
        history.is_compiling = False


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def forget() -> None:
    _histories.clear()
