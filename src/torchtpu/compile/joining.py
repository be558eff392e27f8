"""Plans calls on values that exist only within one step, and joins their steps into that one."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from torchtpu.compile import joined_steps
from torchtpu.compile.joined_steps import OFFSET, SEED, WIDE, WORD, Part, Source
from torchtpu.graph import views
from torchtpu.graph.rules import rule_for
from torchtpu.graph.signature import Signature, describe_parameters
from torchtpu.graph.step import Step
from torchtpu.graph.views import Geometry, with_padding
from torchtpu.native.protocol import (
    BufferType,
    Number,
    Precision,
    Record,
    TensorNumber,
    ViewRequest,
)
from torchtpu.ops.kit.table import Unsupported
from torchtpu.ops.kit.trees import leaves, map_leaves
from torchtpu.planning import planner
from torchtpu.runtime.digest import digest
from torchtpu.runtime.dtypes import jax_dtype
from torchtpu.shapes import padded_plans
from torchtpu.shapes.choosing import FreeSize
from torchtpu.shapes.formulas import is_tracked, pinned, value_of


class CannotJoin(Exception):
    """The graph needs the recorder for some op, though its sizes may well be padded."""


@dataclasses.dataclass(eq=False)
class Storage:
    buffer: BufferType
    # As in a program. None while it is blank.
    slot: int | None = None


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor. Its numbers are tracked, unless they are the same in every call."""

    storage: Storage
    view: Geometry
    offset: int = 0

    @classmethod
    def blank(cls, view: Geometry) -> "Value":
        return cls(Storage(view.buffer_type), view)

    def request(self, change: Callable[[Any], Any] = lambda number: number) -> ViewRequest:
        dtype, sizes, strides = map_leaves(change, (*self.view,))
        buffer = self.storage.buffer._replace(shape=map_leaves(change, self.storage.buffer.shape))
        is_blank = self.storage.slot is None
        return ViewRequest(
            dtype, sizes, strides, change(self.offset), False, False, buffer, is_blank
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Passed:
    """One of the scalar operands of the whole, as a 0-d CPU tensor or as a Python number."""

    position: int
    example: Any


class Joiner:
    def __init__(
        self,
        on_device: torch.Tensor,
        precision: Precision,
        canonical: Callable[[Any], Any],
        numbers: Sequence[Number],
        pads: bool,
    ) -> None:
        self._numbers, self._pads = numbers, pads
        self._on_device, self._precision, self._canonical = on_device, precision, canonical
        self._parts: list[Part] = []
        self._slot_count = self._draws = 0
        # By the position of each in its formula.
        self._words: dict[Hashable, Any] = {}
        self._number_checks: list[tuple[Callable[..., None], Sequence[int]]] = []
        self._plans: dict[Hashable, tuple[Record, list[Any]]] = {}
        # Of the graph's current node: its scopes, and by their values the bounds of its sizes.
        self.scopes: tuple[str, ...] = ()
        self.bounds: dict[int, int] = {}

    def call(self, op: OpOverload, arguments: Sequence[Any]) -> list[Any]:
        """Takes all the arguments in the schema's order, and gives the results as a flat list."""
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Value)]
        storages = [tensor.storage for tensor in tensors]
        aliases = [*map(storages.index, storages)]
        key = op, (*aliases,), (*self.bounds.items(),), _hashable(arguments)
        if key not in self._plans:
            self._plans[key] = self._plan(op, arguments, tensors, aliases)
        record, numbers = self._plans[key]
        tensors += [Value.blank(Geometry(g.dtype, g.sizes, g.strides)) for g in record.created]
        for number, buffer in zip(record.outputs, record.output_types, strict=True):
            shape = map_leaves(self._canonical, buffer.shape)
            tensors[number].storage.buffer = buffer._replace(shape=shape)
        if isinstance(step := record.step, Step):
            scalars = [*map(self.scalar, [*record.words, *numbers])]
            scalars += [SEED, (OFFSET[0], self._draws)] if step.draws else []
            inputs, outputs = ([tensors[n] for n in x] for x in (record.inputs, record.outputs))
            self.add(step, inputs, scalars, outputs)
        returned = (x for item in record.returns for x in (item if type(item) is list else [item]))
        return [tensors[x.tensor] if isinstance(x, TensorNumber) else x for x in returned]

    def add(
        self,
        step: Step,
        inputs: Sequence[Value],
        scalars: Sequence[int | Source],
        outputs: Sequence[Value],
    ) -> None:
        slots: Any = [value.storage.slot for value in inputs]
        self._parts.append(Part(step, slots, scalars, self.scopes))
        self._draws += step.draws
        for value in outputs:
            value.storage.slot, self._slot_count = self._slot_count, self._slot_count + 1

    def _plan(
        self, op: OpOverload, arguments: Sequence[Any], tensors: Sequence[Value], aliases: list[int]
    ) -> tuple[Record, list[Any]]:
        """With the numbers that are its operands. A constant is none."""
        pairs = zip(arguments, describe_parameters(op), strict=True)
        flat = [(leaf, special) for value, special in pairs for leaf in leaves(value)]
        operands = {
            position: leaf
            for position, (leaf, special) in enumerate(flat)
            if isinstance(leaf, Passed)
            or (is_tracked(leaf) and not (special is None or leaf in special))
        }

        def example(leaf: Any) -> Any:
            if isinstance(leaf, Value | Passed):
                return self._on_device if isinstance(leaf, Value) else leaf.example
            return value_of(leaf)

        plain = [views.describe(tensor.request(value_of)).access for tensor in tensors]
        given = map_leaves(example, arguments)
        signature = Signature(rule_for(op), given, [*zip(plain, aliases, strict=True)], [*operands])
        located = [views.describe(tensor.request()) for tensor in tensors]
        record = self._record(signature, arguments, [each.access for each in located], operands)
        if self._pads and isinstance(record.step, Step) and record.step.collectives:
            raise CannotJoin("it has a collective, and sizes that vary")
        self._check_numbers(record, [*operands.values()])
        starts = [start for each in located for start in each.starts]
        words = [*starts, *(self._canonical(size) for size in record.words)]
        return dataclasses.replace(record, words=words), [*operands.values()]

    def _record(
        self,
        signature: Signature,
        arguments: Sequence[Any],
        accesses: Sequence[views.Access],
        operands: dict[int, Any],
    ) -> Record:
        positions, metas = itertools.count(), iter(leaves(signature.arguments))
        integers: dict[str, list[Any]] = {}

        def for_rule(name: str, leaf: Any) -> Any:
            is_integer, meta = next(positions) not in operands and is_tracked(leaf), next(metas)
            integers.setdefault(name, []).extend([leaf] if is_integer else [])
            return leaf if is_integer else meta

        names = [argument.name for argument in signature.rule.variant._schema.arguments]
        pairs = zip(names, arguments, strict=True)
        given = [map_leaves(functools.partial(for_rule, name), value) for name, value in pairs]
        laid_out = None
        if self._pads and (self.bounds or padded_plans.has_padding(signature)):
            bounds = [access.bounds or [0] * len(access.buffer.shape) for access in accesses]
            laid_out = padded_plans.lay_out(
                signature, given, accesses, bounds, self._bound_of, is_in_graph=True
            )
        if laid_out and laid_out.choice.crops:
            raise Unsupported(f"{signature.rule.op.name()} has no rule for one of its dimensions")
        for name in integers.keys() - (laid_out.form.replaced if laid_out else ()):
            map_leaves(pinned, integers[name])
        if laid_out:
            return padded_plans.record_for(signature, laid_out, self._precision)
        digest(accesses)  # Pins them.
        return planner.exact_plan(signature, self._precision, check_finite=False)

    def _bound_of(self, free: FreeSize) -> int:
        return self.bounds.get(value_of(free.size), 0) if is_tracked(free.size) else 0

    def _check_numbers(self, record: Record, numbers: Sequence[Any]) -> None:
        for number, (_, lowest, highest, _) in zip(numbers, record.numbers, strict=True):
            if is_tracked(number):
                if record.check_numbers or not max(lowest, 0) <= number <= min(highest, 2**31 - 1):
                    raise CannotJoin("it checks a size as a number")
            elif lowest > -torch.finfo(torch.float32).max:
                raise CannotJoin("it checks the range of a number")
        if record.check_numbers:
            self._number_checks.append((record.check_numbers, [n.position for n in numbers]))

    def scalar(self, number: Any) -> int | Source:
        if isinstance(number, Passed):
            return "number", number.position
        return self._word(number.position, number) if is_tracked(number) else int(number)

    def _word(self, key: Hashable, number: Any) -> Source:
        self._words.setdefault(key, number)
        return "word", [*self._words].index(key)

    def scalars_of(self, parts: Sequence[Part]) -> dict[Source, np.dtype]:
        """Those that the parts take."""
        taken = {source for part in parts for source in part.scalars}
        return {source: dtype for source, dtype in self._scalar_types().items() if source in taken}

    def _scalar_types(self) -> dict[Source, np.dtype]:
        """In the order in which the recorder packs them."""
        types: dict[Source, np.dtype] = {("word", at): WORD for at in range(len(self._words))}
        types |= {("number", at): jax_dtype(x.packed_as) for at, x in enumerate(self._numbers)}
        return types | ({SEED: WIDE, OFFSET: WIDE} if self._draws else {})

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Part]]:
        """For the body of a loop, which has slots of its own."""
        outer = self._parts, self._slot_count
        self._parts, self._slot_count = [], 0
        yield self._parts
        self._parts, self._slot_count = outer

    def record(
        self, inputs: dict[int, BufferType], outputs: dict[int, Storage], **results: Any
    ) -> Record:
        """By the numbers of the whole call's tensors. Tensor `n` came in at the slot `-1 - n`."""
        used = {slot for part in self._parts for slot in part.slots}
        read = {n: at for at, n in enumerate(n for n in inputs if -1 - n in used)}
        parts = [
            part._replace(slots=[s if s >= 0 else -1 - read[-1 - s] for s in part.slots])
            for part in self._parts
        ]
        slots: Any = {storage.slot: read.get(number, -1) for number, storage in outputs.items()}
        pieces = joined_steps.pieces_of(parts)
        draws = [*itertools.accumulate((part.step.draws for part in parts), initial=0)]
        earlier = [draws[piece.start] for piece in pieces]
        words = [self._word(("draws", n), n) if self._draws and pieces[1:] else 0 for n in earlier]
        scalars = self._scalar_types()
        step = joined_steps.join(parts, [stored(inputs[n]) for n in read], slots, scalars)
        if len(pieces) > 1:
            step = joined_steps.in_pieces(step, parts, pieces, slots, scalars, words)
        checks = self._number_checks
        return Record(
            step=step if outputs or step.checks else None,
            inputs=[*read],
            outputs=[*outputs],
            output_types=[storage.buffer for storage in outputs.values()],
            numbers=self._numbers,
            check_numbers=functools.partial(_check_all, checks) if checks else None,
            words=[*self._words.values()],
            is_padded=self._pads,
            **results,
        )


def _hashable(value: Any) -> Hashable:
    """Without pinning anything."""
    if isinstance(value, Value):
        return _hashable(value.request())
    if isinstance(value, list | tuple):
        return (*map(_hashable, value),)
    has_position = is_tracked(value) or isinstance(value, Passed)
    return (value.position if has_position else repr(value)), type(value).__name__


def stored(buffer: BufferType) -> BufferType:
    return with_padding(buffer._replace(shape=map_leaves(value_of, buffer.shape)))


def _check_all(checks: Sequence[Any], numbers: Sequence[float]) -> None:
    for check, positions in checks:
        check([numbers[position] for position in positions])
