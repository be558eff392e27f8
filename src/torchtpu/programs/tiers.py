"""Chooses the executable for a segment of the tape.

One op, or the ops of a compiled graph, wait for their program. Any other segment runs op by op
until it recurs; it is then compiled in the background, and takes over when ready.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from torchtpu.graph.executable import Executable
from torchtpu.graph.program import Interface, Program
from torchtpu.native.protocol import Segment, Selection
from torchtpu.programs import baking
from torchtpu.programs.kept import Kept
from torchtpu.programs.variants import Variant
from torchtpu.runtime import user_options
from torchtpu.runtime.lru import Lru

# Repeats between two cuts of the tape say little: a growing cache gives each token its own shapes.
_HOT_RECURRENCES, _HOT_SIGHTINGS = 2, 64
_VARIANTS_KEPT = 4
# A larger program, such as an optimizer's for thousands of tensors, would take minutes to compile.
_MOST_FUSED_VALUES = 4096


@dataclasses.dataclass
class _Sightings:
    sightings: int = 0
    # Sightings with a cut between them.
    recurrences: int = 0
    last_cut: int = -1
    is_graph: bool = False

    def note(self, segment: Segment) -> None:
        self.sightings += 1
        self.recurrences += segment.cut_count != self.last_cut
        self.last_cut = segment.cut_count
        self.is_graph |= segment.is_graph

    @property
    def is_hot(self) -> bool:
        return (
            self.is_graph
            or self.recurrences >= _HOT_RECURRENCES
            or self.sightings >= _HOT_SIGHTINGS
        )


_sightings: Lru[int, _Sightings] = Lru(1 << 16)
_kept = Kept()
# Set once there is a process group, for programs that hold collectives.
joint_executable: Callable[[Program, Interface], Executable] | None = None


def choose_executable(segment: Segment, on_schedule: bool = False) -> Selection:
    program = Program(segment.calls)
    wanted = program.interface(segment.live, segment.donatable)
    if joint_executable and any(step.collectives for step in program.steps):
        return Selection(joint_executable(program, wanted), is_final=True)
    name = user_options.name_with(program.digest)
    variants = _kept.variants_of(name)
    # Fusion changes rounding, so in these the switch must not depend on timing or on the disk.
    on_schedule |= _must_be_reproducible()
    is_hot, new = segment.changed_words is not None, None
    best = _best(variants, wanted, segment)
    if best is None or not _is_ideal(best, wanted):
        new = _new_variant(program, segment, wanted, variants, on_schedule or segment.is_graph)
    elif is_hot and best.may_bake:
        best.stop_baking()
        if not on_schedule and (baked := baking.when_hot(program, segment)):
            new = Variant(program, best.interface._replace(baked=baked), segment.origin)
            new.start(is_awaited=False, is_recompile=True)
    if new:
        variants = _kept.keep(name, [new, *variants][:_VARIANTS_KEPT])
    if not (usable := _best([each for each in variants if each.is_usable], wanted, segment)):
        return Selection(None, is_final=False)
    is_final = _is_ideal(usable, wanted) and usable is _best(variants, wanted, segment)
    return usable.select(is_hot, is_final, segment.origin)


def choose_and_wait(segment: Segment) -> Selection:
    """For watching a run. It is on schedule, so that a short one reaches its fused programs."""
    executable, is_final, pending, baked = choose_executable(segment, on_schedule=True)
    if pending:
        pending.wait()
        if pending.error:
            raise pending.error
        executable = pending.result
    return Selection(executable, is_final, baked=baked)


def _best(variants: Sequence[Variant], wanted: Interface, segment: Segment) -> Variant | None:
    """Which values are live varies with garbage collection, so extra outputs are fine."""
    fitting = (
        variant
        for variant in variants
        if not variant.has_failed
        and set(wanted.outputs) <= set(variant.interface.outputs)
        and set(variant.interface.donated) <= set(segment.donatable)
        and baking.matches(variant.interface.baked, segment)
    )
    return max(
        fitting, key=lambda v: (len(v.interface.donated), len(v.interface.baked)), default=None
    )


def _is_ideal(variant: Variant, wanted: Interface) -> bool:
    return set(wanted.donated) <= set(variant.interface.donated)


def _new_variant(
    program: Program,
    segment: Segment,
    wanted: Interface,
    variants: Sequence[Variant],
    on_schedule: bool,
) -> Variant | None:
    if len(program.steps) == 1:
        baked = baking.from_the_start(program, segment, (v.interface.baked for v in variants))
        return Variant(program, wanted._replace(baked=baked), segment.origin).start(is_awaited=True)
    seen = _sightings.get(program.digest) or _sightings.put(program.digest, _Sightings())
    seen.note(segment)
    is_too_large = len(program.slot_types) > _MOST_FUSED_VALUES and not seen.is_graph
    if is_too_large or not all(variant.is_usable for variant in variants):
        return None
    earlier = (slot for variant in variants for slot in variant.interface.outputs)
    interface = program.interface([*{*wanted.outputs, *earlier}], wanted.donated)
    variant = Variant(program, interface, segment.origin)
    if seen.is_hot or (not on_schedule and variant.is_on_disk):
        return variant.start(is_awaited=on_schedule or variant.is_on_disk)
    return None


def _must_be_reproducible() -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_distributed or torch.are_deterministic_algorithms_enabled()
