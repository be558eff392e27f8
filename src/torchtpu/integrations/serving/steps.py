"""One step of the model for a batch that is padded to a bucket, as one replay."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchtpu import device
from torchtpu.integrations.serving.attention import Layout
from torchtpu.integrations.serving.pool import Pool
from torchtpu.runtime import events

# In the place of a token whose scores are not numbers.
NO_TOKEN = -1
_FEWEST_TOKENS = 8


def rounded_up(count: int) -> int:
    return max(_FEWEST_TOKENS, 1 << (count - 1).bit_length())


def buckets(most_tokens: int) -> list[int]:
    powers = (_FEWEST_TOKENS << shift for shift in itertools.count())
    return [*itertools.takewhile(lambda size: size < most_tokens, powers), most_tokens]


class Step:
    """All that it is told goes to the device as one array."""

    def __init__(
        self, size: int, pool: Pool, runner: Any, results: torch.Tensor, replays: bool
    ) -> None:
        """`results` has the tokens that the last step chose, above their log-probabilities."""
        self._pool, self._runner, self._results = pool, runner, results
        rows, processors = min(size, results.size(1)), runner.logit_processor
        self._shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("ids", "sources", "positions", "slots"), (size,)),
            **dict.fromkeys(("lengths", "last_tokens"), (rows,)),
            "boundaries": (rows + 1,),
            "table": (rows, pool.table_width),
            "settings": (processors.tensors_required, rows),
        }
        self._blank = torch.zeros(sum(map(math.prod, self._shapes.values())), dtype=torch.int32)
        parts = self._parts(self._blank)
        parts["sources"].fill_(-1)
        parts["slots"].fill_(pool.allocator.write_trash_index // 2)
        processors.fill_defaults(parts["settings"])
        self._given = self._blank.clone()
        self._fields = {name: x.numpy() for name, x in self._parts(self._given).items()}
        self._graph: torch.accelerator.Graph | None = None
        self._may_capture = replays

    def _parts(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = flat.split([*map(math.prod, self._shapes.values())])
        pairs = zip(self._shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in pairs}

    def describe(self, scheduled: Sequence[Any], sources: Sequence[int]) -> None:
        """A source is the row of the last step's results that has a request's one token, or -1."""
        self._given.copy_(self._blank)
        fields, pool, start = self._fields, self._pool, 0
        for row, (each, source) in enumerate(zip(scheduled, sources, strict=True)):
            state, own = each.state, slice(start, start := start + each.query_length)
            blocks = pool.allocator.block_table.get(state.request_id, ())
            pages = fields["table"][row, : len(blocks)]
            pages[:] = blocks
            pages *= pool.layer_count
            positions = np.arange(state.position_offset, state.position_offset + each.query_length)
            page, place = np.divmod(positions, pool.page_size)
            fields["ids"][own], fields["sources"][own] = state.tokens_to_process, source
            fields["positions"][own], fields["slots"][own] = (
                positions,
                pages[page] * pool.page_size + place,
            )
            fields["lengths"][row] = state.position_offset + each.query_length
            fields["boundaries"][row + 1], fields["last_tokens"][row] = start, max(start - 1, 0)
        fields["boundaries"][len(scheduled) + 1 :] = start
        if fields["settings"].size:
            settings = torch.from_numpy(fields["settings"])
            self._runner.logit_processor.prepare_tensor_args(scheduled, settings)

    def capture(self, model: Any) -> None:
        """Starts the compile too."""
        if not self._may_capture or device.get_eager_mode() == "debug":
            return
        self._may_capture, graph = False, torch.accelerator.Graph()
        try:
            with graph:
                self._chosen = self._compute(model)
            self._graph = graph
        except RuntimeError as error:  # If the fault is not the capture's, the step meets it again.
            events.note(events.Kind.NO_REPLAY, "of a batch", str(error))

    def launch(self, model: Any) -> torch.Tensor:
        """Gives a copy of the results, so that the next step may overwrite them at once."""
        self.capture(model)
        if not self._graph or device.get_eager_mode() == "debug":
            return self._compute(model)
        self._graph.replay()
        return self._chosen

    def _compute(self, model: Any) -> torch.Tensor:
        given, runner = self._parts(self._given.to(self._pool.device)), self._runner
        chosen = self._results[0, given["sources"].clamp(min=0)].clamp(min=0)
        ids = torch.where(given["sources"] < 0, given["ids"], chosen)
        last = given["last_tokens"]
        kept = {"logits_to_keep": last} if runner.supports_logits_to_keep(model) else {}
        layout = Layout(
            given["slots"].long(), given["table"], given["boundaries"], given["lengths"]
        )
        inputs = {"input_ids": ids[None], "position_ids": given["positions"][None], **kept}
        logits = model(**inputs, cache=self._pool, use_cache=False, tpu_layout=layout).logits[0]
        logits = (logits if kept else logits[last]).float()
        scores = runner.logit_processor(ids[last], logits, given["settings"])
        is_sound = logits.amax(-1).isfinite() & scores.amax(-1).isfinite()
        runner._sample(torch.where(is_sound[:, None], scores, 0)[None], self._results)
        self._results[0, : len(last)].masked_fill_(~is_sound, NO_TOKEN)
        return self._results.clone()
