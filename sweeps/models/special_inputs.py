"""The inputs of the architectures that take none of those which `building` tries."""

import dataclasses

import torch

from sweeps.models.shrinking import VOCABULARY, WIDTH

BATCH, LENGTH = 2, 8


@dataclasses.dataclass
class Prompt:
    """Text with a mask. `placeholders` says how often each config field's token occurs in it."""

    placeholders: dict[str, int] = dataclasses.field(default_factory=dict)


def _floats(*shape):
    return lambda: torch.randn(shape)


def _fractions(*shape):
    return lambda: torch.rand(shape)


def _tokens(*shape):
    return lambda: torch.randint(5, VOCABULARY // 2, shape)


def _mask(*shape, dtype=torch.long):
    return lambda: torch.ones(shape, dtype=dtype)


def _for_each_sample(values):
    return lambda: torch.tensor([values] * BATCH)


def _prompt(**placeholders):
    return {"input_ids": Prompt(placeholders)}


def _image(size):
    return {"pixel_values": _floats(BATCH, 3, size, size)}


def _patches(values):
    return {
        "pixel_values": _floats(16 * BATCH, values),
        "image_grid_thw": _for_each_sample([1, 4, 4]),
    }


def _waveform(samples):
    return {"input_values": _floats(BATCH, 1, samples), "padding_mask": _mask(BATCH, samples)}


def _features(frames, bins):
    return {
        "input_features": _floats(BATCH, frames, bins),
        "input_features_mask": _mask(BATCH, frames, dtype=torch.bool),
    }


_DECODER = {"decoder_input_ids": _tokens(BATCH, LENGTH)}
_QFORMER = {"qformer_input_ids": _tokens(BATCH, 4)}
_KEYS_AND_VALUES = (_floats(BATCH, 2, LENGTH, 16),) * 2
_ASSISTANT = {
    "inputs_embeds": _floats(BATCH, 1, 2 * WIDTH),
    "shared_kv_states": {"full_attention": _KEYS_AND_VALUES, "sliding_attention": _KEYS_AND_VALUES},
}
_CODEBOOKS = {"input_ids": _tokens(4 * BATCH, LENGTH)}
_OMNI_AUDIO = {"input_features": _floats(BATCH, 16, 32), "feature_attention_mask": _mask(BATCH, 32)}
# These update their caches in place, which autograd refuses.
_WITHOUT_CACHE = _prompt() | {"use_cache": False}
_ROBOT = {
    "pixel_values": _floats(BATCH, 1, 3, 56, 56),
    "pixel_attention_mask": _mask(BATCH, 1, dtype=torch.bool),
    "noise": _floats(BATCH, 8, 32),
    "timestep": _fractions(BATCH),
}

# Each function draws a tensor. Other values are passed as they are.
SPECIAL_INPUTS = {
    "apertus1p5": _prompt(image_token_id=16, audio_token_id=8)
    | _image(8)
    | _waveform(64)
    | {"image_sizes": _for_each_sample([8, 8])},
    "chameleon": _prompt(image_token_id=16) | _image(8),
    "deepseek_ocr2": _prompt(image_token_id=145) | _image(64),
    "depth_pro": _image(64),
    "dia": _prompt() | {"decoder_input_ids": _tokens(BATCH, LENGTH, 2)},
    "diffusion_gemma": _prompt(image_token_id=4)
    | _DECODER
    | {
        "pixel_values": _fractions(BATCH, 36, 768),
        "image_position_ids": _for_each_sample([[x, y] for x in range(6) for y in range(6)]),
    },
    "dots3_note": _prompt(image_token_id=4, audio_token_id=4)
    | _patches(588)
    | {"input_features": _floats(BATCH, 16, 32), "chunk_sample_lengths": _for_each_sample(5120)},
    "emu3": _prompt(image_token_id=20) | _image(8) | {"image_sizes": _for_each_sample([8, 8])},
    "fast_vlm": _prompt(image_token_id=4) | _image(16),
    "florence2": _prompt(image_token_id=5) | _image(64) | _DECODER,
    "fun_asr_nano": _prompt(audio_token_id=8) | _features(8, 56),
    "gemma3n": _prompt(image_token_id=4, audio_token_id=4) | _image(16) | _features(48, 16),
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "granite4_vision": _prompt(image_token_id=10)
    | {"pixel_values": _floats(BATCH, 2, 3, 32, 32), "image_sizes": _for_each_sample([32, 32])},
    "granite_speech5_ctc": {"input_features": _floats(BATCH, 32, 320)},
    "hy_v4_vl": _prompt(image_token_id=6) | _patches(768),
    "idefics": _prompt()
    | {
        "pixel_values": _floats(BATCH, 1, 3, 56, 56),
        "image_attention_mask": _mask(BATCH, LENGTH, 1),
    },
    "instructblip": _prompt(image_token_id=4) | _image(56) | _QFORMER,
    "instructblipvideo": _prompt(video_token_id=8)
    | _QFORMER
    | {"pixel_values": _floats(BATCH, 2, 3, 56, 56)},
    "kosmos-2": _image(56)
    | {
        "input_ids": _tokens(BATCH, LENGTH),
        # Padding on the left fills rows of its mask with the lowest float, and the CPU's attention
        # kernel has wrong gradients for such rows.
        "attention_mask": _for_each_sample([1] * (LENGTH - 1) + [0]),
        "image_embeds_position_mask": _for_each_sample([0, 0, 1, 1, 1, 1, 0, 0]),
    },
    "kyutai_speech_to_text": {"input_ids": _tokens(BATCH, LENGTH, 3)},
    "muse_spark": _prompt(image_token_id=4, audio_token_id=8)
    | _patches(1176)
    | {"input_values": _floats(BATCH, 64)},
    "musicgen": _CODEBOOKS | {"encoder_hidden_states": _floats(BATCH, 4, WIDTH)},
    "musicgen_melody": _CODEBOOKS,
    "nemo_speechlm": _prompt(audio_token_id=4) | _features(32, 128),
    "omniasr_ctc": {"input_values": _floats(BATCH, 1, 1600)},
    "pi0": _prompt(image_token_id=16) | _ROBOT | {"state": _floats(BATCH, 32)},
    "pi05": _prompt(image_token_id=16) | _ROBOT,
    "pix2struct": _DECODER | {"flattened_patches": _fractions(BATCH, 8, 770)},
    "prompt_depth_anything": _image(56) | {"prompt_depth": _fractions(BATCH, 1, 14, 14)},
    "qwen2_5_omni_thinker": _prompt(
        vision_start_token_id=1,
        image_token_id=4,
        vision_end_token_id=1,
        audio_start_token_id=1,
        audio_token_id=8,
    )
    | _patches(1176)
    | _OMNI_AUDIO,
    "qwen3_omni_moe_thinker": _prompt(
        vision_start_token_id=1,
        image_token_id=4,
        vision_end_token_id=1,
        audio_start_token_id=1,
        audio_token_id=4,
    )
    | _patches(1536)
    | _OMNI_AUDIO,
    "rwkv": _WITHOUT_CACHE,
    "siglip2": _prompt()
    | {
        "pixel_values": _floats(BATCH, 16, 768),
        "pixel_attention_mask": _for_each_sample([1] * 12 + [0] * 4),
        "spatial_shapes": _for_each_sample([3, 4]),
    },
    "speech-encoder-decoder": _DECODER | {"inputs": _floats(BATCH, 1600)},
    "udop": _prompt() | _image(64) | _DECODER | {"bbox": _fractions(BATCH, LENGTH, 4)},
    "vibevoice": _prompt(audio_token_id=8) | _waveform(64) | {"sample": False},
    "vibevoice_asr": _prompt(audio_token_id=8) | _waveform(64) | {"sample": False},
    "videoprism": _prompt() | {"pixel_values_videos": _floats(BATCH, 2, 3, 36, 36)},
    "voxtral_realtime": _prompt() | {"input_features": _floats(BATCH, 128, 8 * LENGTH)},
    "xlstm": _WITHOUT_CACHE,
}
