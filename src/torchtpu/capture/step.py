"""Decides, for each call of a captured function, whether to run it, record it or replay it.

The first call runs as it is, and makes any state that is made lazily. The next ones are recorded,
and then run as one program. Once a recording has predicted the one after it, calls are replayed.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchtpu.capture.arguments import Arguments
from torchtpu.capture.recording import Knowledge, Recording
from torchtpu.eager import host_work
from torchtpu.native import core
from torchtpu.runtime.lru import Lru
from torchtpu.shapes import policy, repadding
from torchtpu.shapes.buckets import bucket

_MOST_KINDS, _MOST_SHAPES = 64, 1024
# For one shape: training and evaluation, say, or micro-batches with and without gradients.
_MOST_RECORDINGS = 8
_RECORDINGS_IN_VAIN, _NEW_KINDS_IN_A_ROW = 8, 16


@dataclasses.dataclass
class _Attempts:
    recordings: list[Recording] = dataclasses.field(default_factory=list)
    in_vain: int = 0


class _Kind:
    """The calls whose arguments differ only in their tensors' sizes and contents."""

    def __init__(self, arguments: Arguments) -> None:
        self.by_shapes: Lru[Hashable, _Attempts] = Lru(_MOST_SHAPES)
        self.runs_python = False
        # In its second step DDP rebuilds its buckets, and reads the device to do so.
        self._warm_ups = int(
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        # The tensors that the first call wrote.
        self.written: list[int] = []
        self._first_shapes = [tensor.shape for tensor in arguments.tensors]
        self._varying: list[set[int]] = [set() for _ in arguments.tensors]
        # An id is in the key, so its object must not die unnoticed.
        self.kept: list[Any] = []

    def is_warming_up(self) -> bool:
        self._warm_ups -= 1
        return self._warm_ups >= 0

    def pad(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Pads the dimensions that have varied. Returns whether any tensor is padded now."""
        if policy.setting() is policy.Setting.OFF:
            return False
        for tensor, first, dims in zip(tensors, self._first_shapes, self._varying, strict=True):
            dims.update(dim for dim, size in enumerate(tensor.shape) if size != first[dim])
            if policy.setting() is policy.Setting.ALWAYS:
                dims.update(policy.input_axes(tensor.dtype, tensor.dim()))
            bounds = {dim: bucket(tensor.size(dim), dim == 0 and tensor.dim() > 1) for dim in dims}
            repadding.repad(tensor, bounds, keeps_padding=True)
            for dim, bound in repadding.bounds_by_dim(tensor).items():
                if bound:
                    policy.note_mark(tensor, tensor.size(dim), bound)
        return any(map(repadding.bounds_by_dim, tensors))


class CapturedStep:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._knowledge = Knowledge(function)
        self._kinds: Lru[Hashable, _Kind] = Lru(_MOST_KINDS)
        self._new_kinds = 0
        self._warnings: set[str] = set()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(args, kwargs)
        kind = self._kinds.get(key := (arguments.key, core().ambient_settings()))
        if kind is None:
            return self._run_first(self._add_kind(key, arguments), arguments)
        if kind.runs_python or kind.is_warming_up():
            return self._knowledge.function(*args, **kwargs)
        self._new_kinds = 0
        arguments.make_whole(kind.written)
        shapes = tuple(tensor.shape for tensor in arguments.tensors)
        attempts = kind.by_shapes.get(shapes) or kind.by_shapes.put(shapes, _Attempts())
        changed = None
        for recording in attempts.recordings:
            given = recording.fit(arguments)
            if isinstance(given, str):
                changed = changed or f"{given} changes between calls"
            elif not recording.is_proven:
                break
            elif (numbers := recording.numbers()) is not None:
                attempts.in_vain = 0
                return recording.replay(arguments, given, numbers)
        else:
            return self._record(kind, attempts, arguments, None, changed)
        del given
        return self._record(kind, attempts, arguments, recording, None)

    def _run_first(self, kind: _Kind, arguments: Arguments) -> Any:
        before = arguments.versions()
        with host_work.switched(False):  # As in a recording, so that the planner sees each size.
            result, _ = arguments.call(self._knowledge.function)
        kind.written = [at for at, now in enumerate(arguments.versions()) if now != before[at]]
        return result

    def _add_kind(self, key: Hashable, arguments: Arguments) -> _Kind:
        kind = self._kinds.put(key, _Kind(arguments))
        kinds = weakref.proxy(self._kinds)
        for each in arguments.objects:
            try:  # A cache that is dropped must take its recordings, and its memory, with it.
                kind.kept.append(weakref.ref(each, lambda _: kinds.discard(key)))
            except TypeError:
                kind.kept.append(each)
        self._new_kinds += 1
        if self._new_kinds == _NEW_KINDS_IN_A_ROW:
            self._warn(
                "is not replayed, since an argument that is not a tensor, or one that requires "
                "gradients, is new in each call. Pass a number that changes as a tensor."
            )
        return kind

    def _record(
        self,
        kind: _Kind,
        attempts: _Attempts,
        arguments: Arguments,
        earlier: Recording | None,
        reason: str | None,
    ) -> Any:
        predicted = earlier.numbers(is_trial=True) if earlier else None
        recording = Recording()
        result = recording.make(self._knowledge, arguments, kind.pad(arguments.tensors))
        reason = recording.obstacle or reason or "its optimizer takes another path in each call"
        attempts.in_vain += 1
        if not recording.obstacle:
            if earlier and predicted is not None:
                reason = recording.difference_from(earlier, predicted)
            others = (each for each in attempts.recordings if each is not earlier)
            attempts.recordings = [recording, *others][:_MOST_RECORDINGS]
        if reason is None:
            attempts.in_vain = 0
            self._warn_of_tallies()
        elif recording.has_grown or attempts.in_vain >= _RECORDINGS_IN_VAIN:
            kind.runs_python = True
            kind.by_shapes.clear()
            self._warn(
                f"cannot be replayed, since {reason}. It now runs uncaptured, with the same "
                "results. Keep what changes in tpu tensors, or move it out of the step."
            )
        return result

    def _warn_of_tallies(self) -> None:
        tallies = self._knowledge.tallies
        if names := ", ".join([*tallies.unused.values(), *tallies.lists]):
            self._warn(
                f"is now replayed without its Python, so it no longer adds to {names}. If you "
                "need that, do it outside the step."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            function = self._knowledge.function
            name = getattr(function, "__name__", type(function).__name__)
            warnings.warn(f"The captured step {name} {message}", stacklevel=2)
