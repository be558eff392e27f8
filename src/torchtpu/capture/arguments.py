"""Sorts a call's arguments into tensors, which may be new in each call, and a key for the rest."""

import collections
import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torchtpu.capture.guards import is_plain_tensor
from torchtpu.capture.natives import PLAIN
from torchtpu.capture.state import State, version_of
from torchtpu.native import core


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._spec: Any
        is_flat = not kwargs and all(
            isinstance(arg, torch.Tensor | torch.nn.Module) for arg in args
        )
        self._leaves, self._spec = (list(args), None) if is_flat else _flatten(args, kwargs)
        self.tensors: list[torch.Tensor] = []
        # Each is the same object in every call that has this key.
        self.objects: list[Any] = []
        # By position among the tensors: the caller's, where the step gets a copy.
        self._originals: dict[int, torch.Tensor] = {}
        self._positions: list[int] = []
        self._versions: list[int] = []
        self.key = self._spec, *map(self._key_of, range(len(self._leaves)), self._leaves)

    def _key_of(self, position: int, leaf: Any) -> object:
        if (is_plain_tensor(leaf) or is_plain_tensor(leaf, "cpu")) and not leaf.requires_grad:
            self._positions.append(position)
            self.tensors.append(leaf)
            names = [name for name in vars(leaf) if name[0] != "_"] if vars(leaf) else ()
            return leaf.dtype, leaf.dim(), *names
        if isinstance(leaf, float):
            return type(leaf), repr(leaf)
        if isinstance(leaf, PLAIN):
            return type(leaf), leaf
        if isinstance(leaf, np.ndarray):
            return leaf.dtype, leaf.shape, leaf.tobytes()
        self.objects.append(leaf)
        return id(leaf)

    def move_to_device(self) -> None:
        for index, tensor in enumerate(self.tensors):
            if tensor.is_cpu:
                self._copy(index)
        self._versions = [*map(version_of, self.tensors)]

    def make_whole(self, written: Collection[int]) -> None:
        """A replay takes whole storages on the device, wherever in a dataset the batch was.

        What is `written`, by this name or another, stays as it is.
        """
        kept = {self.tensors[index].untyped_storage() for index in written}
        for index, tensor in enumerate(self.tensors):
            storage = tensor.untyped_storage()
            if storage.nbytes() != tensor.nbytes and storage not in kept:
                self._copy(index)
                self._versions[index] = version_of(self.tensors[index])

    def _copy(self, index: int) -> None:
        self._originals[index] = original = self.tensors[index]
        with torch.inference_mode(False):  # Its version shows whether it is written.
            self.tensors[index] = original.to("tpu", copy=True)
        vars(self.tensors[index]).update(vars(original))

    def mirrored(self) -> dict[int, torch.Tensor]:
        """By position, the caller's views on the device, of which the step gets copies."""
        return {at: original for at, original in self._originals.items() if not original.is_cpu}

    def mirror(self) -> None:
        """Within a capture, so that no write is missed by the other name."""
        for index, original in self.mirrored().items():
            core().add_mirror(original, self.tensors[index])

    def rejoin(self) -> None:
        """Where no capture keeps them in step, each copy becomes its view again."""
        for index in self.mirrored():
            self.tensors[index].data = self._originals.pop(index)

    def written(self) -> list[int]:
        versions = zip(map(version_of, self.tensors), self._versions, strict=True)
        return [index for index, (now, before) in enumerate(versions) if now != before]

    def write_back(self) -> None:
        for index, original in self._originals.items():
            if version_of(self.tensors[index]) != self._versions[index]:
                original.copy_(self.tensors[index])

    def show_to(self, state: State) -> None:
        state.given.update(map(id, self.tensors))
        arrays = (leaf for leaf in self._leaves if isinstance(leaf, np.ndarray))
        for leaf in (*self.objects, *arrays):
            state.find(leaf, "an argument")

    def unpacked(self) -> tuple[Any, dict[str, Any]]:
        """To call the function with."""
        self._passed = self._args, self._kwargs, self._leaves
        if self._originals:
            leaves = self._leaves.copy()
            for position, tensor in zip(self._positions, self.tensors, strict=True):
                leaves[position] = tensor
            self._passed = *self._rebuilt(leaves), leaves
        return self._passed[:2]

    def pass_changes_on(self) -> bool:
        """After the call. Gives whether the function has changed a container among them."""
        args, kwargs, leaves = self._passed
        if self._spec is None:
            return False
        after, spec = _flatten(args, kwargs)
        has_changed = spec != self._spec or any(
            a is not b for a, b in zip(after, leaves, strict=True)
        )
        if has_changed and args is not self._args:
            for own, given in zip(
                (*self._args, *self._kwargs.values()), (*args, *kwargs.values()), strict=True
            ):
                _replace_contents(own, given)
        return has_changed

    def _rebuilt(self, leaves: list[Any]) -> tuple[Any, dict[str, Any]]:
        if self._spec is None:
            return leaves, {}
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        kwargs = {name: _wrapped_like(self._kwargs[name], arg) for name, arg in kwargs.items()}
        return list(map(_wrapped_like, self._args, args)), kwargs


def _flatten(args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """A tokenizer's batch is a `UserDict`, into which pytree does not look."""

    def opened(arg: Any) -> Any:
        return arg.data if isinstance(arg, collections.UserDict) else arg

    return pytree.tree_flatten((list(map(opened, args)), {k: opened(v) for k, v in kwargs.items()}))


def _wrapped_like(original: Any, data: Any) -> Any:
    if not isinstance(original, collections.UserDict):
        return data
    wrapped = copy.copy(original)
    wrapped.data = data
    return wrapped


def _replace_contents(own: Any, given: Any) -> None:
    if own is not given and isinstance(own, list):
        own[:] = given
    elif own is not given and isinstance(own, dict | collections.UserDict):
        own.clear()
        own.update(given)
