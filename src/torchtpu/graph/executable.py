"""A compiled program, in the form that the C++ launcher runs: `protocol.Executable`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from torchtpu.graph.program import Interface, Program
from torchtpu.runtime import client, jax_internals, transfers
from torchtpu.runtime.errors import explain


class ScalarUploader:
    def __init__(self, count: int, dtype: type) -> None:
        self.staging: np.ndarray = np.zeros(count, dtype)
        self.upload = jax_internals.uploader(self.staging, client.device())


class Executable:
    def __init__(
        self,
        program: Program,
        interface: Interface,
        execute: Any,
        temporary_bytes: int,
        loaded: Any = None,
    ) -> None:
        self.name, self.loaded = program.name, loaded
        self.outputs, self.donated = interface.outputs, interface.donated
        self.execute, self.temporary_bytes = execute, temporary_bytes
        # Of a chain: the executable and the calls of each launch.
        self.stages: Sequence[tuple[Executable, Sequence[Any]]] = ()

        results, device = program.result_types(self.outputs), client.device()
        self.handlers = [jax_internals.result_handler(r.shape, r.dtype, device) for r in results]

        words, doubles = program.scalar_counts
        self.words = ScalarUploader(words, np.uint32) if words else None
        self.doubles = ScalarUploader(doubles, np.float64) if doubles else None

        # Checked before each launch, since running out of memory later would lose donated inputs.
        new = (program.slot_types[slot] for slot in self.outputs[len(self.donated) :])
        new_bytes = sum(client.bytes_on_device(buffer.dtype, buffer.shape) for buffer in new)
        self.working_bytes = new_bytes + temporary_bytes

        self.all_fine = transfers.true() if program.takes_flag else None
        checking = enumerate(step.checks for step in program.steps if step.checks)
        self._checks = [(node, *each) for node, checks in checking for each in enumerate(checks)]

    def is_set(self, flag: jax.Array) -> bool:
        try:
            return bool(np.asarray(flag))
        except jax.errors.JaxRuntimeError:  # `failures` meets it again, and says whose it is.
            return False

    def failures(self, passed: jax.Array) -> list[tuple[int, int, Exception]]:
        try:
            verdicts = np.asarray(passed).tolist()
        except jax.errors.JaxRuntimeError as error:
            return [(0, 0, explain(error))]
        return [
            (node, position, check.error(check.message))
            for (node, position, check), is_fine in zip(self._checks, verdicts, strict=True)
            if not is_fine
        ]
