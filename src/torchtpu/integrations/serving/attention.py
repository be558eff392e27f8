"""Takes the place of a model's attention while the model runs on our pool."""

import functools
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface
from transformers.generation.continuous_batching.cache import HookedDummyCache

from torchtpu.native.own_ops import paged_attention
from torchtpu.shapes import policy

# A cache's `update` adds this to the keywords that the layer passes on to its attention.
KEYWORD = "tpu_attention"
_REPLACED = ("sdpa", "paged|eager")


class Layout(NamedTuple):
    """Where one batch's tokens are, in the first layer."""

    slots: torch.Tensor
    table: torch.Tensor
    boundaries: torch.Tensor
    lengths: torch.Tensor


def attend(
    pages: torch.Tensor,
    dtype: torch.dtype,
    layout: Layout,
    window: int | None,
    original: Any,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    """The pool may have more heads than the model, and wider ones. Those hold zeros."""
    heads, width = query.size(1), query.size(3)
    more_heads, more_width = pages.size(2) // 2 - key.size(1), pages.size(3) - width

    def fitted(x: torch.Tensor) -> torch.Tensor:
        more = 0, more_width, 0, more_heads * x.size(1) // key.size(1)
        x = x[0].transpose(0, 1).to(dtype)
        return torch.nn.functional.pad(x, more) if any(more) else x

    rows = torch.stack([fitted(key), fitted(value)], 2).flatten(1, 2)
    with policy.exact_shapes():
        pages.flatten(0, 1).index_copy_(0, layout.slots, rows.view(pages.dtype))
    queries, sinks = fitted(query), getattr(module, "sinks", None)
    if sinks is not None:
        sinks = torch.nn.functional.pad(sinks, (0, queries.size(1) - heads))
    scale = width**-0.5 if scaling is None else scaling
    left = window and window - 1
    output, _ = paged_attention()(queries, pages, *layout[1:], scale, left, 0, softcap, sinks)
    return output[None, :, :heads, :width].to(query.dtype), None


@functools.cache
def _register() -> None:
    def attention(original: Any, *args: Any, **kwargs: Any) -> Any:
        own = kwargs.pop(KEYWORD, None)
        return own(original, *args, **kwargs) if own else original(*args, **kwargs)

    for name in _REPLACED:
        AttentionInterface.register(name, functools.partial(attention, AttentionInterface()[name]))


class _Trial(HookedDummyCache):
    def __init__(self) -> None:
        super().__init__()
        self.plain_layers: list[int] = []

    def update(self, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
        def note(original: Any, *args: Any, **options: Any) -> Any:
            is_biased = options.get("position_bias") is not None
            if args[2] is key_states and args[3] is value_states and not is_biased:
                self.plain_layers.append(layer_idx)
            return original(*args, **options)

        kwargs[KEYWORD] = note
        return super().update(key_states, value_states, layer_idx, kwargs)


@torch.no_grad()
def tried_on(model: Any, tokens: int) -> tuple[Any, bool]:
    """What each layer caches. And whether each attends once to just that, with the same shapes."""
    _register()
    ids, trial = torch.zeros(1, tokens, dtype=torch.long, device=model.device), _Trial()
    positions = torch.arange(tokens, device=model.device)[None]
    model(input_ids=ids, position_ids=positions, attention_mask=None, cache=trial)
    shapes = {each for layer in trial.hooked.values() for each in layer}
    layers = range(model.config.get_text_config().num_hidden_layers)
    return trial.hooked, trial.plain_layers == [*layers] and len(shapes) == 1
