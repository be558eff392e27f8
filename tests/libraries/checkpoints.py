"""Quantized checkpoints of small models, laid out as those on the Hub are."""

import json
import re

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file

from tests.libraries.tiny import language_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def _fp8(name, weight):
    rows, columns = weight.shape
    blocks = weight.float().view(rows // 32, 32, columns // 32, 32)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def _static_fp8(name, weight):
    return _fp8(name, weight) | {name.replace(".weight", ".activation_scale"): torch.tensor(0.1)}


def _mxfp4(name, weight):
    count, inputs, outputs = weight.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def _integers(bits, width, is_symmetric):
    def quantized(name, weight):
        half, blocks = 2 ** (bits - 1), (len(weight), weight.size(1) // (width or weight.size(1)))
        codes, zeros = (torch.randint(-half, half, s).char() for s in (weight.shape, blocks))
        parts = {
            "packed": pack_to_int32(codes, bits),
            "scale": ((torch.rand(blocks) + 1) / 8 / half).to(weight.dtype),
            "shape": torch.tensor(weight.shape),
        }
        if not is_symmetric:
            parts["zero_point"] = pack_to_int32(zeros // 4, bits, packed_dim=0).contiguous()
        return {f"{name}_{part}": x for part, x in parts.items()}

    weights = {"num_bits": bits, "type": "int", "symmetric": is_symmetric, "group_size": width}
    weights["strategy"] = "group" if width else "channel"
    return quantized, _compressed("pack-quantized", weights=weights)


def _compressed_fp8(strategy, activations=None):
    """Of compressed-tensors, which here keeps a weight's name."""

    def quantized(name, weight):
        rows, columns = weight.shape
        blocks = {"tensor": (1,), "channel": (rows, 1), "block": (rows // 32, columns // 64)}
        codes = torch.randint(-127, 128, weight.shape)
        parts = {
            "weight": codes.to(torch.float8_e4m3fn),
            "weight_scale": ((torch.rand(blocks[strategy]) + 1) / 1024).to(weight.dtype),
        }
        if activations == "tensor":
            parts["input_scale"] = torch.tensor([0.1], dtype=weight.dtype)
        return {name.removesuffix("weight") + part: x for part, x in parts.items()}

    byte = {"num_bits": 8, "type": "float"}
    scheme = {"weights": byte | {"strategy": strategy}}
    if strategy == "block":
        scheme["weights"]["block_structure"] = [32, 64]
    if activations:
        is_dynamic = activations == "token"
        scheme["input_activations"] = byte | {"strategy": activations, "dynamic": is_dynamic}
    return quantized, _compressed("float-quantized", **scheme)


def _compressed(form, **scheme):
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head"],
    }


_FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
FORMATS = {
    "fp8": (_fp8, _FP8),
    "fp8 with static scales": (_static_fp8, _FP8 | {"activation_scheme": "static"}),
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4"}),
    "w4a16": _integers(4, 32, True),
    "w4a16 with zeros": _integers(4, 32, False),
    "w8a16 by row": _integers(8, None, True),
    "fp8 by row": _compressed_fp8("channel"),
    "fp8 by block": _compressed_fp8("block"),
    "fp8 by matrix": _compressed_fp8("tensor"),
    "fp8 dynamic": _compressed_fp8("channel", "token"),
    "fp8 static": _compressed_fp8("tensor", "tensor"),
}


def write(folder, form, kind, dtype=torch.float32):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if kind == "gpt_oss" else {}
    experts |= {"moe_intermediate_size": 128} if "moe" in kind else {}
    language_model(kind, **WIDE, **experts, initializer_range=0.1).to(dtype).save_pretrained(folder)
    quantized, settings = FORMATS[form]
    pattern, tensors = r".*_proj" if form == "mxfp4" else r".*_proj\.weight", {}
    for name, x in load_file(folder / "model.safetensors").items():
        tensors |= quantized(name, x) if re.fullmatch(pattern, name) else {name: x}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
