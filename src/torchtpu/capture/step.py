"""Decides, for each call of a captured function, whether to run it, record it or replay it.

The first call runs as it is, and makes any state that is made lazily. The next ones are recorded,
and then run as one program. Once a recording has predicted the one after it, calls are replayed.
That proof also holds for other shapes, if their Python takes the same course.
"""

import dataclasses
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchtpu.capture.arguments import Arguments
from torchtpu.capture.recording import Recording
from torchtpu.native import core
from torchtpu.planning import known_values
from torchtpu.runtime import events
from torchtpu.runtime.lru import Lru
from torchtpu.shapes import policy, repadding
from torchtpu.shapes.buckets import bucket

_MOST_KINDS, _MOST_SHAPES = 64, 1024
# For one shape: training and evaluation, say, or micro-batches with and without gradients.
_MOST_RECORDINGS = 8
_RECORDINGS_IN_VAIN, _OBSTACLES_IN_A_ROW, _NEW_KINDS_IN_A_ROW = 8, 3, 16
# A recording is made again after this many replays, and then at gaps that grow up to the second.
_FIRST_AUDIT, _LONGEST_AUDIT_GAP = 64, 4096

# There is one capture at a time.
_recording = threading.Lock()


@dataclasses.dataclass
class _Attempts:
    recordings: list[Recording] = dataclasses.field(default_factory=list)
    in_vain: int = 0
    obstacles: int = 0
    replays: int = 0
    next_audit: int = _FIRST_AUDIT

    def is_audit_due(self) -> bool:
        self.replays += 1
        if is_due := self.replays >= self.next_audit:
            self.next_audit += min(3 * self.next_audit, _LONGEST_AUDIT_GAP)
        return is_due


