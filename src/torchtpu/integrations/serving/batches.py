"""Takes the scheduler's batches to the device, and their tokens back."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm  # type: ignore[import-untyped]
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID

from torchtpu.integrations.serving import steps
from torchtpu.integrations.serving.pool import Pool
from torchtpu.runtime import environment
from torchtpu.shapes import policy


class _Launched(NamedTuple):
    scheduled: Sequence[Any]
    # On the host, where they may still be on their way.
    results: torch.Tensor


class Batches:
    """It stands where Transformers' `ContinuousBatchingIOs` would."""

    compute_stream = None

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._launched: collections.deque[_Launched] = collections.deque()
        # By request, and by how far it had come: its token's row in the last step's results.
        self._rows: dict[tuple[int, int], int] = {}

    def connect(self, runner: Any, scheduler: Any, router: Any, replays: bool) -> None:
        self._runner, self._scheduler, self._router = runner, scheduler, router
        self._replays = replays
        rows = steps.rounded_up(runner.cb_config.max_requests_per_batch)
        with policy.exact_shapes():
            self._results = torch.zeros(2, rows, dtype=torch.int32, device=self._pool.device)
        self._steps: dict[int, steps.Step] = {}

    def _step_for(self, tokens: int) -> steps.Step:
        size = next(size for size in steps.buckets(self._pool.max_batch_tokens) if size >= tokens)
        if size not in self._steps:
            self._steps[size] = steps.Step(
                size, self._pool, self._runner, self._results, self._replays
            )
        return self._steps[size]

    def warm_up(self, model: Any) -> None:
        """All compiles are under way before the first is waited for."""
        every = [*map(self._step_for, steps.buckets(self._pool.max_batch_tokens))]
        is_hidden = not environment.shows_progress()
        with tqdm(total=2 * len(every), desc="torchtpu: warming up", disable=is_hidden) as line:
            for step in every:
                step.capture(model)
                line.update()
            for step in every:
                step.describe([], [])
                step.launch(model).cpu()
                line.update()
        self._pool.warm_up_copies()

    def prepare_batch_tensors(self, requests_in_batch: Sequence[Any], **_: Any) -> None:
        # Only those that get a token have settings for sampling, which are in the first rows.
        scheduled = sorted(requests_in_batch, key=lambda each: not each.has_new_token)
        tokens = sum(each.query_length for each in scheduled)
        self._next = scheduled, self._step_for(max(tokens, len(scheduled)))
        self._next[1].describe(scheduled, [self._rows.get(_key(each), -1) for each in scheduled])
        self._rows = {}
        for row, each in enumerate(scheduled):
            each.state.position_offset += each.query_length
            if each.has_new_token:
                self._rows[_key(each)], each.state.tokens_to_process = row, [TMP_TOKEN_ID]

    def launch(self, model: Any) -> None:
        scheduled, step = self._next
        self._launched.append(_Launched(scheduled, step.launch(model).to("cpu", non_blocking=True)))

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        """Of the oldest step. A request may have ended since it was scheduled, or be cancelled."""
        scheduled, results = self._launched.popleft()
        tokens, logarithms = results[0].tolist(), results[1].view(torch.float32).tolist()
        rows = []
        for row, each in enumerate(scheduled):
            if self._scheduler.active_requests.get(each.state.request_id) is not each.state:
                continue
            if tokens[row] == steps.NO_TOKEN and each.query_length:
                self._fail(each.state)
            else:
                rows.append(row)
        kept = [logarithms[row] for row in rows] if self._runner.return_logprobs else None
        return [scheduled[row] for row in rows], [tokens[row] for row in rows], kept

    def _fail(self, state: Any) -> None:
        error = FloatingPointError(
            "The scores for this request's next token are NaN or infinite. Check its sampling "
            "settings, and the model's weights and dtype."
        )
        scheduler = self._scheduler
        scheduler.finish_request(state.request_id)
        scheduler.block_new_requests = False
        scheduler._requests_to_fork = [x for x in scheduler._requests_to_fork if x is not state]
        children = (state.fork(f"{state.request_id}__child#{n}") for n in range(state.num_children))
        for each in (state, *children):
            self._router.fail_and_deliver(each, error)

    def reset(self) -> None:
        self._launched.clear()
        self._rows = {}

    def clear_graphs(self) -> None:
        """A replay finds the pool wherever it is."""


def _key(scheduled: Any) -> tuple[int, int]:
    return id(scheduled.state), scheduled.state.position_offset
