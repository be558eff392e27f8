"""What must be as it was for a recording to stand for its function, and what a replay puts back."""

import operator
import random
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from torchtpu.capture.reachable import PLAIN, Place, Reachable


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


class Before:
    """The state at the start of a recording."""

    def __init__(self, reachable: Reachable) -> None:
        self.reachable = reachable
        self.leaves = [t for t in reachable.tensors if t.requires_grad and t.is_leaf]
        self.grads: list[Any] = [leaf.grad for leaf in self.leaves]
        on_host = (t for t in reachable.tensors if t.is_cpu and not t.is_inference())
        self.versions = {tensor: tensor._version for tensor in on_host}
        self.randomness = host_randomness(reachable.generators)


class Guards:
    """A tensor that the step replaces, such as a gradient, goes in and out like an argument."""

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
            if is_same(old, place.value):
                places.append(place)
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
        self._containers, self._keys, self._values, self._names = _columns(places, 4)
        self._sized, self._lengths, self._sized_names = _columns(after.lengths.values(), 3)

    def _compare_gradients(self, before: Before) -> None:
        self._leaves = before.leaves
        self._lack_gradients = [grad is None for grad in before.grads]
        self._dropped, self._replaced = [], []
        self.old += [grad for grad in before.grads if is_plain_tensor(grad)]
        for leaf, old in zip(before.leaves, before.grads, strict=True):
            if not all(grad is None or is_plain_tensor(grad) for grad in (old, leaf.grad)):
                self.obstacle = (
                    f"{before.reachable.tensors[leaf]} has a gradient that is not on tpu"
                )
            elif leaf.grad is None and old is not None:
                self._dropped.append(leaf)
            elif leaf.grad is not None and leaf.grad is not old:
                self._replaced.append(leaf)
                self.new.append(leaf.grad)

    def _compare_host(self, before: Before, counters: Collection[torch.Tensor]) -> None:
        for tensor, version in before.versions.items():
            if tensor._version != version and tensor not in counters:
                self.obstacle = f"it writes {before.reachable.tensors[tensor]} on the CPU"
        if host_randomness(before.reachable.generators) != before.randomness:
            self.obstacle = "it draws random numbers on the host"

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if (lengths := tuple(map(len, self._sized))) != self._lengths:
            return self._sized_names[[*map(operator.eq, lengths, self._lengths)].index(False)]
        try:
            values = list(map(operator.getitem, self._containers, self._keys))
        except (LookupError, ValueError):
            return "a variable that has been deleted"
        if all(map(operator.is_, values, self._values)):
            return None
        pairs = zip(self._names, values, self._values, strict=True)
        changed = next((name for name, new, old in pairs if not is_same(new, old)), None)
        self._values = self._values if changed else tuple(values)
        return changed

    def carried(self) -> list[torch.Tensor] | None:
        """The tensors that go in, or None if other ones have gradients now."""
        grads = [leaf.grad for leaf in self._leaves]
        tensors = [container[key] for container, key, *_ in self._slots]
        if [grad is None for grad in grads] != self._lack_gradients:
            return None
        if not all(map(torch.is_tensor, tensors)):
            return None
        return tensors + [grad for grad in grads if grad is not None]

    def put_back(self, tensors: Sequence[torch.Tensor]) -> None:
        for (container, key, *_), tensor in zip(self._slots, tensors, strict=False):
            container[key] = tensor
        for leaf, grad in zip(self._replaced, tensors[len(self._slots) :], strict=True):
            leaf.grad = grad
        for leaf in self._dropped:
            leaf.grad = None


def _columns(rows: Collection[tuple[Any, ...]], count: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) or [()] * count
