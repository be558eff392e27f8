"""Runs code through the recorder and the launcher with buffers that hold no data."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from torchtpu import device
from torchtpu.device import memory, startup
from torchtpu.device.shapes import set_dynamic_shapes
from torchtpu.graph.views import Geometry, abstract
from torchtpu.native import core
from torchtpu.ops.kit.numerics import is_exact
from torchtpu.planning import known_values
from torchtpu.preflight import phantoms
from torchtpu.preflight.ledger import Ledger, observing
from torchtpu.preflight.meta_tensors import MetaOnDevice, as_meta, reachable_tensors
from torchtpu.preflight.sizing import Estimate
from torchtpu.runtime import locations, transfers
from torchtpu.runtime.chips import chip_named


class DryRun:
    def __init__(self, chip: str) -> None:
        self.ledger = Ledger(chip_named(chip))
        self.given: list[tuple[torch.Tensor, int]] = []
        self.optimizers: set[torch.optim.Optimizer] = set()
        self.guessed_reads: dict[str, None] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[MetaOnDevice]:
        with self.launching(), (tensors := MetaOnDevice(self._fill)).active():
            yield tensors

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """For code that makes its tensors on the device."""
        choose = observing(phantoms.choose_executable, self.ledger)
        with (
            torch.random.fork_rng([0], device_type="tpu"),
            memory.unlimited(),
            set_dynamic_shapes(False),
            known_values.switched(False),
            startup.replaced_hooks(
                choose_executable=choose, upload=self._upload, download=self._download
            ),
            register_optimizer_step_post_hook(lambda stepped, *_: self.optimizers.add(stepped)),
        ):
            yield

    def _upload(self, *description: Any) -> Any:
        return self.ledger.note_upload(transfers.upload(*description))

    def _download(self, buffer: Any) -> np.ndarray:
        if not isinstance(buffer, phantoms.Phantom):
            return transfers.download(buffer)
        if is_exact(buffer.dtype):  # Floats are read to be logged, and seldom steer the code.
            self.guessed_reads[str(locations.here() or "in a library")] = None
        return np.zeros(buffer.shape, buffer.dtype).reshape(-1).view(np.uint8)

    def _fill(self, blank: torch.Tensor, original: torch.Tensor) -> None:
        """The tensor existed before the call, so earlier launches count it too."""
        core().flush()
        launches, self.ledger.launches = self.ledger.launches, {}
        blank.fill_(1)
        core().flush()
        self.ledger.launches = launches
        nbytes = self.bytes_of(blank)
        self.given.append((original, nbytes))
        self.ledger.most_buffer_bytes += nbytes
        for earlier in launches.values():
            earlier.buffer_bytes += nbytes

    def bytes_of(self, tensor: torch.Tensor) -> int:
        buffer = abstract(Geometry.of(tensor).buffer_type)
        return self.ledger.target.bytes_of(buffer) if tensor.numel() else 0

    def state_tensors(self) -> list[torch.Tensor]:
        states = tree_leaves([[*optimizer.state.values()] for optimizer in self.optimizers])
        return [state for state in states if torch.is_tensor(state) and not state.is_cpu]

    def bytes_by_role(self) -> dict[str, int]:
        states = self.state_tensors()
        known = set(map(id, states))
        others = [(t, nbytes) for t, nbytes in self.given if id(t) not in known]
        return {
            "parameters": sum(n for t, n in others if isinstance(t, nn.Parameter)),
            "optimizer state": sum(map(self.bytes_of, states)),
            "inputs and buffers": sum(n for t, n in others if not isinstance(t, nn.Parameter)),
        }


def measure(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], chip: str
) -> Estimate:
    if not callable(function):
        raise TypeError(f"torchtpu.estimate takes a module or a function, but got {function!r}.")
    chip_named(chip)
    device.synchronize()  # Starts the runtime before libtpu is loaded for compiling alone.
    run = DryRun(chip)
    args, kwargs = as_meta((args, kwargs))
    # Parameters that the call never uses take memory too.
    given = [tensor for tensor in reachable_tensors(function, args, kwargs) if tensor.is_meta]
    if isinstance(function, nn.Module):  # No optimizer is involved, so these may be real.
        given += [*function.parameters(), *function.buffers()]
    with run.active() as tensors:
        for tensor in given:
            tensors.adopt(tensor)
        result = function(*args, **kwargs)
        core().flush()
        if run.optimizers:
            del result
            run.ledger.launches.clear()
            result = function(*args, **kwargs)
            core().flush()
        roles = run.bytes_by_role()
    return _summarize(run, roles)


def _summarize(run: DryRun, roles: dict[str, int]) -> Estimate:
    chip = run.ledger.chip
    for launches in run.ledger.launches.values():
        if refusal := launches.verdict.refusal:
            raise RuntimeError(
                f"A {chip.name} refuses {launches.program.name}: {refusal}\n"
                "Run the script under `torchtpu check` to see where it comes from."
            )
    peak, largest = run.ledger.peak()
    temporaries = largest.verdict.temporary_bytes if largest else 0
    remaining, breakdown = peak - temporaries, {}
    for name, nbytes in (roles | {"activations and gradients": remaining}).items():
        breakdown[name] = min(nbytes, remaining)
        remaining -= breakdown[name]
    notes = [
        f"An integer or a flag read at {place} was taken to be 0. What depends on it may differ."
        for place in run.guessed_reads
    ]
    breakdown["temporaries"] = temporaries
    return Estimate(chip.name, chip.hbm_bytes, breakdown, (*notes,), run.ledger.target.level.value)
