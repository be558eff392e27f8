"""What must be as it was for a recording to stand for its function, and what a replay puts back."""

import itertools
import operator
import random
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from torchtpu.capture.reachable import PLAIN, Place, Reachable, wrapped_tensors
from torchtpu.native import core


def is_plain_tensor(value: Any, device: str = "tpu") -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.device.type == device and not value.is_nested


def is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return isinstance(first, PLAIN) and bool(first == second)


def host_randomness(generators: Sequence[Any]) -> list[Any]:
    """Changes whenever one of these, or a default generator of the host's, is drawn from."""

    def state_of(generator: Any) -> Any:
        if isinstance(generator, torch.Generator):
            return generator.get_state().numpy().tobytes()
        if isinstance(generator, np.random.Generator):
            return repr(generator.bit_generator.state)
        if hasattr(generator, "getstate"):
            return generator.getstate()
        return [np.asarray(part).tobytes() for part in generator.get_state()]

    return [state_of(each) for each in (torch.default_generator, random, np.random, *generators)]


def _is_wrapper(value: Any) -> bool:
    """Such as a DTensor: one plain tensor, and a description."""
    parts = wrapped_tensors(value)
    return len(parts) == 1 and is_plain_tensor(parts[0])


def _inner(wrapper: Any) -> torch.Tensor:
    return wrapped_tensors(wrapper)[0]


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


class Before:
    """The state at the start of a recording."""

    def __init__(self, reachable: Reachable) -> None:
        self.reachable = reachable
        self.grads = {t: t.grad for t in reachable.tensors if t.requires_grad and t.is_leaf}
        on_host = (t for t in reachable.tensors if t.is_cpu and not t.is_inference())
        self.versions = {tensor: tensor._version for tensor in on_host}
        self.randomness = host_randomness(reachable.generators)


class Guards:
    """A tensor that the step replaces, such as a hidden state, goes in and out like an argument."""

    def __init__(
        self,
        before: Before,
        after: Reachable,
        unguarded: Collection[tuple[int, Any]],
        counters: Sequence[torch.Tensor],
    ) -> None:
        self.obstacle: str | None = None
        # Whether a tensor that the step keeps has changed its shape, as a growing cache does.
        self.has_grown = False
        self._slots: list[Place] = []
        self._scratch: list[Place] = []
        self.old: list[torch.Tensor] = []
        self.new: list[torch.Tensor] = []
        self._compare_places(before.reachable, after, unguarded)
        self._compare_gradients(before)
        self._compare_host(before, set(counters))
        moving = {*self.new, *counters}
        self.watched = [
            tensor
            for tensor in after.tensors
            if tensor not in moving and (is_plain_tensor(tensor) or is_plain_tensor(tensor, "cpu"))
        ]

    def _compare_places(
        self, before: Reachable, after: Reachable, unguarded: Collection[tuple[int, Any]]
    ) -> None:
        places = []
        for key, place in after.places.items():
            old = before.places.get(key, place).value
            if key in unguarded:
                continue
            was_empty = before.lengths.get(id(old), (old, None))[1] == 0
            if is_same(old, place.value):
                places.append(place)
            elif was_empty and type(old) is type(place.value) and not place.value:
                # The next call fills this one and drops it, so it must not be kept.
                self._scratch.append(place._replace(value=None))
                after.lengths.pop(id(place.value), None)
            elif is_plain_tensor(old) and is_plain_tensor(place.value):
                self._slots.append(place._replace(value=None))
                self.old.append(old)
                self.new.append(place.value)
                if old.shape != place.value.shape:
                    self.has_grown, self.obstacle = True, f"it changes the shape of {place.name}"
            else:
                self.obstacle = self.obstacle or f"it changes {place.name}"
        for container, length, name in before.lengths.values():
            if len(container) != length and id(container) in after.lengths:
                self.obstacle = self.obstacle or f"it adds to or removes from {name}"
        self._places, self._lengths = places, list(after.lengths.values())
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        is_plain = [isinstance(place.owner, dict | list | types.CellType) for place in self._places]
        plain = itertools.compress(self._places, is_plain)
        self._snapshot = core().snapshot(
            [(place.owner, place.key, place.value) for place in plain],
            [container for container, _, _ in self._lengths],
        )
        self._others = list(itertools.compress(self._places, map(operator.not_, is_plain)))

    def _compare_gradients(self, before: Before) -> None:
        self.leaves, self._wrapped = [], []
        for leaf, old in before.grads.items():
            grads = [grad for grad in (old, leaf.grad) if grad is not None]
            if all(map(is_plain_tensor, grads)):
                self.leaves.append((leaf, old))
            elif all(map(_is_wrapper, grads)):
                self._wrapped.append(_WrappedGradient(leaf, old))
                self.old += [] if old is None else [_inner(old)]
                self.new += [] if leaf.grad is None else [_inner(leaf.grad)]
            elif leaf.grad is not old or not leaf.is_cpu:
                name = before.reachable.tensors[leaf]
                self.obstacle = f"the gradient of {name} is not a plain tpu tensor"

    def _compare_host(self, before: Before, counters: Collection[torch.Tensor]) -> None:
        for tensor, version in before.versions.items():
            if tensor._version != version and tensor not in counters:
                self.obstacle = f"it writes {before.reachable.tensors[tensor]} on the CPU"
        if host_randomness(before.reachable.generators) != before.randomness:
            self.obstacle = "it draws random numbers on the host"

    def let_go(self) -> None:
        """Drops the tensors that were gathered for the end of the capture."""
        self.old, self.new, self.leaves, self.watched = [], [], [], []

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if any((each.leaf.grad is not None) != each.was_defined for each in self._wrapped):
            return "a gradient"
        try:
            for container, key, _, its_name in self._scratch:
                if container[key]:
                    return its_name
            if self._snapshot.is_unchanged() and all(map(_is_unchanged, self._others)):
                return None
            resized = (name for items, length, name in self._lengths if len(items) != length)
            changed = (place.name for place in self._places if not _is_unchanged(place))
            if name := next(itertools.chain(resized, changed), None):
                return name
        except (LookupError, ValueError):
            return "a variable that has been deleted"
        self._places = [p._replace(value=p.container[p.key]) for p in self._places]
        self._take_snapshot()
        return None

    def carried(self) -> list[Any]:
        gradients = [_inner(each.leaf.grad) for each in self._wrapped if each.was_defined]
        return [container[key] for container, key, *_ in self._slots] + gradients

    def saved(self, carried: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Gives a function that puts these in the places of the tensors that the step replaces."""
        pairs = [*zip(self._slots, carried, strict=False)]

        def put_back() -> None:
            for (container, key, *_), tensor in pairs:
                container[key] = tensor
            for each in self._wrapped:
                each.leaf.grad = None

        return put_back

    def put_back(self, tensors: Sequence[torch.Tensor]) -> None:
        remaining = iter(tensors)
        for container, key, *_ in self._slots:
            container[key] = next(remaining)
        for each in self._wrapped:
            if each.is_defined:
                each.put_back(next(remaining))
            else:
                each.leaf.grad = None


def _is_unchanged(place: Place) -> bool:
    return is_same(place.container[place.key], place.value)
