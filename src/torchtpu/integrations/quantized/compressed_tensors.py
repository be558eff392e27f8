"""compressed-tensors' packed integers of 4 and 8 bits, and its FP8."""

import re
from typing import Any

import torch

from torchtpu.integrations.quantized import compressed_fp8, loading
from torchtpu.integrations.quantized.matrices import Packed


def keep_compressed(module: Any) -> None:
    class OnTpu(module.CompressedTensorsHfQuantizer):
        use_fp8_kernel = False

        def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
            from transformers.integrations.compressed_tensors import get_experts_scheme

            super()._process_model_before_weight_loading(model, **kwargs)
            packed = [each for each in model.modules() if hasattr(each, "weight_scale")]
            if not all(type(each) is torch.nn.Linear for each in packed):
                return
            self.compressor.remove_decompression_hook(model)
            for linear in packed:
                vars(linear).pop("forward", None)
                (_pack if hasattr(linear, "weight_packed") else compressed_fp8.keep)(linear)
            if _are_all_experts_quantized(kwargs.get("checkpoint_files") or ()):
                scheme = get_experts_scheme(config := self.compressor.quantization_config)
                keep = (
                    _pack_experts if _is_in_words(config, scheme) else compressed_fp8.keep_experts
                )
                for each in model.modules():
                    if getattr(each, "is_transposed", None) is False and hasattr(each, "down_proj"):
                        keep(each, scheme)

    loading.take_over(OnTpu, _suits)


def _suits(quantizer: Any) -> bool:
    config = quantizer.compressor.quantization_config
    if not quantizer.quantization_config.is_quantization_compressed:
        return False
    return not (config.kv_cache_scheme or quantizer.compressor.transform_config) and all(
        (_is_in_words(config, scheme) or compressed_fp8.suits(config, scheme))
        and not scheme.output_activations
        and scheme.weights.actorder != "group"
        for scheme in config.config_groups.values()
    )


def _is_in_words(config: Any, scheme: Any) -> bool:
    return (
        (scheme.format or config.format) == "pack-quantized"
        and not scheme.input_activations
        and scheme.weights.num_bits in (4, 8)
        and scheme.weights.strategy in ("group", "channel")
    )


def _are_all_experts_quantized(files: Any) -> bool:
    from safetensors import safe_open

    scaled, seen = set[str](), set[str]()
    for file in (each for each in files if str(each).endswith(".safetensors")):
        with safe_open(file, "pt") as opened:
            keys = " ".join(opened.keys())
        for layer, part in re.findall(r"(\S*\bexperts\.\d+\.\w+)\.(weight\w*)", keys):
            (scaled if part == "weight_scale" else seen).add(layer)
    return bool(seen) and scaled == seen


def _pack(linear: Any) -> None:
    linear.packing = {"weight": _packing(linear.quantization_scheme, linear.in_features)}
    loading.stand_in_for(linear, ("weight",), _read)


def _packing(scheme: Any, inputs: int) -> tuple[str, tuple[int, int], int]:
    width = scheme.weights.group_size if scheme.weights.strategy == "group" else inputs
    return f"offset{scheme.weights.num_bits}", (1, width), inputs


def _pack_experts(experts: Any, scheme: Any) -> None:
    """Given these names, Transformers stacks each expert's parts as it does their weights."""
    names = loading.weights_of(experts)
    in_word, experts.packing = 32 // scheme.weights.num_bits, {}
    for name in names:
        (count, outputs, inputs), dtype = getattr(experts, name).shape, experts.down_proj.dtype
        experts.packing[name] = _, (_, width), _ = _packing(scheme, inputs)
        blocks = -(-inputs // width)
        parts = {
            "packed": (outputs, -(-inputs // in_word), torch.int32),
            "scale": (outputs, blocks, dtype),
            "shape": (4 if name == "gate_up_proj" else 2, torch.int64),
        }
        if not scheme.weights.symmetric:
            parts["zero_point"] = -(-outputs // in_word), blocks, torch.int32
        for part, (*shape, dtype) in parts.items():
            loading.add_parameter(experts, f"{name}_{part}", count, *shape, dtype=dtype)
    loading.stand_in_for(experts, names, _read)


def _read(module: Any, name: str) -> Packed:
    codes, scales = getattr(module, f"{name}_packed"), getattr(module, f"{name}_scale")
    zeros = getattr(module, f"{name}_zero_point", None)
    encoding, block, inputs = module.packing[name]
    return Packed(codes, scales, zeros, encoding, block, inputs, scales.dtype)
