"""Control over the padding that keeps varying shapes from recompiling."""

import operator
import weakref

import torch

from torchtpu.native import core
from torchtpu.padding.buckets import bucket
from torchtpu.runtime import marks

_is_enabled = True


class set_dynamic_shapes:
    """Turn padding on or off for the whole process. As a context manager, it switches back."""

    def __init__(self, enabled: bool) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"set_dynamic_shapes takes True or False, but got {enabled!r}.")
        self._previous = _is_enabled
        _switch(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self._previous)


def has_dynamic_shapes() -> bool:
    return _is_enabled


def _switch(enabled: bool) -> None:
    global _is_enabled
    core().set_pads(enabled)
    _is_enabled = enabled


def mark_dynamic(tensor: torch.Tensor, dim: int, max: int | None = None) -> torch.Tensor:
    """Pad a dimension now, to `max` or else to its bucket, and return the same tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "tpu":
        found = tensor.device if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ValueError(
            f'mark_dynamic needs a tpu tensor, but got {found}. Call .to("tpu") first.'
        )
    size = tensor.size(dim)
    dim %= tensor.dim()
    is_batch = dim == 0 and tensor.dim() > 1
    bound = bucket(size, is_batch) if max is None else operator.index(max)
    if size > bound:
        raise ValueError(
            f"mark_dynamic: dimension {dim} has size {size}, which is above max={max}. "
            "Raise max, or leave it out."
        )
    if _is_enabled:
        from torchtpu.eager.repadding import repad  # Imports JAX.

        repad(tensor, {dim: bound})
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
        marks.add(owner := object(), {size: bound})
        weakref.finalize(tensor, marks.remove, owner).atexit = False
    return tensor
