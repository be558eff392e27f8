"""Transformers' continuous batching, which `generate_batch` and `transformers serve` use."""

import contextvars
import copy
import dataclasses
import math
from typing import Any

import torch

from torchtpu import device
from torchtpu.integrations.patching import around
from torchtpu.runtime import events
from torchtpu.runtime.platform import platform

# A chip's matrix unit is busy with this many tokens, and each doubling is one more set of programs.
_BATCH_TOKENS, _BATCH_REQUESTS = 1024, 128
# The CPU stand-in's memory is the host's, which everything else needs too.
_SHARE_OF_THE_HOST = 1 / 16
# The scheduler keeps some of the pool free.
_ROOM_TO_SPARE = 1.25

_sizes_for_us = contextvars.ContextVar("sizes_for_us", default=False)


class _Paged(dict[int, Any]):
    """What each layer caches, for a model that can use our pool."""


@dataclasses.dataclass
class _Wishes:
    """What the caller asked for, before Transformers overruled it for lack of CUDA."""

    replays: bool
    overlaps: bool
    hints: Any

    @property
    def is_open_ended(self) -> bool:
        """Otherwise all requests are known, and a warm-up would compile what they never use."""
        return not (self.hints and self.hints.num_requests)

    def most_blocks(self, page_size: int) -> float:
        if self.is_open_ended or not self.hints.max_generated_length:
            return math.inf
        each = math.ceil(
            (self.hints.max_prompt_length + self.hints.max_generated_length + 1) / page_size
        )
        return int(2 ** math.ceil(math.log2(each * self.hints.num_requests * _ROOM_TO_SPARE)))


def run_our_steps(batching: Any) -> None:
    """Block tables, replays and overlap are otherwise for CUDA alone."""
    manager = batching.ContinuousBatchingManager

    @around(manager, "__init__")
    def _start(
        original: Any,
        self: Any,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any = None,
    ) -> None:
        given = continuous_batching_config
        if model.device.type != "tpu":
            original(self, model, generation_config, given, workload_hints)
            return
        own = copy.copy(given)
        own.max_batch_tokens, own.use_cuda_graph = given.max_batch_tokens or _BATCH_TOKENS, False
        original(self, model, generation_config, own, workload_hints)
        if given.max_requests_per_batch is None:
            resolved = self.continuous_batching_config
            resolved.max_requests_per_batch = min(resolved.max_requests_per_batch, _BATCH_REQUESTS)
        replays = given.use_cuda_graph not in (False, (False, False))
        self._on_tpu = _Wishes(replays, given.use_async_batching is not False, workload_hints)

    @around(batching, "hook_cached_tensor_meta")
    def _try(original: Any, model: Any, num_tokens: int) -> Any:
        if model.device.type != "tpu":
            return original(model, num_tokens)
        from torchtpu.integrations.serving import attention  # Imports JAX.

        cached, is_plain = attention.tried_on(model, num_tokens)
        if not is_plain:
            reason = "the model's layers do not simply attend to what they cache"
            events.note(events.Kind.NO_REPLAY, "of a batch", reason)
        return _Paged(cached) if is_plain else cached

    @around(manager, "_run_probe_and_infer_num_sectors")
    def _size(original: Any, self: Any, cached: Any) -> int:
        if not isinstance(cached, _Paged):
            context = contextvars.copy_context()
            context.run(_sizes_for_us.set, self.model.device.type == "tpu")
            return int(context.run(original, self, cached))
        from torchtpu.integrations.serving import pool

        config, row = self.continuous_batching_config, pool.row_of(cached, self.model.dtype)
        fitting = pool.blocks_that_fit(self.model, config, row, _available_bytes())
        return int(min(fitting, self._on_tpu.most_blocks(config.page_size)))

    @around(batching, "get_device_and_memory_breakdown")
    def _memory(original: Any) -> Any:
        """It asks without naming a device, and would get the host's."""
        return (
            (torch.device("tpu"), _available_bytes(), 0, 0) if _sizes_for_us.get() else original()
        )

    @around(manager, "_build_cache_and_batch_processor")
    def _build(original: Any, self: Any, cached: Any, config: Any) -> Any:
        if not isinstance(cached, _Paged):
            return original(self, cached, config)
        from torchtpu.integrations.serving import pool, processor

        return processor.processor_for(
            self, config, pool.row_of(cached, self.model.dtype), self._on_tpu
        )

    batching.ContinuousBatchingIOs = _or_ours(batching.ContinuousBatchingIOs)


def _or_ours(theirs: Any) -> Any:
    def make(cache: Any, **options: Any) -> Any:
        return cache.batches(cache) if hasattr(cache, "batches") else theirs(cache, **options)

    return make


def _available_bytes() -> int:
    device.synchronize()
    free, total = device.mem_get_info()
    return min(int(total * _SHARE_OF_THE_HOST), free // 2) if platform() == "cpu" else free
