"""Builds Transformers' batch processor around our pool and our steps."""

import copy
import functools
import operator
from typing import Any

import torch
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.requests import FutureRequestState

from torchtpu.integrations.serving.batches import Batches
from torchtpu.integrations.serving.pool import Pool


class _Processor(api.ContinuousBatchProcessor):
    inputs_and_outputs: Any
    warms_up: bool

    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        self.inputs_and_outputs.launch(model)

    @torch.no_grad()
    def warmup(self, model: Any) -> None:
        if self.warms_up:
            self.inputs_and_outputs.warm_up(model)


def processor_for(manager: Any, batching: Any, row: tuple[int, int], wishes: Any) -> Any:
    model, pool = manager.model, Pool(manager.model, batching, row)
    pool.batches = Batches
    kind: Any = api.SCHEDULER_MAPPING.get(batching.scheduler_type, api.FIFOScheduler)
    scheduler: Any = kind(pool, batching.safety_margin, batching.max_requests_per_batch)
    words = model.get_input_embeddings().weight.size(0)
    scheduler.add_waiting_request = functools.partial(
        _admit, scheduler.add_waiting_request, words, manager.logit_processor
    )
    in_turns = copy.copy(batching)
    in_turns.use_async_batching = False  # Its own way needs CUDA's streams.
    processor = _Processor(
        cache=pool,
        config=pool.config,
        generation_config=manager.generation_config,
        continuous_batching_config=in_turns,
        logit_processor=manager.logit_processor,
        input_queue=manager.input_queue if manager.is_tp_driver else None,
        cancel_queue=manager.cancel_queue if manager.is_tp_driver else None,
        output_router=manager.output_router,
        background_thread_status=manager.background_thread_status,
        model_device=model.device,
        model_dtype=model.dtype,
        scheduler=scheduler,
        distributed_helper=manager.distributed_helper,
    )
    processor.use_async_batching, processor.warms_up = wishes.overlaps, wishes.is_open_ended
    parts = processor.model_runner, scheduler, manager.output_router
    processor.inputs_and_outputs.connect(*parts, wishes.replays)
    return processor


def _admit(add: Any, words: int, processors: Any, state: Any) -> None:
    """An error here fails this request alone. Within a step, it would fail them all."""
    ids = [*map(operator.index, state.initial_tokens)]
    if not ids:
        raise ValueError("The prompt is empty. Give it at least one token.")
    if min(ids) < 0 or max(ids) >= words:
        raise ValueError(
            f"The prompt has a token id outside 0 to {words - 1}. Use this model's tokenizer."
        )
    if state.max_new_tokens is not None:
        operator.index(state.max_new_tokens)
    settings = torch.zeros(processors.tensors_required, 1, dtype=torch.int32)
    processors.prepare_tensor_args([FutureRequestState(state, True, {}, 1)], settings)
    add(state)
