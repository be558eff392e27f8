"""The paged cache, stored in the shape that a TPU's kernel reads."""

import copy
import functools
import math
from typing import Any

import torch
from transformers.generation.continuous_batching import cache as caches

from torchtpu.integrations.serving import attention
from torchtpu.ops.attention import ragged
from torchtpu.runtime.platform import platform
from torchtpu.shapes import policy

# A batch's activations, as float32 copies of its hidden states and of its logits.
_HIDDEN_STATES, _LOGITS = 32, 12
_UNUSED_BLOCKS = 2


class Pool(caches.PagedAttentionCache):
    """Layers with a window keep all their tokens too, so that one table serves all layers."""

    max_batch_tokens: int
    # What Transformers makes for this cache, in place of its own inputs and outputs.
    batches: type

    def __init__(self, model: Any, batching: Any, row: tuple[int, int]) -> None:
        config = model.config.get_text_config()
        sliding = caches.group_layers_by_attn_type(config).get(caches.SLIDING_ATTENTION, ())
        self._windows = dict.fromkeys(sliding, getattr(config, "sliding_window", None))
        self.layer_count, self.page_size = config.num_hidden_layers, batching.page_size
        uniform = copy.copy(config)
        vars(uniform)["layer_types"] = [caches.FULL_ATTENTION] * self.layer_count
        cached = [(torch.Size([1, row[0], 1, row[1]]), model.dtype, model.device)] * 2
        shapes = dict.fromkeys(range(self.layer_count), cached)
        super().__init__(uniform, batching, torch.device("meta"), shapes, model.dtype)

        (self.allocator,) = self.cache_allocators.values()
        count = self.cache_tensor.nbytes // self.allocator.bytes_per_page
        shape = count, self.page_size, 2 * row[0], row[1]
        # XLA's CPU client copies all of a bfloat16 array to index it.
        as_bits = platform() == "cpu" and self.dtype == torch.bfloat16
        stored = torch.int16 if as_bits else self.dtype
        with policy.exact_shapes():  # A padded pool would be copied by each step.
            self.pages = torch.zeros(shape, dtype=stored, device=model.device)
        self.device, self.cache_tensor = model.device, self.pages.view(-1).view(torch.uint8)
        own_bytes = self.num_sectors * self.bytes_per_sector
        self.allocator.register_cache_tensor(
            self.bytes_per_sector, own_bytes, self.cache_tensor, self.pool
        )

        longest = min(_longest_request(config, batching), self.max_single_request_tokens)
        widest = ragged.MOST_TABLE_ENTRIES // batching.max_requests_per_batch
        self.table_width = max(1, min(math.ceil(longest / self.page_size), widest))
        self.max_single_request_tokens = min(longest, self.table_width * self.page_size)

    def perform_cache_copy(self, copy_src_and_dst: Any) -> None:
        """One block at a time, so that one program serves for all forks."""
        blocks = self.pages.unflatten(0, (-1, self.layer_count))
        with policy.exact_shapes():
            for sources, targets in copy_src_and_dst.values():
                for source, target in zip(sources, targets, strict=True):
                    blocks[target].copy_(blocks[source].clone())

    def warm_up_copies(self) -> None:
        self.perform_cache_copy({"": ([0], [1])})  # No request gets these two.

    def update(self, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
        slots, table, *rest = kwargs["tpu_layout"]
        own = attention.Layout(slots + layer_idx * self.page_size, table + layer_idx, *rest)
        window = self._windows.get(layer_idx)
        kwargs[attention.KEYWORD] = functools.partial(
            attention.attend, self.pages, self.dtype, own, window
        )
        return key_states, value_states


def _longest_request(config: Any, batching: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if positions and not getattr(config, "rope_parameters", None):  # A table, which ends there.
        return int(positions)
    return int(max(positions or 0, batching.max_blocks_per_request * batching.page_size))


def row_of(cached: Any, dtype: torch.dtype) -> tuple[int, int]:
    """The heads and the width of a token's keys in the pool."""
    _, heads, _, width = cached[0][0][0]
    return ragged.kernels_sizes(heads, width, dtype) if platform() == "tpu" else (heads, width)


def blocks_that_fit(model: Any, batching: Any, row: tuple[int, int], available: int) -> int:
    """Rounded down, since the pool's size is part of each program."""
    config = model.config.get_text_config()
    activations = 4 * _HIDDEN_STATES * batching.max_batch_tokens * config.hidden_size
    activations += 4 * _LOGITS * batching.max_requests_per_batch * config.vocab_size
    per_token = 2 * math.prod(row) * model.dtype.itemsize * config.num_hidden_layers
    room = int(available * batching.max_memory_percent) - (
        0 if platform() == "cpu" else activations
    )
    count = room // (per_token * batching.page_size) - _UNUSED_BLOCKS
    if count < 1:
        raise MemoryError(
            f"The {available >> 20} MiB that are free on tpu leave no room for a cache. Raise "
            "max_memory_percent, or lower max_batch_tokens or max_requests_per_batch."
        )
    dropped = max(0, count.bit_length() - 4)
    return int(count >> dropped << dropped)
