"""Transformers' MXFP4. The experts keep the parameters that the file has."""

from typing import Any

import torch

from torchtpu.integrations.quantized import loading
from torchtpu.integrations.quantized.matrices import Packed

_NAMES, _BLOCK = ("gate_up_proj", "down_proj"), 32


def keep_mxfp4_packed(module: Any) -> None:
    class OnTpu(module.Mxfp4HfQuantizer):
        def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
            from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
            from transformers.quantizers.quantizers_utils import should_convert_module

            kept = self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
            self.modules_to_not_convert = skipped = self.get_modules_to_not_convert(model, *kept)
            for name, each in model.named_modules():
                if isinstance(each, GptOssExperts) and should_convert_module(name, skipped):
                    _pack(each)

        def get_weight_conversions(self) -> list[Any]:
            return []

    loading.take_over(OnTpu, lambda quantizer: quantizer.pre_quantized)


def _pack(experts: Any) -> None:
    for name in _NAMES:
        count, inputs, outputs = getattr(experts, name).shape
        blocks = count, outputs, inputs // _BLOCK
        loading.add_parameter(experts, f"{name}_blocks", *blocks, _BLOCK // 2, dtype=torch.uint8)
        loading.add_parameter(experts, f"{name}_scales", *blocks, dtype=torch.uint8)
    loading.stand_in_for(experts, _NAMES, _read)


def _read(experts: Any, name: str) -> Packed:
    codes, scales = (
        getattr(experts, f"{name}_blocks").flatten(2),
        getattr(experts, f"{name}_scales"),
    )
    dtype = getattr(experts, f"{name}_bias").dtype
    return Packed(codes, scales, None, "e2m1", (1, _BLOCK), 2 * codes.size(2), dtype, True)
