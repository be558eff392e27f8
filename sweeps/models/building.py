"""Builds each architecture, and finds inputs that it accepts on the CPU."""

import contextlib
import copy
import functools
import inspect
import itertools
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_map
from transformers.models.auto import modeling_auto

from sweeps.cases import NotApplicable
from sweeps.models.overrides import (
    NEED_TRAINING_MODE,
    OVERRIDES,
    REQUIRED_FIELDS,
    SUBSTITUTE_TOWERS,
)
from sweeps.models.shrinking import VOCABULARY, shrunk
from sweeps.models.special_inputs import BATCH, LENGTH, SPECIAL_INPUTS, Prompt

# An architecture counts once, in the first of these mappings that has it.
_FAMILIES = {
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "audio": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "multimodal": ["IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "causal": ["CAUSAL_LM"],
    "vision": ["IMAGE_CLASSIFICATION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION"],
}
ARCHITECTURES = {
    name: (family, classes if isinstance(classes, str) else classes[0])
    for family, mappings in reversed(_FAMILIES.items())
    for mapping in reversed(mappings)
    for name, classes in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items()
}
_MOST_PARAMETERS = 20_000_000
# If the smallest configuration does not run, these fields keep their defaults.
_FIELDS_TO_KEEP = (
    (),
    ("embed_dim", "num_heads", "image_size"),
    ("num_heads", "head_dim"),
    ("num_hidden_layers", "out_features", "out_indices", "layer_types", "layers_block_type"),
)


class Built(NamedTuple):
    model: Any
    inputs: dict[str, Any]


@functools.lru_cache(maxsize=1)
def build(name):
    reasons = []
    for keep in _FIELDS_TO_KEEP:
        try:
            return _build(name, keep)
        except Exception as error:
            reasons.append(error)
    raise NotApplicable(f"{type(reasons[0]).__name__}: {reasons[0]}") from reasons[0]


def _build(name, keep):
    model_class = getattr(transformers, ARCHITECTURES[name][1])
    config = _config(name, model_class.config_class, keep)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"{count} parameters remain")
    torch.manual_seed(0)
    model = model_class(config).float().train(name in NEED_TRAINING_MODE)
    error = ValueError("its inputs are unknown")
    for parameter in model.parameters():  # Zeros hide faults, and make a router's choices ties.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    special = SPECIAL_INPUTS.get(name)
    for inputs in [_drawn(model, special)] if special else _candidates(model):
        try:
            with torch.no_grad():
                trial = copy.deepcopy(model)  # Some models keep tables from their first call.
                first, second = (trial(**inputs).to_tuple()[0] for _ in range(2))
            torch.testing.assert_close(first, second, msg="its outputs are random, or NaN")
            return Built(model, inputs)
        except Exception as failure:
            error = failure
    raise error


def _config(name, config_class, keep):
    default = config_class(**copy.deepcopy(REQUIRED_FIELDS.get(name, {})))
    config = shrunk(default, keep, OVERRIDES.get(name, {}))
    if tower := SUBSTITUTE_TOWERS.get(name):
        # Assignment would check that the part is of the original's class.
        vars(config)["vision_config"] = transformers.AutoConfig.for_model(**tower)
    return config


def _drawn(model, special):
    inputs = tree_map(lambda value: value() if callable(value) else value, special)
    if isinstance(prompt := inputs.get("input_ids"), Prompt):
        inputs |= _prompt(model, prompt.placeholders)
    return inputs


def _candidates(model):
    """The richest inputs come first."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    decoder = {"decoder_input_ids": _text()["input_ids"]} if config.is_encoder_decoder else {}
    if model.main_input_name == "pixel_values" or "pixel_values" in takes:
        text = _text() if "input_ids" in takes else {}
        for image in _images(getattr(config, "vision_config", None) or config):
            yield from _with_image_tokens(model, image)
            yield image | text | decoder
    if model.main_input_name == "input_values":
        yield {"input_values": torch.randn(BATCH, 1600)} | decoder
    if model.main_input_name in ("input_features", "input_values"):
        yield from ({model.main_input_name: x} | decoder for x in _spectrograms(config))
    if "input_ids" in takes:
        yield _text() | decoder


def _text(length=LENGTH):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, :2] = 0
    return {"input_ids": torch.randint(5, VOCABULARY // 2, mask.shape), "attention_mask": mask}


def _images(config):
    size, patch = getattr(config, "image_size", None) or 64, getattr(config, "patch_size", 16)
    height, width = size if isinstance(size, list | tuple) else (size, size)
    if type(patch) is int:
        values = 3 * patch**2
        patches = torch.randn(16 * BATCH, values * getattr(config, "temporal_patch_size", 1))
        yield {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
        yield {"pixel_values": torch.rand(BATCH, 36, values), "image_position_ids": places}
    pixels = torch.randn(BATCH, getattr(config, "num_channels", 3), height, width)
    yield {"pixel_values": pixels}
    yield {"pixel_values": pixels, "image_sizes": torch.tensor([[height, width]] * BATCH)}
    yield {"pixel_values": pixels[:, None]}


def _with_image_tokens(model, image):
    if getattr(model.config, "image_token_id", None) is not None:
        for count in (4, 16, 15, 1, 17):
            yield _prompt(model, {"image_token_id": count}) | image


def _prompt(model, placeholders):
    config = getattr(model.config, "vlm_config", model.config)
    tokens = [getattr(config, field) for field, count in placeholders.items() for _ in range(count)]
    text = _text(LENGTH + len(tokens))
    text["input_ids"][:, 4 : 4 + len(tokens)] = torch.tensor(tokens)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        text["mm_token_type_ids"] = (text["input_ids"] == config.image_token_id).long()
    return text


def _spectrograms(config):
    parts = config, getattr(config, "encoder_config", None)
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size"
    for part, name in itertools.product(parts, names):
        with contextlib.suppress(AttributeError):
            bins = getattr(part, name)
            yield torch.randn(BATCH, 32, bins)
            yield torch.randn(BATCH, getattr(part, "max_length", 32), bins)
            yield torch.randn(BATCH, bins, 2 * part.max_source_positions)
