"""What the interpreter did during one trace.

A plan's key covers the call and torchtpu's source. It cannot cover code that users may edit, such
as a decomposition, so a step that ran any is named by what that code did.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from torchtpu.graph.meta import Operand
from torchtpu.graph.views import Geometry
from torchtpu.ops.kit.trees import map_leaves


@dataclasses.dataclass
class Transcript:
    ran_outside_code: bool = False
    may_read_default_dtype: bool = False
    events: list[Any] = dataclasses.field(default_factory=list)
    # Numbers in order of appearance, and what keeps each address from being used again.
    _numbers: dict[int, tuple[int, object]] = dataclasses.field(default_factory=dict)

    def _describe(self, leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return "operand", self._number(id(leaf.array), leaf.array)
        if not isinstance(leaf, torch.Tensor):
            return None if isinstance(leaf, torch.device | torch.Generator) else leaf
        view = Geometry.of(leaf), leaf.storage_offset(), leaf.is_conj(), leaf.is_neg()
        storage = leaf.untyped_storage()
        return self._number(storage._cdata, storage), view

    def _number(self, address: int, owner: object) -> int:
        return self._numbers.setdefault(address, (len(self._numbers), owner))[0]


_current: contextvars.ContextVar[Transcript | None] = contextvars.ContextVar("now", default=None)


@contextlib.contextmanager
def written() -> Iterator[Transcript]:
    token = _current.set(transcript := Transcript())
    try:
        yield transcript
    finally:
        _current.reset(token)


def note(*event: Any) -> None:
    if transcript := _current.get():
        transcript.events.append(map_leaves(transcript._describe, event))


def note_constant(data: bytes) -> None:
    note(hashlib.sha256(data).digest())


def note_outside_code() -> None:
    if transcript := _current.get():
        transcript.ran_outside_code = True


def note_default_dtype() -> None:
    if transcript := _current.get():
        transcript.may_read_default_dtype = True
