"""Cuts a deep capture or graph into a list of programs, in which equal layers share one."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtpu.graph import repeats, unpacking
from torchtpu.graph.program import Interface, Program
from torchtpu.graph.stages import Stage
from torchtpu.graph.unpacking import Call
from torchtpu.native import core, protocol
from torchtpu.native.protocol import Baked, BufferType
from torchtpu.runtime import transfers

Key = tuple[int, Interface]


class Link(NamedTuple):
    """One launch of a stage."""

    stage: Stage
    interface: Interface
    calls: Sequence[Call]
    inputs: Sequence[int]
    outputs: Sequence[int]
    # Those of its inputs that earlier links have made, and nothing needs afterwards.
    finished: Sequence[int]
    # Of its words, its doubles and its checks, among the chain's.
    positions: Sequence[int]

    @property
    def key(self) -> Key:
        return self.stage.digest, self.interface


def split(program: Program, interface: Interface) -> "Chain | None":
    """None if it is better as one program."""
    if len(program.steps) > 1 or not program.steps[0].wiring:
        return None
    calls, results = unpacking.unpack(program, interface.outputs)
    groups = _groups(calls, bool(program.steps[0].collectives))
    return Chain(program, interface, groups, results) if len(groups) > 1 else None


def _groups(given: Sequence[Call], has_collectives: bool) -> list[Sequence[Call]]:
    calls, cuts = list[Call](), set[int]()
    for is_on_lists, run in itertools.groupby(given, unpacking.is_on_lists):
        for group in unpacking.by_tensors([*run]) if is_on_lists else [[*run]]:
            found = set() if is_on_lists else repeats.cuts_in([call.step for call in group])
            found |= {at + 1 for at, call in enumerate(group) if call.step.runs_alone}
            cuts |= {len(calls) + count for count in (0, *found)}
            calls += group
    layers = repeats.LAYERS_AROUND_COLLECTIVES if has_collectives else 1
    pieces = repeats.pieces([call.step for call in calls], cuts, layers)
    return [calls[piece.start : piece.stop] for piece in pieces]


class Chain:
    def __init__(
        self,
        whole: Program,
        interface: Interface,
        groups: Sequence[Sequence[Call]],
        results: Sequence[int],
    ) -> None:
        self._whole, self._interface, self._results = whole, interface, results
        self._last_use = {
            value: at for at, calls in enumerate(groups) for call in calls for value in call.inputs
        } | dict.fromkeys(results, len(groups))
        self._words, self._doubles = _positions_of_scalars(whole.steps[0].scalar_types)
        self._donated = {-1 - index for index in interface.donated}
        self.links = _baked([*itertools.starmap(self._link, enumerate(groups))], interface.baked)
        # One link for each program.
        self.distinct = {link.key: link for link in self.links}

    def _link(self, at: int, calls: Sequence[Call]) -> Link:
        made = [value for call in calls for value in call.outputs]
        slots = {value: slot for slot, value in enumerate(made)}
        inputs = [*dict.fromkeys(v for call in calls for v in call.inputs if v not in slots)]
        slots |= {value: -1 - index for index, value in enumerate(inputs)}
        stage = Stage([(c.step, [slots[v] for v in c.inputs]) for c in calls], self._whole)
        last = [value for value in inputs if self._last_use[value] == at]
        interface = stage.interface(
            [slots[value] for value in made if self._last_use.get(value, at) > at],
            [-1 - slots[value] for value in last if value >= 0 or value in self._donated],
        )
        scalars = [scalar for call in calls for scalar in call.scalars]
        positions = [p for own in (self._words, self._doubles) for s in scalars for p in own[s]]
        positions += [check for call in calls for check in call.checks]
        outputs, finished = [made[slot] for slot in interface.outputs], [v for v in last if v >= 0]
        return Link(stage, interface, calls, inputs, outputs, finished, positions)

    def temporary_bytes(
        self, of_stages: Mapping[Key, int], bytes_of: Callable[[BufferType], int]
    ) -> int:
        """The most that it holds at a time, beyond its inputs and its new results."""
        held, most, sizes = 0, 0, dict[int, int]()
        for link in self.links:
            donors = [link.inputs[index] for index in link.interface.donated]
            for at, (value, slot) in enumerate(
                zip(link.outputs, link.interface.outputs, strict=True)
            ):
                is_new = at >= len(donors)
                sizes[value] = (
                    bytes_of(link.stage.slot_types[slot]) if is_new else sizes.pop(donors[at], 0)
                )
                held += sizes[value] * is_new
            most = max(most, held + of_stages[link.key])
            held -= sum(sizes.pop(value, 0) for value in link.finished)
        new = self._interface.outputs[len(self._interface.donated) :]
        return max(0, most - sum(bytes_of(self._whole.slot_types[slot]) for slot in new))

    def launcher(self, programs: Mapping[Key, tuple[Any, Any]]) -> Callable[..., protocol.Results]:
        """From each stage's `execute` and handlers. It runs as the whole program would, and gives
        one more result, which is ready once all of it is done."""
        whole, registers = self._whole, dict[Any, int]()
        names: list[Any] = [-1 - index for index in range(len(whole.input_types))]
        names += itertools.compress(("words", "doubles"), whole.scalar_counts)
        names += ["flag"] if whole.takes_flag else []
        constants: dict[Any, Any] = {} if whole.takes_flag else {"flag": transfers.true()}
        constants["verdicts"] = _upload(np.ones(whole.check_count, np.bool_), torch.bool)
        for positions in {(*link.positions,): None for link in self.links}:
            constants[positions] = _upload(np.array(positions, np.int32), torch.int32)
        numbers = itertools.count()
        registers.update(zip([*names, *constants], numbers, strict=False))
        links = []
        for link in self.links:
            shared = itertools.compress(("words", "doubles", "verdicts"), link.stage.counts)
            inputs = [
                registers[name] for name in (*link.inputs, (*link.positions,), "flag", *shared)
            ]
            finished = [registers[value] for value in link.finished]
            links.append(protocol.Link(*programs[link.key], inputs, finished))
            made = [*link.outputs, "flag", *["verdicts"][: link.stage.check_count]]
            registers.update(zip(made, numbers, strict=False))
        results = [*self._results, *(("verdicts", "flag") if whole.check_count else ()), "flag"]
        return (
            core()
            .chain(links, [*constants.values()], [*map(registers.__getitem__, results)])
            .execute
        )


def _upload(array: np.ndarray, dtype: torch.dtype) -> Any:
    return transfers.upload(array.data, dtype, array.shape)


def _positions_of_scalars(types: Sequence[np.dtype]) -> tuple[list[range], list[range]]:
    """For each, where it is among the words, and among the doubles."""
    words = (0 if dtype == np.float64 else dtype.itemsize // 4 for dtype in types)
    doubles = (int(dtype == np.float64) for dtype in types)
    ends = (itertools.accumulate(counts, initial=0) for counts in (words, doubles))
    first, second = ([*itertools.starmap(range, itertools.pairwise(own))] for own in ends)
    return first, second


def _baked(links: Sequence[Link], baked: Baked) -> list[Link]:
    """A stage has those of the whole's constants on which all its launches agree."""
    words, agreed = dict(baked), dict[Key, set[tuple[int, int]]]()
    for link in links:
        positions = link.positions[: link.stage.scalar_counts[0]]
        own = {(at, words[position]) for at, position in enumerate(positions) if position in words}
        agreed[link.key] = agreed.get(link.key, own) & own
    return [
        link._replace(interface=link.interface._replace(baked=(*sorted(agreed[link.key]),)))
        for link in links
    ]
