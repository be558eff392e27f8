"""Buffers and executables that the launcher can use, but that hold and compute nothing."""

import dataclasses
from typing import Any

import numpy as np

from torchtpu.graph.program import Program
from torchtpu.native.protocol import Segment, Selection


@dataclasses.dataclass(eq=False)
class Phantom:
    """As much of a device buffer as the launcher asks for."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def block_until_ready(self) -> None:
        pass

    def is_ready(self) -> bool:
        return True

    def is_deleted(self) -> bool:
        return False


class DryExecutable:
    handlers = words = doubles = all_fine = None
    working_bytes = 0

    def __init__(self, segment: Segment) -> None:
        program = Program(segment.calls)
        self.outputs, self.donated, _ = program.interface(segment.live, segment.donatable)
        self._results = program.result_types(self.outputs)

    def execute(self, arguments: list[Any]) -> "DryExecutable":
        return self

    def consume_with_handlers(self, handlers: None) -> list[Phantom]:
        return [Phantom(result.shape, result.dtype) for result in self._results]

    def is_set(self, flag: Any) -> bool:
        return True

    def failures(self, passed: Phantom) -> list[Any]:
        return []


def choose_executable(segment: Segment) -> Selection:
    return Selection(DryExecutable(segment), is_final=True)
