"""Lets an eager call's results take the memory of its donated arguments.

The kernel writes those results over the arguments, whose storages then hand their buffers on.
In a graph or a capture there is no need, since XLA sees what is no longer read.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torchtpu.native import core
from torchtpu.pallas.calling import wrap


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Order:
    structure: Any
    # For each donated argument, the result that takes its place, if one has its type.
    heirs: tuple[int | None, ...]


def is_possible(args: Sequence[Any], kwargs: Any, donated: Sequence[int]) -> bool:
    """Each must be all of a storage that neither another argument nor a backward pass reads."""
    tensors = [*filter(torch.is_tensor, jax.tree.leaves((args, kwargs)))]
    if core().is_capturing() or any(x.requires_grad or x.device.type != "tpu" for x in tensors):
        return False

    def is_alone(x: Any) -> bool:
        storage = x.untyped_storage()
        is_whole = x.is_contiguous() and x.nbytes == storage.nbytes()
        return is_whole and sum(each.untyped_storage() is storage for each in tensors) == 1

    return all(
        at < len(args) and torch.is_tensor(args[at]) and is_alone(args[at]) for at in donated
    )


def wrap_donating(name: str, function: Callable[..., Any], donated: Sequence[int]) -> Any:
    def heirs_first(*args: Any, **kwargs: Any) -> Any:
        results, structure = jax.tree.flatten(function(*args, **kwargs))
        others, heirs, written = dict(enumerate(results)), [], []
        for x in map(args.__getitem__, donated):
            alike = (at for at, y in others.items() if (y.shape, y.dtype) == (x.shape, x.dtype))
            heirs.append(heir := next(alike, None))
            written.append(x if heir is None else others.pop(heir))
        return written, others, _Order(structure, (*heirs,))

    kernel = wrap(heirs_first, donated, None, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        written, results, order = kernel(*args, **kwargs)
        for x, heir in zip(written, order.heirs, strict=True):
            if heir is not None:
                results[heir] = x.clone()  # It shares the buffer.
                message = f"This tensor was donated to {name}. Use the result, or donate a clone."
                core().give_up(x, RuntimeError(message))
        return jax.tree.unflatten(order.structure, [results[at] for at in sorted(results)])

    return call
