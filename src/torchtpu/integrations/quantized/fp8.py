"""Transformers' fine-grained FP8. Activations are not quantized."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchtpu.integrations.patching import around
from torchtpu.integrations.quantized import loading
from torchtpu.integrations.quantized.matrices import Packed


def keep_fp8_packed(module: Any) -> None:
    class OnTpu(module.FineGrainedFP8HfQuantizer):
        def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
            _offer_kernels()
            for each in model.modules():
                if hasattr(each, "num_experts") and hasattr(each, "activation_scheme"):
                    each.activation_scheme = "dynamic"  # Grouped experts refuse the other.
                if hasattr(each, "_deepgemm_disabled"):
                    each._deepgemm_disabled = True  # Its search for a GPU can stop a replay.
            return super()._process_model_after_weight_loading(model, **kwargs)

    loading.take_over(OnTpu)


@functools.cache
def _offer_kernels() -> None:
    from transformers.integrations import finegrained_fp8

    load = finegrained_fp8.load_finegrained_fp8_kernel

    def either(name: str, ours: Any) -> Any:
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return (ours if x.device.type == "tpu" else getattr(load(), name))(x, *args, **kwargs)

        return call

    ours = {"matmul": _linear, "batched_matmul": _batched, "grouped_matmul": _grouped}
    kernels = finegrained_fp8.FineGrainedFP8(**{name: either(name, f) for name, f in ours.items()})
    around(finegrained_fp8, "load_finegrained_fp8_kernel")(lambda _: kernels)


def _packed(x: Tensor, codes: Tensor, scales: Tensor, block: Any) -> Packed:
    if codes.dtype == torch.int8:
        return Packed(codes, scales, None, "e2m1", (1, 32), 2 * codes.size(-1), x.dtype)
    if scales.dim() < codes.dim():
        scales = scales.reshape(*codes.shape[:-2], -1, 1)
    height, width = block or (codes.size(axis) // scales.size(axis) for axis in (-2, -1))
    return Packed(codes, scales, None, "plain", (height, width), codes.size(-1), x.dtype)


def _linear(x: Tensor, codes: Tensor, scales: Tensor, block: Any, *_: Any, **__: Any) -> Tensor:
    return _packed(x, codes, scales, block).linear(x)


def _grouped(x: Tensor, *matrix: Tensor, offsets: Tensor, block_size: Any, **_: Any) -> Tensor:
    return _packed(x, matrix[0], matrix[1], block_size).product(x, offsets)


def _batched(x: Tensor, *matrix: Tensor, block_size: Any, expert_ids: Tensor) -> Tensor:
    ids, order = expert_ids.sort()
    ends = (ids <= torch.arange(len(matrix[0]), device=x.device)[:, None]).sum(1, dtype=torch.int32)
    return _grouped(x[order], *matrix, offsets=ends, block_size=block_size)[order.argsort()]