class _Kind:
    """The calls whose arguments differ only in their tensors' sizes and contents."""

    def __init__(self, arguments: Arguments) -> None:
        self.by_shapes: Lru[Hashable, _Attempts] = Lru(_MOST_SHAPES)
        # By a proven recording's course: the optimizers' settings that it follows.
        self.proofs: Lru[Hashable, set[int] | None] = Lru(_MOST_SHAPES)
        # Why its Python runs in each call from now on.
        self.given_up_because: str | None = None
        # In its second step DDP rebuilds its buckets, and reads the device to do so.
        self._warm_ups = int(
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        # The tensors that a call has written, by their own names or by others.
        self.written: set[int] = set()
        self.has_recorded = False
        self._first_shapes = [tensor.shape for tensor in arguments.tensors]
        self._varying: list[set[int]] = [set() for _ in arguments.tensors]
        # An id is in the key, so its object must not die unnoticed.
        self.kept: list[Any] = []

    def give_up(self, reason: str) -> None:
        self.given_up_because = reason
        self.by_shapes.clear()

    def is_warming_up(self) -> bool:
        self._warm_ups -= 1
        return self._warm_ups >= 0

    def pad(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Pads the dimensions that have varied. Returns whether any tensor is padded now."""
        if policy.setting() is policy.Setting.OFF:
            return False
        for tensor, first, dims in zip(tensors, self._first_shapes, self._varying, strict=True):
            dims.update(dim for dim, size in enumerate(tensor.shape) if size != first[dim])
            dims.update(policy.input_axes(tensor.dtype, tensor.dim()))
            bounds = {dim: bucket(tensor.size(dim), dim == 0 and tensor.dim() > 1) for dim in dims}
            repadding.repad(tensor, bounds, keeps_padding=True)
            for dim, bound in repadding.bounds_by_dim(tensor).items():
                if bound:
                    policy.note_mark(tensor, tensor.size(dim), bound)
        return any(map(repadding.bounds_by_dim, tensors))


class CapturedStep:
    def __init__(self, function: Callable[..., Any], warns: bool = True) -> None:
        self._function, self._warns = function, warns
        # Whether the latest call was of a kind that will never be replayed.
        self.has_given_up = False
        self._kinds: Lru[Hashable, _Kind] = Lru(_MOST_KINDS)
        self._new_kinds, self._has_been_called = 0, False
        self._warnings: set[str] = set()
        # Another thread could meet a recording's tensors before they have been computed.
        self._turn = threading.RLock()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(args, kwargs)
        arguments.move_to_device()
        with self._turn:
            kind = self._kinds.get(key := (arguments.key, *_ambient_settings()))
            self.has_given_up = bool(kind and kind.given_up_because)
            if kind is None:
                return self._run_first(self._add_kind(key, arguments), arguments)
            if not kind.given_up_because:
                return self._run(arguments) if kind.is_warming_up() else self._try(kind, arguments)
        self._note_no_replay(kind.given_up_because)
        return self._run_fused(arguments)

    def run_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(args, kwargs)
        arguments.move_to_device()
        return self._run(arguments)

    def _try(self, kind: _Kind, arguments: Arguments) -> Any:
        self._new_kinds = 0
        shapes = tuple(tensor.shape for tensor in arguments.tensors)
        is_new_shape = kind.by_shapes.get(shapes) is None
        attempts = kind.by_shapes.get(shapes) or kind.by_shapes.put(shapes, _Attempts())
        arguments.make_whole(kind.written)
        changed = earlier = None
        for recording in attempts.recordings:
            given = recording.fit(arguments)
            if isinstance(given, str):
                changed = changed or given
            elif not recording.is_proven or attempts.is_audit_due():
                earlier, changed = recording, None
                break
            elif (numbers := recording.numbers()) is not None:
                attempts.in_vain = 0
                return recording.replay(arguments, given, numbers)
        given = ""  # Or the tensors that the step replaces would outlive its recording.
        if core().is_any_capturing() or not _recording.acquire(blocking=False):
            self._note_no_replay("another capture is going on")
            arguments.rejoin()
            return self._run_fused(arguments)
        try:
            if is_new_shape and kind.has_recorded:  # It may never come again.
                self._note_no_replay(f"its tensors' shapes are new: {[[*s] for s in shapes]}")
                recording, is_padded = Recording(), kind.pad(arguments.tensors)
                return recording.make(self._function, arguments, is_padded, is_observed=False)
            kind.has_recorded = True
            return self._record(kind, attempts, arguments, earlier, changed)
        finally:
            _recording.release()

    def _run(self, arguments: Arguments) -> Any:
        args, kwargs = arguments.unpacked()
        try:
            return self._function(*args, **kwargs)
        finally:
            arguments.pass_changes_on()
            arguments.write_back()

    def _run_fused(self, arguments: Arguments) -> Any:
        fused = core().exchange_fuses(True)
        try:
            return self._run(arguments)
        finally:
            core().exchange_fuses(fused)
            core().launch_due()

    def _run_first(self, kind: _Kind, arguments: Arguments) -> Any:
        # Its ops would not come again to repay fused programs, unless every call is a first one.
        run = self._run_fused if self._new_kinds > 2 else self._run
        with known_values.switched(False):  # As in a recording, so that the planner sees each size.
            result = run(arguments)
        kind.written.update(arguments.written())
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
        if self._has_been_called:
            self._note_no_replay("a setting, a dtype or an argument that is not a tensor is new")
        self._has_been_called = True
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
        is_audit = bool(earlier and earlier.is_proven)
        predicted = earlier.numbers(is_trial=True) if earlier else None
        recording = Recording()
        result = recording.make(self._function, arguments, kind.pad(arguments.tensors), True)
        kind.written.update(recording.aliased)
        is_refusal = bool(recording.obstacle or reason or earlier)
        reason = recording.obstacle or reason or "its optimizer takes another path in each call"
        others = [each for each in attempts.recordings if each is not earlier]
        attempts.recordings = (
            others if recording.obstacle else [recording, *others][:_MOST_RECORDINGS]
        )
        attempts.obstacles = attempts.obstacles + 1 if recording.obstacle else 0
        attempts.in_vain += 1
        if not (earlier or recording.obstacle):
            recording.followed = kind.proofs.get(recording.course)
        elif earlier and predicted is not None and not recording.obstacle:
            reason = recording.difference_from(earlier, predicted)
            kind.proofs.put(recording.course, recording.followed)
            if not reason:
                attempts.in_vain = 0
                return result
            if is_audit and recording.is_comparable_with(earlier):
                kind.give_up(reason)
                raise RuntimeError(
                    f"The captured step {self._name} no longer does what was recorded: {reason}. "
                    "This call has run its Python, and so will later ones, but earlier replays "
                    "may have been wrong. Go back to a checkpoint, and please report this."
                )
        if is_refusal:
            self._note_no_replay(reason)
        if attempts.in_vain >= _RECORDINGS_IN_VAIN or attempts.obstacles >= _OBSTACLES_IN_A_ROW:
            kind.give_up(reason)
            self._warn(
                f"cannot be replayed, since {self._with_line(reason)}. Its Python now runs in each "
                "call, fused. Keep what changes in tpu tensors, or move it out of the step."
            )
        return result

    def _with_line(self, reason: str) -> str:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        if ", at " in reason or not code:
            return reason
        return f"{reason}, at {code.co_filename}:{code.co_firstlineno}"

    @property
    def _name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def _note_no_replay(self, reason: str) -> None:
        events.note(events.Kind.NO_REPLAY, f"of {self._name}", reason)

    def _warn(self, message: str) -> None:
        if self._warns and message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"The captured step {self._name} {message}", stacklevel=2)


def _ambient_settings() -> list[Hashable]:
    """Those of this thread that change what the same Python does."""
    found: list[Hashable] = [core().ambient_settings()]
    found += map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    found += map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return [*found, torch._C._autograd._top_saved_tensors_default_hooks(True)]
