"""Sorts a call's arguments into tensors, which may be new in each call, and a key for the rest."""

import collections
import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torchtpu.capture.guards import is_plain_tensor
from torchtpu.capture.reachable import PLAIN


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._spec: Any
        is_flat = not kwargs and all(type(arg) is torch.Tensor for arg in args)
        self._leaves, self._spec = (list(args), None) if is_flat else _flatten(args, kwargs)
        self.tensors: list[torch.Tensor] = []
        # Each is the same object in every call that has this key.
        self.objects: list[Any] = []
        # By position among the tensors: the caller's, where the step gets a copy.
        self._originals: dict[int, torch.Tensor] = {}
        self._positions: list[int] = []
        self.key = self._spec, *map(self._key_of, range(len(self._leaves)), self._leaves)

    def _key_of(self, position: int, leaf: Any) -> object:
        if (is_plain_tensor(leaf) or is_plain_tensor(leaf, "cpu")) and not leaf.requires_grad:
            self._positions.append(position)
            self.tensors.append(leaf)
            return leaf.dtype, leaf.dim()
        if isinstance(leaf, PLAIN):
            return type(leaf), leaf
        if isinstance(leaf, np.ndarray):
            return leaf.dtype, leaf.shape, leaf.tobytes()
        self.objects.append(leaf)
        return id(leaf)

    def versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors]

    def make_whole(self, written: Collection[int]) -> None:
        """A replay takes whole storages on the device, wherever in a dataset the batch was.

        A copy would miss writes through another name, so what is `written` stays as it is.
        """
        kept = {self.tensors[index].untyped_storage() for index in written}
        for index, tensor in enumerate(self.tensors):
            storage = tensor.untyped_storage()
            if tensor.is_cpu or (storage.nbytes() != tensor.nbytes and storage not in kept):
                self._originals[index] = tensor
                self.tensors[index] = tensor.to("tpu", copy=True)

    def write_back(self, written: Collection[int]) -> None:
        for index, original in self._originals.items():
            if index in written:
                original.copy_(self.tensors[index])

    def call(self, function: Any) -> tuple[Any, bool]:
        """The result, and whether the function has changed a container among the arguments."""
        args, kwargs, leaves = self._args, self._kwargs, self._leaves.copy()
        if self._originals:
            for position, tensor in zip(self._positions, self.tensors, strict=True):
                leaves[position] = tensor
            args, kwargs = self._rebuilt(leaves)
        result = function(*args, **kwargs)
        if self._spec is None:
            return result, False
        after, spec = _flatten(args, kwargs)
        has_changed = spec != self._spec or any(
            a is not b for a, b in zip(after, leaves, strict=True)
        )
        if has_changed and self._originals:
            for own, given in zip(
                (*self._args, *self._kwargs.values()), (*args, *kwargs.values()), strict=True
            ):
                _replace_contents(own, given)
        return result, has_changed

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
