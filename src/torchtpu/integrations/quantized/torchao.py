"""torchao's int4 weights and float8 activations, for which it asks for CUDA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu.integrations.patching import around
from torchtpu.integrations.quantized.matrices import Packed


def allow_float8_activations(api: Any) -> None:
    around(api, "_check_hardware_support")(lambda check, sizes: _has_gpu() and check(sizes))


def _has_gpu() -> bool:
    return torch.cuda.is_available() or torch.xpu.is_available()


def multiply_by_int4(module: Any) -> None:
    """The tensors are laid out as on CUDA, so checkpoints move between the two."""
    if module.int4_row_quantize_zp is None:
        module.int4_row_quantize_zp, module.pack_int4 = _quantized, _two_to_a_byte
    kind = module.Int4Tensor
    original = kind._TORCH_FN_TABLE[kind][F.linear]

    @kind.implements([torch.ops.aten.linear.default])
    @kind.implements_torch_function([F.linear])
    def _(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        x, weight = given["input"], given["weight"]
        if x.device.type != "tpu":
            return original(function, types, args, kwargs)
        arrays = weight.qdata, weight.scale.mT, weight.zero_point.mT
        matrix = Packed(*arrays, "int4", (1, weight.block_size[-1]), weight.shape[1], weight.dtype)
        x = x if weight.act_pre_scale is None else x * weight.act_pre_scale
        return matrix.linear(x, given.get("bias"))


def _quantized(weight: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sixteen even steps span each group, and its zero is the value of the ninth."""
    groups = weight.float().unflatten(1, (-1, width))
    low, high = groups.aminmax(dim=2)
    step = (high - low).clamp(min=1e-6) / 15
    levels = ((groups - low[..., None]) / step[..., None]).round().clamp(0, 15).flatten(1)
    return levels.to(torch.int8) - 8, step.mT.contiguous(), (low + 8 * step).mT.contiguous()


def _two_to_a_byte(numbers: Tensor) -> Tensor:
    first, second = numbers.unflatten(1, (-1, 2)).unbind(2)
    return second * 16 + first % 16
