"""One run of a step's Python, kept so that later calls can do without it."""

import gc
import itertools
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchtpu.capture.arguments import Arguments
from torchtpu.capture.guards import Guards, is_plain_tensor
from torchtpu.capture.observer import Observer
from torchtpu.capture.optimizers import Tracker
from torchtpu.capture.signals import Signals
from torchtpu.capture.state import State, Unseen, is_same
from torchtpu.native import core
from torchtpu.runtime import collector

Numbers = list[tuple[int, float]]
# What takes back a change on the host, with how many of the step's checks came before that change.
Undos = list[tuple[int, Callable[[], None]]]


class Recording:
    def __init__(self) -> None:
        # Why its Python must run again, however alike two runs are.
        self.obstacle: str | None = None
        # The positions of the arguments that were copied, and were written by some name.
        self.aliased: list[int] = []
        self._results: list[torch.Tensor] = []
        # Which of the optimizers' settings two recordings in a row have shown it to follow. None
        # until it has agreed with another at all.
        self.followed: set[int] | None = None

    def make(
        self, function: Any, arguments: Arguments, seeks_padding: bool, is_observed: bool
    ) -> Any:
        """Runs the function, and then all that it recorded. Returns its result."""
        tracker, signals = Tracker(state := State()), Signals()
        observer = Observer(state, tracker)
        if not is_observed:
            observer.stop("was not observed", None)

        def escape(what: str) -> None:
            with signals.allowed(False):
                cause = what[0].lower() + what[1:].rstrip(",").removesuffix(" by the host")
                observer.stop(f"needs the host for {cause}", sys._getframe())
                self._end_unfinished(arguments, tracker)
                arguments.rejoin()
                core().exchange_fuses(True)

        # A tensor that only waits for the collector would be one more output of the program.
        with signals.held(), collector.paused():
            fused = core().exchange_fuses(False)
            try:
                core().begin_capture(seeks_padding, escape)
                arguments.mirror()
                result = self._observe(function, arguments, state, observer, tracker, signals)
                if core().is_capturing() and not self.obstacle:
                    self._guards = Guards(state, tracker, arguments.objects)
                    self.obstacle = self._guards.obstacle or tracker.obstacle
                state.forget()  # What the step has let go of must not become an output.
                gc.collect(0)
                if core().is_capturing() and not self.obstacle:
                    self._end(arguments, tracker)
                return result
            finally:
                # The Python so far has had its effects, and the tensors must keep in step with it.
                self._results = []
                if core().is_capturing():
                    vars(self).pop("_guards", None)
                    self._end_unfinished(arguments, tracker)
                core().exchange_fuses(fused)
                core().launch_due()
                arguments.write_back()

    def _observe(
        self,
        function: Any,
        arguments: Arguments,
        state: State,
        observer: Observer,
        tracker: Tracker,
        signals: Signals,
    ) -> Any:
        before = _host_settings()
        try:
            state.find(function, "the step")
            arguments.show_to(state)
        except Unseen as unseen:
            observer.stop(str(unseen), None)
        with tracker.following(), signals.allowed():
            result = observer.call(function, *arguments.unpacked())
        if _host_settings() != before:
            observer.stop("draws random numbers on the host, or changes a setting", None)
        if arguments.pass_changes_on():
            observer.stop("changes a list or a dict that it is given", None)
        self.obstacle, self._path = observer.obstacle, observer.path
        return self._take_apart(result, arguments, state) if core().is_capturing() else result

    def _take_apart(self, result: Any, arguments: Arguments, state: State) -> Any:
        leaves, self._spec = pytree.tree_flatten(result, lambda each: id(each) in state.names)
        self._positions = [at for at, leaf in enumerate(leaves) if is_plain_tensor(leaf)]
        if needing := [at for at in self._positions if leaves[at].requires_grad]:
            if _are_done_with_autograd([leaves[at] for at in needing]):
                leaves = [x.detach() if at in needing else x for at, x in enumerate(leaves)]
                result = pytree.tree_unflatten(leaves, self._spec)
            else:
                self.obstacle = self.obstacle or (
                    "its result needs gradients: call backward() in it, or use no_grad()"
                )
        self._results = [leaves[at] for at in self._positions]
        # To keep an argument, such as a cache, would be to keep its memory.
        objects = {id(each): number for number, each in enumerate(arguments.objects)}
        self._objects = {at: objects[id(x)] for at, x in enumerate(leaves) if id(x) in objects}
        filled = {*self._positions, *self._objects}
        self._leaves = [None if at in filled else leaf for at, leaf in enumerate(leaves)]
        return result

    def _end_unfinished(self, arguments: Arguments, tracker: Tracker) -> None:
        """Its ops run once, and it is never replayed."""
        self._check_count = core().captured_so_far()[3]
        self._replay = core().end_capture(arguments.tensors, [], [])
        self._run_first(arguments, _undos_of(tracker))

    def _end(self, arguments: Arguments, tracker: Tracker) -> None:
        guards, self._check_count = self._guards, core().captured_so_far()[3]
        if not _are_done_with_autograd(guards.new):
            self.obstacle = "it keeps a tensor that needs gradients"
        # The capture cannot tell a given tensor from the same one under another name.
        named = {t.untyped_storage() for t in guards.watched if is_plain_tensor(t)}
        given = enumerate(arguments.tensors + guards.old)
        self._pinned = [(at, s) for at, t in given if (s := t.untyped_storage()) in named]
        undos = [*_undos_of(tracker), (self._check_count, guards.saved(guards.old))]
        self._replay = core().end_capture(
            arguments.tensors + guards.old, self._results + guards.new, guards.leaves
        )
        self._finish(tracker, arguments.written())
        self._run_first(arguments, undos)

    def _finish(self, tracker: Tracker, written: list[int]) -> None:
        self._replay.watch(self._guards.watched, self._guards.written, written)
        self._fingerprint = self._replay.fingerprint()
        self._host = tracker.finish(self._fingerprint.numbers)
        self._settings = tracker.first_settings
        self._guards.let_go()
        self._results = []

    def _run_first(self, arguments: Arguments, undos: Undos) -> None:
        mirrors = [*arguments.mirrored()]
        self.aliased = [mirrors[number] for number in self._replay.written_mirrors()]
        if self.aliased:
            self.obstacle = self.obstacle or "it writes a part of a tensor that it is given"
        self._replay.append([], [], True, self._undo(undos))
        self._replay.let_go()

    def _undo(self, undos: Undos) -> Callable[[int], None] | None:
        """The program leaves out the writes that follow a failed check, and the host must too."""
        has_checks = self._check_count > 0

        def undo(failed_check: int) -> None:
            for checks_before, put_back in reversed(undos):
                if failed_check < checks_before or not has_checks:
                    put_back()

        return undo if undos else None

    def fit(self, arguments: Arguments) -> list[torch.Tensor] | str:
        """The tensors to replay it on, or else what has changed."""
        if changed := self._guards.change(arguments.objects):
            return changed
        if any(map(self._replay.writes, arguments.mirrored().values())):
            return "it writes a part of a tensor that it is given"
        given = arguments.tensors + self._guards.carried()
        if not (all(map(torch.is_tensor, given)) and self._replay.fits(given)):
            return "a tensor's storage, layout, gradient or hook changes between calls"
        if any(given[at].untyped_storage() is not storage for at, storage in self._pinned):
            return "it uses a tensor that it is given by another name too"
        return given

    @property
    def course(self) -> Hashable:
        """Equal for two that ran the same instructions and the same ops, at any sizes."""
        return self._path, self._fingerprint.digest

    @property
    def is_proven(self) -> bool:
        if self.followed is None:
            return False
        settings = self._host.settings()
        return settings == self._settings or self._changed(settings) <= self.followed

    def _changed(self, settings: list[Any]) -> set[int]:
        differences = map(operator.ne, settings, self._settings)
        return set(itertools.compress(itertools.count(), differences))

    def numbers(self, is_trial: bool = False) -> Numbers | None:
        return self._host.advance(is_trial)

    def difference_from(self, earlier: "Recording", predicted: Numbers) -> str | None:
        """What a replay of the earlier one would have got wrong. If nothing, this one is proven."""
        ours, theirs = self._fingerprint, earlier._fingerprint
        expected = list(theirs.numbers)
        for site, number in predicted:
            expected[site] = number
        if ours.digest != theirs.digest:
            return "it runs other ops in each call"
        if ours.structure != theirs.structure:
            return "it uses other tensors or slices in each call"
        if repr(list(map(float, ours.numbers))) != repr(list(map(float, expected))):
            return "it uses a Python number that changes in each call"
        if not all(map(_has_same_bytes, ours.uploads, theirs.uploads)):
            return "it copies other data from the host in each call"
        if self._spec != earlier._spec or not all(map(is_same, self._leaves, earlier._leaves)):
            return "it returns something that changes, and is not a tpu tensor"
        self.followed = (earlier.followed or set()) | earlier._changed(self._settings)
        return None

    def is_comparable_with(self, other: "Recording") -> bool:
        """Padding, Dynamo and the shapes of buffers can change a program, and not its results."""
        if self._fingerprint.digest == other._fingerprint.digest:
            return True
        ours, theirs = self._exact_ops(), other._exact_ops()
        return ours is not None and theirs is not None and ours != theirs

    def _exact_ops(self) -> list[str] | None:
        if not (segment := self._replay.segment()):
            return []
        step = segment.calls[0][0]
        names = [part.name for part in step.parts if part.name != "_copy_from"]
        return names if step.is_exact_capture and "region" not in names else None

    def replay(self, arguments: Arguments, given: list[torch.Tensor], numbers: Numbers) -> Any:
        undos = [(each.checks, self._host.saved(each)) for each in self._host.stepped]
        if carried := given[len(arguments.tensors) :]:
            undos.append((self._check_count, self._guards.saved(carried)))
        tensors = self._replay.append(given, numbers, False, self._undo(undos))
        del carried, undos
        self._guards.put_back(tensors[len(self._positions) :])
        given.clear()  # What has been replaced makes room for the results.
        core().launch_due()
        arguments.write_back()
        for step in self._host.scheduler_steps:
            step()
        if self._host.stepped:  # The device has this replay to work on meanwhile.
            core().await_checks_but(1)
        leaves = self._leaves.copy()
        for at, tensor in zip(self._positions, tensors, strict=False):
            leaves[at] = tensor
        for at, number in self._objects.items():
            leaves[at] = arguments.objects[number]
        return self._spec.unflatten(leaves)


def _undos_of(tracker: Tracker) -> Undos:
    return [(each.checks, undo) for each, undo in zip(tracker.stepped, tracker.undos, strict=False)]


def _host_settings() -> tuple[bytes, int]:
    return torch.default_generator.get_state().numpy().tobytes(), core().ambient_settings()


def _are_done_with_autograd(tensors: list[torch.Tensor]) -> bool:
    """A replay gives tensors that need no gradients, which is right only after `backward()`."""
    has_backward = core().captured_so_far()[2]
    return all(has_backward and not t.is_leaf for t in tensors if t.requires_grad)


def _has_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(tensor.cpu().flatten().view(torch.uint8) for tensor in (first, second)))
