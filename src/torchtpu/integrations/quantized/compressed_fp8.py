"""compressed-tensors' FP8, whose codes keep the name of the weight."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchtpu.integrations.quantized import loading
from torchtpu.integrations.quantized.matrices import Packed


def suits(config: Any, scheme: Any) -> bool:
    return (
        (scheme.format or config.format) in ("float-quantized", "naive-quantized")
        and (scheme.weights.type, scheme.weights.num_bits) == ("float", 8)
        and scheme.weights.strategy in ("tensor", "channel", "block")
    )


def keep(linear: Any) -> None:
    linear.__class__ = _ScaledLinear


def keep_experts(experts: Any, scheme: Any) -> None:
    """Given these names, Transformers stacks each expert's scales as it does their weights."""
    weights, shapes = scheme.weights, dict[str, tuple[int, ...]]()
    for name in loading.weights_of(experts):
        (count, outputs, inputs), parts = getattr(experts, name).shape, 1 + ("gate" in name)
        height, width = _block(weights, outputs // parts, inputs)
        if outputs // parts % height and parts > 1:  # A block would span the gate and the rest.
            return
        blocks = -(-outputs // height), -(-inputs // width)
        shapes[name] = count, *blocks[: 1 if weights.strategy == "tensor" else 2]
    for name, shape in shapes.items():
        weight = getattr(experts, name)
        loading.add_parameter(experts, f"{name}_scale", *shape, dtype=weight.dtype)
        loading.add_parameter(experts, name, *weight.shape, dtype=torch.float8_e4m3fn)
    experts.scaling, experts.__class__ = weights, _scaled_experts(experts.__class__)


def _block(weights: Any, outputs: int, inputs: int) -> tuple[int, int]:
    if weights.strategy == "block":
        return (*weights.block_structure,)
    return outputs if weights.strategy == "tensor" else 1, inputs


def _packed(module: Any, name: str, weights: Any) -> Packed:
    codes, scales = getattr(module, name), getattr(module, f"{name}_scale")
    scales = scales if scales.dim() == codes.dim() else scales[..., None]
    block = _block(weights, codes.size(-2) // scales.size(-2), codes.size(-1))
    return Packed(codes, scales, None, "plain", block, codes.size(-1), scales.dtype)


class _ScaledLinear(torch.nn.Linear):
    def forward(self: Any, input: Tensor) -> Tensor:
        scheme = self.quantization_scheme
        if scheme.input_activations:
            from compressed_tensors.quantization.lifecycle.forward import forward_quantize

            input = forward_quantize(self, input, "input", scheme.input_activations)
        return _packed(self, "weight", scheme.weights).linear(input, self.bias)


class _WithScales:
    """Experts, as Transformers' own forward pass must see them."""

    def __init__(self, experts: Any) -> None:
        self._experts = experts
        for name in loading.weights_of(experts):
            setattr(self, name, _packed(experts, name, experts.scaling))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


@functools.cache
def _scaled_experts(base: type) -> type:
    from transformers.integrations.moe import grouped_mm_experts_forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        experts: Any = _WithScales(self)
        return grouped_mm_experts_forward(experts, *args, **kwargs)

    return type(f"Scaled{base.__name__}", (base,), {"forward": forward})
