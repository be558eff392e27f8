"""One run of a step's Python, kept so that later calls can do without it."""

import contextlib
import dataclasses
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchtpu.capture.arguments import Arguments
from torchtpu.capture.guards import Before, Guards, is_plain_tensor, is_same
from torchtpu.capture.optimizers import Tracer
from torchtpu.capture.reachable import Reachable
from torchtpu.capture.tallies import Tallies
from torchtpu.native import core

Numbers = list[tuple[int, float]]
# What takes back a change on the host, with how many of the step's checks came before that change.
Undos = list[tuple[int, Callable[[], None]]]


@dataclasses.dataclass
class Knowledge:
    """What the recordings of one function have learned about it."""

    function: Callable[..., Any]
    names: set[str] = dataclasses.field(default_factory=set)
    # They stepped, but the function's names do not lead to them.
    hidden_optimizers: list[Any] = dataclasses.field(default_factory=list)
    tallies: Tallies = dataclasses.field(default_factory=Tallies)

    def search(self, arguments: Arguments) -> Reachable:
        roots = [self.function, *arguments.objects, *self.hidden_optimizers]
        return Reachable(roots, self.names, self.tallies.lists.values())


class Recording:
    def __init__(self) -> None:
        # Why its Python must run again, however alike two runs are.
        self.obstacle: str | None = None
        # Which of the optimizers' settings two recordings in a row have shown it to follow. None
        # until it has agreed with another at all.
        self._followed: set[int] | None = None

    def make(self, knowledge: Knowledge, arguments: Arguments, seeks_padding: bool) -> Any:
        """Runs the function, and then all that it recorded. Returns its result."""
        before, tracer = Before(knowledge.search(arguments)), Tracer()
        found = before.reachable
        core().begin_capture(seeks_padding)
        try:
            with (
                _without_new_cycles(),
                knowledge.tallies.watching(found),
                tracer.following(found.optimizers, found.schedulers),
            ):
                result, has_changed_arguments = arguments.call(knowledge.function)
                result = self._take_apart(result, arguments)
            self._compare(knowledge, arguments, before, tracer)
        except BaseException:
            # The Python so far has had its effects, and the tensors must keep in step with it.
            self._replay = core().end_capture(arguments.tensors, [], [])
            self._run_first(arguments, [])
            raise
        self._check_count = core().captured_so_far()[3]
        undos = [
            (each.checks, undo) for each, undo in zip(tracer.stepped, tracer.undos, strict=True)
        ]
        undos.append((self._check_count, self._guards.saved(self._guards.old)))
        del before, found  # What the step has let go of must not become an output.
        guards = self._guards
        self._replay = core().end_capture(
            arguments.tensors + guards.old, self._results + guards.new, guards.leaves
        )
        self._finish(tracer, has_changed_arguments)
        self._run_first(arguments, undos)
        return result

    def _take_apart(self, result: Any, arguments: Arguments) -> Any:
        leaves, self._spec = pytree.tree_flatten(result)
        self._positions = [at for at, leaf in enumerate(leaves) if is_plain_tensor(leaf)]
        if needing := [at for at in self._positions if leaves[at].requires_grad]:
            if _are_done_with_autograd([leaves[at] for at in needing]):
                leaves = [x.detach() if at in needing else x for at, x in enumerate(leaves)]
                result = pytree.tree_unflatten(leaves, self._spec)
            else:
                self.obstacle = (
                    "its result needs gradients: call backward() in it, or use no_grad()"
                )
        self._results = [leaves[at] for at in self._positions]
        # To keep an argument, such as a cache, would be to keep its memory.
        objects = {id(each): number for number, each in enumerate(arguments.objects)}
        self._objects = {at: objects[id(x)] for at, x in enumerate(leaves) if id(x) in objects}
        filled = {*self._positions, *self._objects}
        self._leaves = [None if at in filled else leaf for at, leaf in enumerate(leaves)]
        return result

    def _compare(
        self, knowledge: Knowledge, arguments: Arguments, before: Before, tracer: Tracer
    ) -> None:
        after = knowledge.search(arguments)
        traced = {(id(g), name) for g, name in tracer.settings if not torch.is_tensor(g[name])}
        unguarded = traced | knowledge.tallies.unused.keys()
        self._guards = Guards(before, after, unguarded, tracer.counters)
        knowledge.tallies.learn(before.reachable, after)
        if hidden := [each for each in tracer.optimizers if each not in after.optimizers]:
            knowledge.hidden_optimizers += hidden
            self.obstacle = "it uses a new optimizer"
        if not _are_done_with_autograd(self._guards.new):
            self.obstacle = "it keeps a tensor that needs gradients"
        # The capture cannot tell a given tensor from the same one under another name.
        named = {t.untyped_storage() for t in self._guards.watched if is_plain_tensor(t)}
        given = enumerate(arguments.tensors + self._guards.old)
        self._pinned = [(at, t) for at, t in given if t.untyped_storage() in named]

    def _finish(self, tracer: Tracer, has_changed_arguments: bool) -> None:
        self._replay.watch(self._guards.watched)
        self._fingerprint = self._replay.fingerprint()
        self._host = tracer.finish(self._fingerprint.numbers)
        self._settings = tracer.first_settings
        self.has_grown = self._guards.has_grown
        self.obstacle = self._guards.obstacle or tracer.obstacle or self.obstacle
        if has_changed_arguments:
            self.obstacle = "it changes a list or a dict that it is given"
        if self._replay.has_refused():
            self.obstacle = "it catches the error of something that cannot be captured"
        self._guards.let_go()
        self._results = []

    def _run_first(self, arguments: Arguments, undos: Undos) -> None:
        self._written = set(self._replay.written_given())
        self._replay.append([], [], True)
        self._undo_on_failure(undos)
        self._replay.let_go()
        undos.clear()  # What has been replaced makes room for the results.
        core().launch_due()
        arguments.write_back(self._written)

    def _undo_on_failure(self, undos: Undos) -> None:
        """The program leaves out the writes that follow a failed check, and the host must too."""
        has_checks, undos = bool(undos and self._check_count), undos.copy()

        def undo(failed_check: int) -> None:
            for checks_before, put_back in reversed(undos):
                if failed_check < checks_before or not has_checks:
                    put_back()

        if undos:
            core().undo_on_failure(undo)

    def fit(self, arguments: Arguments) -> list[torch.Tensor] | str:
        """The tensors to replay it on, or else the name of what has changed."""
        if changed := self._guards.change():
            return changed
        given = arguments.tensors + self._guards.carried()
        if self._pinned and any(given[at] is not tensor for at, tensor in self._pinned):
            return "a tensor that the step also uses by another name"
        if all(map(torch.is_tensor, given)) and self._replay.fits(given):
            return given
        return "a tensor's storage, layout or gradient"

    @property
    def is_proven(self) -> bool:
        if self._followed is None:
            return False
        settings = self._host.settings()
        return settings == self._settings or self._changed(settings) <= self._followed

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
        self._followed = (earlier._followed or set()) | earlier._changed(self._settings)
        return None

    def replay(self, arguments: Arguments, given: list[torch.Tensor], numbers: Numbers) -> Any:
        tensors = self._replay.append(given, numbers, False)
        undos = [(each.checks, self._host.saved(each)) for each in self._host.stepped]
        if carried := given[len(arguments.tensors) :]:
            undos.append((self._check_count, self._guards.saved(carried)))
        self._undo_on_failure(undos)
        del carried, undos
        self._guards.put_back(tensors[len(self._positions) :])
        given.clear()  # What has been replaced makes room for the results.
        core().launch_due()
        arguments.write_back(self._written)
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


def _are_done_with_autograd(tensors: list[torch.Tensor]) -> bool:
    """A replay gives tensors that need no gradients, which is right only after `backward()`."""
    has_backward = core().captured_so_far()[2]
    return all(has_backward and not t.is_leaf for t in tensors if t.requires_grad)


def _has_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(tensor.cpu().flatten().view(torch.uint8) for tensor in (first, second)))


@contextlib.contextmanager
def _without_new_cycles() -> Iterator[None]:
    """A tensor that only waits for the collector would be one more output of the program."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()
