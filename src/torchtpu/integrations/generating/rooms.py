"""Gives a cache fixed shapes while it is decoded, and then gives it back as it would have been."""

import dataclasses
import functools
from typing import Any

import torch
from transformers import cache_utils as caches

from torchtpu.shapes.buckets import bucket
from torchtpu.shapes.repadding import repad

# Each length costs a recording and a compile, so short ones double.
_SHORTEST, _LONGEST_DOUBLED = 128, 1024
# A window's tokens move back to the start of their room at most this often.
_SLACK = 64
_GROWING = (
    caches.DynamicLayer,
    caches.DynamicSlidingWindowLayer,
    caches.LinearAttentionAndFullAttentionLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer,
)
_STATIC = (
    caches.StaticLayer,
    caches.StaticSlidingWindowLayer,
    caches.LinearAttentionAndStaticFullAttentionLayer,
    caches.LinearAttentionAndStaticSlidingWindowAttentionLayer,
)
_WITHOUT_KEYS = (caches.LinearAttentionLayer, caches.DummyLayer)
_COUNTERS = ("cumulative_length", "cumulative_length_int")


@dataclasses.dataclass
class Progress:
    """All layers share one. Within a step its numbers are tensors, since they vary."""

    length: Any
    # By the number of tokens that a sliding layer keeps: the position of the first in its room.
    firsts: dict[int, Any]


class Room(caches.CacheLayerMixin):
    """Comes before a layer's own class."""

    is_compileable = True
    progress: Progress
    keys: torch.Tensor
    values: torch.Tensor
    # How many tokens it keeps, or 0 for all. And how many the present step has added.
    kept: int
    added: int

    @property
    def first(self) -> Any:
        return self.progress.firsts.get(self.kept, 0)

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> Any:
        count, start = key_states.size(2), self.get_seq_length() - self.first
        places = torch.arange(count, device=key_states.device) + start
        self.added += count
        for room, new in ((self.keys, key_states), (self.values, value_states)):
            room.index_copy_(2, places, new.to(room.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.progress.length + self.added if self.added else self.progress.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.keys.size(2), self.first

    def get_max_length(self) -> int:
        """A model may pad its mask to this."""
        return super().get_max_length() if self.kept else self.keys.size(2)  # type: ignore[safe-super]


@functools.cache
def _with_room(kind: type) -> type:
    return type(kind.__name__, (Room, kind), {"_layer_type": None})


class Rooms:
    def __init__(self, cache: Any) -> None:
        self._whole = cache
        self.progress = Progress(0, {})
        # Each is the number of tokens that some layer keeps, and the size of its room.
        self.sizes = frozenset[tuple[int, int]]()
        # For each layer that has a room: its counters, which would change in each step.
        self._counters: dict[int, dict[str, Any]] = {}

    @property
    def _cache(self) -> Any:
        return getattr(self._whole, "self_attention_cache", self._whole)

    @property
    def are_possible(self) -> bool:
        cache = self._cache
        if type(cache) not in (caches.DynamicCache, caches.StaticCache) or cache.offloading:
            return False
        layers = [each for each in cache.layers if type(each) not in _WITHOUT_KEYS]
        return (
            not any(getattr(each, "record_past", False) for each in cache.layers)
            and all(type(each) in _GROWING + _STATIC and each.is_initialized for each in layers)
            and all(each.keys.dim() == each.values.dim() == 4 for each in layers)
            and len({each.get_seq_length() for each in layers if type(each) in _GROWING}) <= 1
        )

    @property
    def can_repeat_a_step(self) -> bool:
        """Keys go to the same places again, but a recurrent state would move on twice."""
        layers = self._cache.layers
        return not any(isinstance(x, caches.LinearAttentionCacheLayerMixin) for x in layers)

    def make(self) -> None:
        own = [(n, x) for n, x in enumerate(self._cache.layers) if type(x) not in _WITHOUT_KEYS]
        length = self.progress.length = int(own[0][1].get_seq_length()) if own else 0
        for number, layer in own:
            kept, size = _kept_by(layer), _size_for(layer, length)
            self.sizes |= {(kept, size)}
            if kept:
                self.progress.firsts[kept] = max(0, length - kept)
            layer.keys, layer.values = (_resized(x, size) for x in (layer.keys, layer.values))
            layer.__class__, state = _with_room(layer.__class__), vars(layer)
            self._counters[number] = {name: state.pop(name) for name in _COUNTERS if name in state}
            state.update(progress=self.progress, kept=kept, added=0)

    @property
    def are_full(self) -> bool:
        progress = self.progress
        return any(
            progress.length - progress.firsts.get(kept, 0) >= size for kept, size in self.sizes
        )

    def give_back(self) -> None:
        for number, counters in self._counters.items():
            layer = self._cache.layers[number]
            length = layer.get_seq_length()
            end = length - layer.first
            start = max(0, end - layer.kept) if layer.kept else 0
            layer.__class__ = type(layer).__bases__[1]
            del layer.progress, layer.kept, layer.added
            is_static = type(layer) in _STATIC
            if not is_static or layer.keys.size(2) != layer.max_cache_len or start:
                states = (x[:, :, start:end] for x in (layer.keys, layer.values))
                layer.keys, layer.values = (
                    _resized(x, layer.max_cache_len) if is_static else x for x in states
                )
            for name, old in counters.items():
                setattr(layer, name, old.fill_(end - start) if torch.is_tensor(old) else length)
        self._counters.clear()


def _kept_by(layer: Any) -> int:
    if not layer.is_sliding:
        return 0
    return int(layer.max_cache_len if type(layer) in _STATIC else layer.sliding_window - 1)


def _size_for(layer: Any, length: int) -> int:
    kept = _kept_by(layer)
    if type(layer) in _STATIC:
        return int(layer.max_cache_len + (_SLACK if kept and not layer.is_croppable else 0))
    needed = min(length + 1, kept + _SLACK) if kept else length + 1
    if needed > _LONGEST_DOUBLED:
        return bucket(needed)
    return max(_SHORTEST, 1 << (needed - 1).bit_length())


def _resized(states: torch.Tensor, size: int) -> torch.Tensor:
    if states.size(2) != size:
        places = torch.arange(states.size(2), device=states.device)
        room = states.new_zeros(*states.shape[:2], size, states.size(3))
        states = room.index_copy_(2, places, states)
    repad(states, {2: 0})  # Or the step's programs would depend on the prompt's length.
    return states
