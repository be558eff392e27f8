"""What must be as it was for a recording to stand for its function, and what a replay puts back."""

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from torchtpu.capture import natives
from torchtpu.capture.optimizers import Tracker
from torchtpu.capture.state import (
    ABSENT,
    Container,
    Holder,
    Probe,
    State,
    is_same,
    keys_of,
    version_of,
    wrapped_tensors,
)
from torchtpu.native import core


def is_plain_tensor(value: Any, device: str = "tpu") -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.device.type == device and not value.is_nested


def _is_wrapper(value: Any) -> bool:
    """Such as a DTensor: one plain tensor, and a description."""
    parts = wrapped_tensors(value)
    return len(parts) == 1 and is_plain_tensor(parts[0])


def _inner(wrapper: Any) -> torch.Tensor:
    return wrapped_tensors(wrapper)[0]


def _is_empty_again(old: Any, new: Any, state: State) -> bool:
    """The step has filled one container, and left an empty one for the next call to fill."""
    if type(old) is not type(new) or not isinstance(new, dict | list) or new:
        return False
    return id(old) not in state.found_twice and not state.had_items(old)


class _WrappedGradient:
    """A leaf whose gradient is a wrapper before the step or after it. It holds no gradient."""

    def __init__(self, leaf: torch.Tensor, old: Any) -> None:
        self.leaf, self.was_defined, self.is_defined = leaf, old is not None, leaf.grad is not None
        if (new := leaf.grad) is not None:
            names, description = new.__tensor_flatten__()  # type: ignore[attr-defined]
            parts = {name: getattr(new, name) for name in names}
            self._parts = {name: None if torch.is_tensor(p) else p for name, p in parts.items()}
            self._rest, self._type = (description, new.shape, new.stride()), type(new)

    def put_back(self, inner: torch.Tensor) -> None:
        parts = {name: inner if part is None else part for name, part in self._parts.items()}
        self.leaf.grad = self._type.__tensor_unflatten__(parts, *self._rest)  # type: ignore[attr-defined]


