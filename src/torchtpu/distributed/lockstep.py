"""Keeps every rank's count of each program's launches the same, even after a disagreement.

XLA pairs up the ranks' launches of a program by that count, so a rank that is behind would wait
for ever. Headers carry the count, and a rank makes up for each launch that it missed.
"""

import collections
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch

from torchtpu.distributed.programs import HEADER_BYTES, NamedExecutable
from torchtpu.runtime import jax_internals, transfers
from torchtpu.runtime.digest import digest

_TEXT_BYTES = HEADER_BYTES - struct.calcsize("qq")
_PACKED = struct.Struct(f"{_TEXT_BYTES}sqq")


class Header(NamedTuple):
    """An eager collective's numbers are its program's name, and how often that was launched."""

    description: str
    first: int
    second: int

    @staticmethod
    def unpack(packed: Any) -> "Header":
        text, first, second = _PACKED.unpack(packed)
        return Header(text.rstrip(b"\0").decode(), first, second)

    def upload(self) -> jax.Array:
        text = self.description.encode("ascii", "backslashreplace")
        if len(text) > _TEXT_BYTES:
            text = text[: _TEXT_BYTES - 24] + f"... {digest(text):x}".encode()
        packed = memoryview(_PACKED.pack(text, self.first, self.second))
        return transfers.upload(packed, torch.uint32, [HEADER_BYTES // 4])


class Lockstep:
    def __init__(self, agreement: NamedExecutable) -> None:
        self._agreement = agreement.executable
        self._launches: collections.Counter[int] = collections.Counter()
        self._missed: collections.Counter[int] = collections.Counter()

    def compare(self, header: Header, is_fine: jax.Array | None = None) -> list[jax.Array]:
        """Whether every rank is fine and has the same header, and all of them."""
        flag = transfers.true() if is_fine is None else is_fine
        return jax_internals.launch_in_order(self._agreement, [header.upload(), flag])

    def launch(
        self,
        description: str,
        program: NamedExecutable,
        buffer: jax.Array,
        is_fine: jax.Array | None,
    ) -> list[jax.Array]:
        """Every rank's header, whether the data is to move, whether it has, and the result."""
        for _ in range(self._missed.pop(program.name, 0)):
            skips = transfers.upload(memoryview(b"\0"), torch.bool, [])
            unchanged = self._run(program, skips, buffer)[1]
            buffer = unchanged if buffer.is_deleted() else buffer
        header = Header(description, program.name, self._launches[program.name])
        agreed, headers = self.compare(header, is_fine)
        return [headers, agreed, *self._run(program, agreed, buffer)]

    def reconcile(self, own: Header, headers: Sequence[Header]) -> None:
        """Call it once for each disagreement."""
        self._missed.update({header.first for header in headers} - {own.first})

    def _run(
        self, program: NamedExecutable, agreed: jax.Array, buffer: jax.Array
    ) -> list[jax.Array]:
        results = jax_internals.launch_in_order(program.executable, [agreed, buffer])
        self._launches[program.name] += 1
        return results
