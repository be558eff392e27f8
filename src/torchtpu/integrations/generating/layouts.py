"""Takes a call's inputs and its cache apart into tensors and all else, and puts them together."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from transformers import cache_utils as caches
from transformers.utils import ModelOutput

from torchtpu.capture.natives import PLAIN
from torchtpu.integrations.generating.rooms import Progress

_WITH_ATTRIBUTES = (
    caches.Cache,
    caches.CacheLayerMixin,
    caches.LinearAttentionCacheLayerMixin,
    caches.DummyLayer,
)


class Unknown(Exception):
    """Nothing says whether it is the same in the next call."""


def layout_of(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    """Appends its tensors. Whatever is not a tuple stands for itself."""
    kind: Any = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        tensors.append(value)
        return (torch.Tensor,)
    if kind is Progress:
        return (Progress,)
    if kind is list or kind is tuple:
        return kind, None, *[layout_of(each, tensors) for each in value]
    if isinstance(value, (*PLAIN, type)):
        return value
    if kind is not dict and not isinstance(value, (ModelOutput, *_WITH_ATTRIBUTES)):
        raise Unknown(f"it is given a {kind.__name__}")
    items = value if isinstance(value, dict) else vars(value)
    return kind, (*items,), *[layout_of(each, tensors) for each in items.values()]


def built(layout: Any, tensors: Iterator[torch.Tensor], progress: Progress) -> Any:
    if type(layout) is not tuple:
        return layout
    if len(layout) == 1:
        return progress if layout[0] is Progress else next(tensors)
    kind, names = layout[:2]
    parts = [built(each, tensors, progress) for each in layout[2:]]
    if names is None:
        return kind(parts)
    items = dict(zip(names, parts, strict=True))
    if issubclass(kind, dict):
        return items if kind is dict else kind(**items)
    made = object.__new__(kind)
    vars(made).update(items)
    return made