class Guards:
    """A tensor that the step replaces, such as a hidden state, goes in and out like an argument."""

    def __init__(self, state: State, tracker: Tracker, roots: Sequence[Any]) -> None:
        """The `roots` must be free to die, and outlive these guards if they do not."""
        self.obstacle: str | None = None
        self._slots: list[Holder] = []
        self._scratch: list[Holder] = []
        self.old: list[torch.Tensor] = []
        self.new: list[torch.Tensor] = []
        self._containers = dict(state.containers)
        self._compare_holders(state, tracker)
        self._compare_containers_and_probes(state, tracker)
        self._compare_gradients(state)
        self._refuse_schedulers_state(state, tracker)
        moving = {*map(id, self.old)} - state.found_twice | {*map(id, tracker.counters)}
        lasting = [each for key, each in state.tensors.items() if key not in moving]
        plain = [
            x for x in lasting if is_plain_tensor(x.tensor) or is_plain_tensor(x.tensor, "cpu")
        ]
        self.watched = [each.tensor for each in plain]
        self.written = [x.tensor for x in plain if version_of(x.tensor) != x.version]
        self._find_classes(state, roots, moving)
        self._take_snapshot([*self._typed, *roots])

    def _refuse(self, what: str, line: str = "") -> None:
        self.obstacle = self.obstacle or f"it {what}{_at(line)}"

    def _compare_holders(self, state: State, tracker: Tracker) -> None:
        followed = {(id(group), name) for group, name in tracker.settings}
        scheduled = {id(group) for each in tracker.scheduled for group in each.param_groups}
        self._holders, dropped = [], set()
        for key, holder in state.holders.items():
            old, new = holder.value, holder.get()
            is_number = type(old) in (float, tuple) or isinstance(old, torch.Tensor)
            is_scheduled = key[0] in scheduled and is_number
            if key[0] in dropped:
                continue
            if is_scheduled and holder.is_used_outside_optimizer:
                self._refuse(f"uses {holder.name}, which its scheduler sets", holder.line)
            elif key in followed and not (holder.is_used_outside_optimizer or torch.is_tensor(old)):
                continue
            elif is_same(old, new):
                holder.value = new
                self._holders.append(holder)
            elif _is_empty_again(old, new, state):
                self._containers.pop(id(old), None)
                dropped.add(id(old))
                holder.value = type(old)
                self._scratch.append(holder)
            elif is_plain_tensor(old) and is_plain_tensor(new):
                holder.value = None
                self._slots.append(holder)
                self.old.append(old)
                self.new.append(new)
                if old.shape != new.shape:
                    self._refuse(f"changes the shape of {holder.name}", holder.line)
            else:
                self._refuse(f"changes {holder.name}", holder.line)

    def _compare_containers_and_probes(self, state: State, tracker: Tracker) -> None:
        for items, keys, name, line in self._containers.values():
            if not _are_same_keys(keys_of(items), keys):
                self._refuse(f"adds to or removes from {name}", line)
        counters = {*map(id, tracker.counters)}
        if counters & state.used_outside_optimizer:
            self._refuse("uses a number that its optimizer keeps on the host")
        self._probes = [probe for probe in state.probes.values() if probe.subject not in counters]
        for probe in self._probes:
            if probe.ask() != probe.answer:
                self._refuse(f"changes {probe.name}", probe.line)
        self._probes += [Probe(ask, ask(), f"{ask.__name__}()", "", 0) for ask in state.settings]

    def _compare_gradients(self, state: State) -> None:
        self.leaves, self._wrapped = [], []
        for leaf, name, _, is_leaf, old in state.tensors.values():
            if not is_leaf:
                if leaf.requires_grad and core().captured_so_far()[2]:
                    self._refuse(f"uses {name}, whose autograd graph is older than the step")
                continue
            # A step may thaw a weight only for a while, and an optimizer steps a frozen one too.
            if not (leaf.requires_grad or leaf.grad is not old or id(leaf) in state.with_used_grad):
                continue
            grads = [grad for grad in (old, leaf.grad) if grad is not None]
            if all(map(is_plain_tensor, grads)):
                self.leaves.append((leaf, old))
            elif all(map(_is_wrapper, grads)):
                self._wrapped.append(_WrappedGradient(leaf, old))
                self.old += [] if old is None else [_inner(old)]
                self.new += [] if leaf.grad is None else [_inner(leaf.grad)]
            elif leaf.grad is not old or not leaf.is_cpu:
                self._refuse(f"gives {name} a gradient that is not a plain tpu tensor")

    def _refuse_schedulers_state(self, state: State, tracker: Tracker) -> None:
        """A replay steps its schedulers after all else."""
        schedulers = (each for each in state.objects if issubclass(type(each), LRScheduler))
        owners = {id(vars(each)) for each in schedulers if each.optimizer in tracker.scheduled}
        for (owner, key), holder in state.holders.items():
            if owner in owners and holder.value is not ABSENT and key != "optimizer":
                self._refuse(f"uses {holder.name}, which its scheduler sets", holder.line)

    def _find_classes(self, state: State, roots: Sequence[Any], moving: set[int]) -> None:
        skipped = moving | {*map(id, roots)}
        objects = (each for each in state.objects if id(each) not in skipped)
        self._typed = [
            x for x in objects if natives.can_change(type(x)) and not isinstance(x, type)
        ]
        self._classes = [*map(type, self._typed)], [*map(type, roots)]

    def _take_snapshot(self, typed: list[Any]) -> None:
        """The core compares identities, which is enough in nearly every call."""
        items, absent, attributes = list[Any](), list[Any](), list[Any]()
        self._others = []
        for holder in self._holders:
            if holder.value is not ABSENT:
                (attributes if holder.is_attribute else items).append(
                    (holder.owner, holder.key, holder.value)
                )
            elif issubclass(type(holder.owner), dict) and not holder.is_attribute:
                if id(holder.owner) not in self._containers or type(holder.key) in (
                    str,
                    bytes,
                    int,
                ):
                    absent.append((holder.owner, holder.key))
            elif holder.is_attribute or type(holder.owner) is types.CellType:
                self._others.append(holder)
        sized = [container.items for container in self._containers.values()]
        self._snapshot = core().snapshot(items, absent, attributes, sized, typed)

    def let_go(self) -> None:
        """Drops the tensors that were gathered for the end of the capture."""
        self.old, self.new, self.leaves, self.watched, self.written = [], [], [], [], []

    def change(self, roots: Sequence[Any]) -> str | None:
        """What is not as it was."""
        if any((each.leaf.grad is not None) != each.was_defined for each in self._wrapped):
            return "a gradient changes between calls"
        for holder in self._scratch:
            if type(value := holder.get()) is not holder.value or value:
                return _changed(holder)
        if not (self._snapshot.is_unchanged() and all(p.get() is ABSENT for p in self._others)):
            if name := next(self._changes(roots), None):
                return name
            for holder in self._holders:
                holder.value = holder.get()
            self._take_snapshot([*self._typed, *roots])
        return next(
            (_changed(probe) for probe in self._probes if probe.ask() != probe.answer), None
        )

    def _changes(self, roots: Sequence[Any]) -> Iterator[str]:
        yield from (
            _changed(holder) for holder in self._holders if not is_same(holder.get(), holder.value)
        )
        for container in self._containers.values():
            if not _are_same_keys(keys_of(container.items), container.keys):
                yield _changed(container)
        pairs = zip([*self._typed, *roots], itertools.chain(*self._classes), strict=True)
        yield from (
            f"a {kind.__name__} changes its class" for x, kind in pairs if type(x) is not kind
        )

    def carried(self) -> list[Any]:
        gradients = [_inner(each.leaf.grad) for each in self._wrapped if each.was_defined]
        return [holder.get() for holder in self._slots] + gradients

    def saved(self, carried: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Gives a function that puts these back for the tensors that the step replaces."""
        pairs = [*zip(self._slots, carried, strict=False)]

        def put_back() -> None:
            for holder, tensor in pairs:
                holder.put(tensor)
            for each in self._wrapped:
                each.leaf.grad = None

        return put_back

    def put_back(self, tensors: Sequence[torch.Tensor]) -> None:
        remaining = iter(tensors)
        for holder in self._slots:
            holder.put(next(remaining))
        for each in self._wrapped:
            if each.is_defined:
                each.put_back(next(remaining))
            else:
                each.leaf.grad = None


def _at(line: str) -> str:
    return f", at {line}" if line else ""


def _changed(part: Holder | Probe | Container) -> str:
    return f"{part.name} changes between calls, and it uses that{_at(part.line)}"


def _are_same_keys(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_same, first, second))
