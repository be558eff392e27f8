"""Tells an op that is compiled again and again from a first pass over varied layers."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchtpu.ops.kit.trees import map_leaves
from torchtpu.preflight.report import Finding
from torchtpu.runtime.locations import Location

# Within one iteration, a loop over a model's parameters meets a few shapes.
_MANY_IN_ONE_ITERATION = 8
_VALUES_SHOWN = 5
_REMEDY = (
    "Call torch.tpu.mark_dynamic on the input, pad it to a few fixed sizes, "
    "or use drop_last=True in a DataLoader."
)


@dataclasses.dataclass
class _Site:
    op: OpOverload
    location: Location
    iterations: set[int] = dataclasses.field(default_factory=set)
    # For each size or number among the arguments, the values that it has had.
    values: dict[str, dict[Any, None]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    programs: int = 0

    def changes(self) -> list[str]:
        changed = {name: [*seen] for name, seen in self.values.items() if len(seen) > 1}
        sizes = {name: seen for name, seen in changed.items() if not isinstance(seen[0], float)}
        return [
            f"{name} changed: {', '.join(map(str, seen[:_VALUES_SHOWN]))}"
            + (", ..." if len(seen) > _VALUES_SHOWN else "")
            for name, seen in (sizes or changed).items()
        ]


class Recompiles:
    def __init__(self) -> None:
        self._sites: dict[Hashable, _Site] = {}

    def note(
        self, op: OpOverload, given: Sequence[Any], at: Location, callers: Hashable, iteration: int
    ) -> None:
        """A new program for `op`. `callers` tells apart the ways of reaching one line."""
        site = self._sites.setdefault((op, callers), _Site(op, at))
        site.programs += 1
        site.iterations.add(iteration)
        shapes = map_leaves(lambda x: [*x.shape] if torch.is_tensor(x) else x, list(given))
        for argument, value in zip(op._schema.arguments, shapes, strict=True):
            for name, number in _numbers(f"'{argument.name}'", value):
                site.values[name][number] = None

    def forget(self, op: OpOverload, callers: Hashable) -> None:
        """Its sizes are padded from now on."""
        self._sites.pop((op, callers), None)

    def findings(self) -> Iterator[Finding]:
        first: dict[Location, _Site] = {}
        programs: collections.Counter[Location] = collections.Counter()
        for site in self._sites.values():
            recurs = len(site.iterations) > 1 or site.programs >= _MANY_IN_ONE_ITERATION
            if recurs and site.changes():
                first.setdefault(site.location, site)
                programs[site.location] += site.programs - 1
        for location, count in programs.most_common():
            site = first[location]
            cause = f"In {site.op.overloadpacket.__name__}, {'; '.join(site.changes()[:2])}"
            yield Finding("recompile", *location, f"{count} recompiles. {cause}", _REMEDY)


def _numbers(name: str, value: Any) -> Iterator[tuple[str, int | float]]:
    if isinstance(value, int | float):
        yield name, value
    for index, item in enumerate(value if isinstance(value, list) else ()):
        is_tensor = isinstance(item, list)
        yield from _numbers(
            f"{name}[{index}]" if is_tensor else f"dimension {index} of {name}", item
        )
