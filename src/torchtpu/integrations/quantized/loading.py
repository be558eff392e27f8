"""What the bridges to Transformers' quantizers share."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtpu.integrations.patching import around
from torchtpu.integrations.quantized.matrices import Packed

# From a module and the name of a weight that it had.
Reader = Callable[[Any, str], Packed]


def take_over(replacement: Any, suits: Callable[[Any], bool] = lambda _: True) -> None:
    """A quantizer of its base class becomes one of this class, if the model goes to the device."""

    @around(replacement.__base__, "validate_environment")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        is_packed = not self.quantization_config.dequantize and suits(self)
        if is_packed and _is_all_on_tpu(kwargs.get("device_map")):
            self.__class__ = replacement
        else:
            original(self, *args, **kwargs)

    @around(replacement, "update_attn_implementation")  # The first step that sees the config.
    def _(original: Any, self: Any, config: Any) -> Any:
        if getattr(config, "distributed_config", None):  # Its plans name only unpacked weights.
            self.__class__ = replacement.__base__
            self.validate_environment(device_map=None)
        return original(self, config)


def _is_all_on_tpu(device_map: Any) -> bool:
    """A number means the accelerator, and a string is a way to fill it."""
    if not isinstance(device_map, dict):
        return isinstance(device_map, str)
    return all(isinstance(x, int) or str(x).startswith("tpu") for x in device_map.values())


def weights_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def add_parameter(module: Any, name: str, *shape: int, dtype: torch.dtype) -> None:
    empty = torch.empty(shape, dtype=dtype, device="meta")
    module.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))


def stand_in_for(module: Any, names: tuple[str, ...], read: Reader) -> None:
    """These weights are then read from the module's other parameters."""
    for name in names:
        module._parameters.pop(name, None)
    module.__class__ = _with_packed_weights(module.__class__, names, read)


@functools.cache
def _with_packed_weights(base: type, names: tuple[str, ...], read: Reader) -> type:
    from transformers.integrations.moe import grouped_mm_experts_forward

    def weight(name: str) -> property:
        return property(lambda self: read(self, name))

    own: dict[str, Any] = {name: weight(name) for name in names}
    if not issubclass(base, torch.nn.Linear):  # The other forms of experts index their weights.
        own["forward"] = grouped_mm_experts_forward
    return type(f"Packed{base.__name__}", (base,), own)
