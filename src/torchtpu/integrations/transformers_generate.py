"""Decides whether a call of Transformers' `generate` has its decoding steps replayed."""

from typing import Any

import torch

from torchtpu import device
from torchtpu.integrations.patching import around
from torchtpu.runtime import events
from torchtpu.shapes import policy
from torchtpu.shapes.buckets import bucket

# Its hooks do nothing unless the call asks for outputs, and a recording sees that.
_OWN_HOOKS = "transformers.utils.output_capturing"


def replay_decoding(generation: Any) -> None:
    """Its own way to skip Python is Dynamo, which is slow to start and needs a static cache."""

    def decode(original: Any, model: Any, *args: Any, **options: Any) -> Any:
        config, cache = options.get("generation_config"), options.get("cache")
        if not (config and cache is not None and _is_wanted(model, config, cache)):
            return original(model, *args, **options)
        if reason := _obstacle(model, config, options):
            events.note(events.Kind.NO_REPLAY, "of generate's step", reason)
            return original(model, *args, **options)
        from torchtpu.integrations.generating.decoding import Decoding

        compiles = config.num_beams == 1 and model._valid_auto_compile_criteria(options, config)

        def plain_call(**inputs: Any) -> Any:
            return (model.get_compiled_call(None) if compiles else model)(**inputs)

        decoding = Decoding(model, cache, plain_call)
        try:
            return original(decoding, *args, **options)
        finally:
            decoding.finish()

    for loop in ("_sample", "_beam_search"):
        around(generation.GenerationMixin, loop)(decode)


def _is_wanted(model: Any, config: Any, cache: Any) -> bool:
    if (
        model.device.type != "tpu"
        or torch.compiler.is_compiling()
        or device.is_current_stream_capturing()
    ):
        return False
    if config.disable_compile or config.compile_config or getattr(cache, "_is_user_defined", False):
        return False
    modes = {None: ["fused"], "static": ["fused", "strict"]}
    return device.get_eager_mode() in modes.get(config.cache_implementation, ())


def _obstacle(model: Any, config: Any, options: dict[str, Any]) -> str | None:
    if not model._can_compile_fullgraph or hasattr(model, "_reorder_cache"):
        return "the model does not allow a static cache"
    if config.output_attentions or config.is_assistant or options.get("synced_gpus"):
        return "it is asked for attention weights, assists another model, or waits for other ranks"
    base = torch.nn.modules.module
    hooks = [*base._global_forward_hooks.values(), *base._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
            return "the model is compiled"
    if any(getattr(hook, "__module__", None) != _OWN_HOOKS for hook in hooks):
        return "the model has hooks, which would see a cache and masks of other shapes"
    return None


def round_static_caches(generation: Any) -> None:
    """A compiled or replayed step is specific to its cache's length."""

    @around(generation.GenerationMixin, "_prepare_static_cache")
    def _(
        original: Any,
        self: Any,
        cache_implementation: str,
        batch_size: int,
        max_cache_len: int,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if self.device.type == "tpu" and policy.setting() is not policy.Setting.OFF:
            max_cache_len = bucket(max_cache_len)
        return original(self, cache_implementation, batch_size, max_cache_len, *rest, **options)


def read_once_for_each_token(generation: Any) -> None:
    """With a streamer it reads the tokens, and then launches more to learn whether to stop."""

    @around(generation.StopCheck, "__call__")
    def _(original: Any, self: Any, unfinished: Any, tokens: Any, length: int) -> bool:
        if self.streamer is not None and tokens.device.type == "tpu" and tokens.dim() == 1:
            unfinished, tokens = torch.stack([unfinished, tokens]).cpu()
        return bool(original(self, unfinished, tokens, length))
