"""Chooses the executable for a segment of the tape.

One op, or the ops of a compiled graph, wait for their program. Any other segment runs op by op
until it recurs; it is then compiled in the background, and takes over when ready.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torchtpu.graph import chains
from torchtpu.graph.program import Interface, Program
from torchtpu.native import core
from torchtpu.native.protocol import Origin, Segment, Selection
from torchtpu.programs.baking import Starts
from torchtpu.programs.chained import Chained
from torchtpu.programs.kept import Kept
from torchtpu.programs.variants import Variant
from torchtpu.runtime import user_options
from torchtpu.runtime.lru import Lru
from torchtpu.runtime.statistics import totals

# Repeats within an iteration say little: a growing cache gives each token its own shapes.
_HOT_WITHIN_AN_ITERATION = 64
_VARIANTS_KEPT = 4
# A larger program, such as an optimizer's for thousands of tensors, would take minutes to compile.
_MOST_FUSED_VALUES = 4096


@dataclasses.dataclass
class _Seen:
    starts: Starts
    first_iteration: int
    count: int = 0

    @property
    def is_hot(self) -> bool:
        return core().iteration() > self.first_iteration or self.count >= _HOT_WITHIN_AN_ITERATION


_sightings: Lru[int, _Seen] = Lru(1 << 16)
_kept = Kept()


def choose_executable(segment: Segment, on_schedule: bool = False) -> Selection:
    program = Program(segment.calls)
    wanted = program.interface(segment.live, segment.donatable)
    # Each is a `distributed.nodes.Call`, which knows how the ranks launch a program together.
    collectives: list[Any] = [call for step in program.steps for call in step.collectives]
    if collectives:
        return Selection(collectives[0].executable_for(program, wanted), is_final=True)
    seen = _note_sighting(program, segment)
    wanted = wanted._replace(baked=seen.starts.baked)
    name = user_options.name_with(program.digest)
    variants = [each for each in _kept.variants_of(name) if each.interface.baked == wanted.baked]
    best = _best(variants, wanted, segment)
    is_lacking = best is None or not _is_ideal(best, wanted)
    if is_lacking and (new := _new_variant(program, segment, wanted, variants, seen, on_schedule)):
        variants = _kept.keep(name, [new, *variants][:_VARIANTS_KEPT])
        if seen.starts.compiled and wanted.baked not in seen.starts.compiled:
            totals.programs["recompiled"] += 1
        seen.starts.compiled.add(wanted.baked)
    if not (usable := _best([each for each in variants if each.is_usable], wanted, segment)):
        return Selection(None, is_final=False)
    return usable.select(_is_ideal(usable, wanted) and usable is _best(variants, wanted, segment))


def choose_and_wait(segment: Segment) -> Selection:
    """For watching a run. It is on schedule, so that a short one reaches its fused programs."""
    executable, is_final, pending, baked = choose_executable(segment, on_schedule=True)
    if pending:
        pending.wait()
        if pending.error:
            raise pending.error
        executable = pending.result
    return Selection(executable, is_final, baked=baked)


def _note_sighting(program: Program, segment: Segment) -> _Seen:
    seen = _sightings.get(program.digest) or _sightings.put(
        program.digest, _Seen(Starts(program, segment.words), core().iteration())
    )
    seen.starts.see(segment.words)
    seen.count += 1
    return seen


def _best(variants: Sequence[Variant], wanted: Interface, segment: Segment) -> Variant | None:
    """Which values are live varies with garbage collection, so extra outputs are fine."""
    fitting = (
        variant
        for variant in variants
        if not variant.has_failed
        and set(wanted.outputs) <= set(variant.interface.outputs)
        and set(variant.interface.donated) <= set(segment.donatable)
    )
    return max(fitting, key=lambda variant: len(variant.interface.donated), default=None)


def _is_ideal(variant: Variant, wanted: Interface) -> bool:
    return set(wanted.donated) <= set(variant.interface.donated)


def _new_variant(
    program: Program,
    segment: Segment,
    wanted: Interface,
    variants: Sequence[Variant],
    seen: _Seen,
    on_schedule: bool,
) -> Variant | None:
    if chain := chains.split(program, wanted):
        return Chained(program, wanted, chain, _start_stage).start(segment.origin, is_awaited=True)
    if len(program.steps) == 1:
        return Variant(program, wanted).start(segment.origin, is_awaited=True)
    is_too_large = len(program.slot_types) > _MOST_FUSED_VALUES and not segment.is_graph
    if is_too_large or not all(variant.is_usable for variant in variants):
        return None
    earlier = (slot for variant in variants for slot in variant.interface.outputs)
    interface = program.interface([*{*wanted.outputs, *earlier}], wanted.donated)
    variant = Variant(program, interface._replace(baked=wanted.baked))
    # Fusion changes rounding, so in these the switch must not depend on timing or on the disk.
    on_schedule |= segment.is_graph or _must_be_reproducible()
    if segment.is_graph or seen.is_hot or (not on_schedule and variant.is_on_disk):
        return variant.start(segment.origin, is_awaited=on_schedule or variant.is_on_disk)
    return None


def _start_stage(link: chains.Link, origin: Origin | None) -> Variant:
    name = user_options.name_with(link.stage.digest)
    variants = [each for each in _kept.variants_of(name) if not each.has_failed]
    if found := next((each for each in variants if each.interface == link.interface), None):
        return found
    new = Variant(link.stage, link.interface).start(origin, is_awaited=True)
    return _kept.keep(name, [new, *variants][:_VARIANTS_KEPT])[0]


def _must_be_reproducible() -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_distributed or torch.are_deterministic_algorithms_enabled()
