"""How Transformers' layers reach their part of a cache."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

from torchtpu import device
from torchtpu.integrations.patching import around

_NUMBER_OF_A_SUBMODULE = re.compile(r"\._modules\['\w+'\]\.layer_idx$")


def look_up_before_compiled_layers(layers: Any) -> None:
    """A layer finds its part by its number, and Dynamo would trace it once for each number.
    With the part looked up before the compiled code starts, that never reads the number."""

    @around(layers.GradientCheckpointingLayer, "compile")
    def _(original: Any, self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        self._compiled_call_impl = functools.partial(_call, self._compiled_call_impl, self)


def _call(compiled: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A capture shares its layers by itself, and would take the attribute for a change of state.
    if torch.compiler.is_compiling() or device.is_current_stream_capturing():
        return compiled(*args, **kwargs)
    cache = next((x for x in (*args, *kwargs.values()) if hasattr(type(x), "_running_layer")), None)
    if cache is None:
        return compiled(*args, **kwargs)
    numbers = {vars(module).get("layer_idx") for module in layer.modules()} - {None}
    if len(numbers) != 1:
        return compiled(*args, **kwargs)
    parts = dict(enumerate(getattr(cache, "layers", ())))
    cache._running_layer = parts.get(numbers.pop())
    try:
        return compiled(*args, **kwargs)
    finally:
        del cache._running_layer


# It stays outside the graph even if the layer is also given to `torch.compile`, as Accelerate does.
eval_frame.set_code_exec_strategy(
    _call.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT),
)


def update_caches(caches: Any) -> None:
    """Those that are offloaded, and those that a compiled layer is using."""
    caches.Cache._running_layer = None

    @around(caches.Cache, "update")
    def _(
        original: Any,
        self: Any,
        key_states: Any,
        value_states: Any,
        layer_idx: int,
        *rest: Any,
        **options: Any,
    ) -> Any:
        given = self, key_states, value_states, layer_idx, *rest
        if self.offloading and key_states.device.type == "tpu":
            return _update_offloaded(
                self, layer_idx, functools.partial(original, *given, **options)
            )
        is_own_number = False
        if torch.compiler.is_dynamo_compiling() and key_states.device.type == "tpu":
            comptime(_note_whose_number)
        if is_own_number and self._running_layer is not None:
            return self._running_layer.update(key_states, value_states, *rest, **options)
        return original(*given, **options)


def _note_whose_number(context: Any) -> None:
    """Asks where the number came from. To look at its value would make Dynamo guard that."""
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    source = variables["layer_idx"].source
    is_own = bool(source and _NUMBER_OF_A_SUBMODULE.search(source.name))
    variables["is_own_number"] = ConstantVariable.create(is_own)


def _update_offloaded(cache: Any, layer_idx: int, update: Callable[[], Any]) -> Any:
    """An offloaded cache waits for CUDA's streams. Ours run in order."""
    if layer_idx < len(cache.layers):
        cache.layers[layer_idx].prefetch()
    cache.offloading = False
    try:
        states = update()
    finally:
        cache.offloading = True
    cache.offload(layer_idx, cache.only_non_sliding)
    return states
