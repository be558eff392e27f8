"""Fields of a configuration that the rules in `shrinking` cannot work out from their names.

A dictionary under the name of a part overrides that part's fields.
"""

from sweeps.models.shrinking import LAYERS, VOCABULARY, WIDTH

_IMAGE, _AUDIO, _VIDEO = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_CODES = 16
# An indexer adds up a ReLU for each head. With few heads, scores tie at zero, and `topk` may break
# a tie either way.
_INDEXER_HEADS = 16

# These vision towers come from timm, so a small model of Transformers' own replaces each.
_RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [16, WIDTH],
    "depths": [1, 1],
    "hidden_size": WIDTH,
    "hidden_act": "gelu",
}
SUBSTITUTE_TOWERS = {
    "fast_vlm": _RESNET,
    "gemma3n": _RESNET | {"vocab_offset": 112, "vocab_size": 8, "rms_norm_eps": 1e-6},
    "perception_lm": {
        "model_type": "clip_vision_model",
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
        "model_args": {"embed_dim": WIDTH},
    },
}
# Without these, even the default configuration is invalid.
REQUIRED_FIELDS = {
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
}
# These have a backward pass only in training mode.
NEED_TRAINING_MODE = {"reformer"}

_QWEN4_EXP = {
    "indexer_n_heads": _INDEXER_HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "ple_layer_ids": [1],
    "number_of_conv_states": 3,
    "heads_per_ngram": 2,
    "split_ngram_parts": 2,
    "eos_token_id": 2,
}
_COHERE_COMPASS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": _ROPE | {"mrope_section": [4, 2, 2]},
        "full_attention": _ROPE | {"mrope_section": [4, 2, 2]},
    },
}
_ASSISTANT = {"text_config": {"num_kv_shared_layers": LAYERS}}
_TEXT = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {
        "num_hidden_layers": LAYERS,
        "encoder_hash_byte_group_vocab": VOCABULARY,
        "encoder_hash_byte_group_size": [3, 4],
    },
    "cohere_compass_text": _COHERE_COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
        "vision_config": {"position_embedding_size": 8},
        "canvas_length": 8,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 4},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {
        "num_key_value_heads": 1,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "perceiver": {"num_latents": 8, "d_latents": WIDTH, "num_self_attends_per_block": 2},
    "qwen4_exp_text": _QWEN4_EXP,
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [2, 4],
        "axial_pos_embds_dim": [8, WIDTH - 8],
        "max_position_embeddings": 8,
        "local_attn_chunk_length": 4,
        # With one chunk it does not hash, which would draw random numbers.
        "lsh_attn_chunk_length": 8,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"num_blocks": 2, "qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "xmod": {"default_language": "en_XX"},
    # Hybrid layers share their weights, so there must be two.
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
        "mamba_dt_rank": 4,
    },
    "zamba2": {
        "mamba_headdim": 8,
        "hybrid_layer_ids": [1],
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
    },
}

# With the default `initializer_range`, the image fades to nothing on its way through these.
_EFFICIENTNET = {
    "width_coefficient": 0.25,
    "depth_coefficient": 1.0,
    "hidden_dim": 320,
    "initializer_range": 0.5,
}
_FOUR_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
_DEPTH_ANYTHING = {
    "backbone_config": _FOUR_STAGES,
    "reassemble_hidden_size": WIDTH,
    "initializer_range": 0.1,
    "neck_hidden_sizes": [8, 8, 16, 16],
    "fusion_hidden_size": 16,
}
_DEPTH_PRO_PART = {"image_size": 32, "patch_size": 8}
_VISION = {
    "chmv2": {
        "backbone_config": _FOUR_STAGES,
        "post_process_channels": [8, 8, 16, 16],
        "fusion_hidden_size": 16,
        "head_hidden_size": 16,
        "number_output_channels": 16,
        "initializer_range": 0.1,
    },
    "depth_anything": _DEPTH_ANYTHING,
    "depth_pro": {
        "patch_size": 32,
        "fusion_hidden_size": 16,
        "intermediate_hook_ids": [1],
        "intermediate_feature_dims": [16],
        "scaled_images_ratios": [0.5, 1],
        "scaled_images_overlap_ratios": [0.0, 0.25],
        "scaled_images_feature_dims": [16, 16],
        "use_fov_model": True,
        "image_model_config": _DEPTH_PRO_PART,
        "patch_model_config": _DEPTH_PRO_PART,
        "fov_model_config": _DEPTH_PRO_PART,
    },
    "efficientnet": _EFFICIENTNET,
    "prompt_depth_anything": _DEPTH_ANYTHING,
    "sapiens2": {
        "num_key_value_heads_per_layer": [2, 1],
        "head_config": {
            "upsample_out_channels": [16, 8],
            "upsample_kernel_sizes": [4, 4],
            "conv_out_channels": [8],
            "conv_kernel_sizes": [1],
        },
    },
    "swinv2": {
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "pretrained_window_sizes": [0, 0],
        "window_size": 4,
    },
}

_CODEC = {"num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": _CODES}
_VIBEVOICE_TOKENIZER = {"num_filters": 4, "downsampling_ratios": [2, 4], "depths": [1, 1, 1]}
_SOUND = {
    "dia": {
        "decoder_config": {
            "num_channels": 2,
            "cross_num_attention_heads": 2,
            "cross_num_key_value_heads": 2,
            "cross_head_dim": 16,
            "cross_hidden_size": WIDTH,
        },
        "delay_pattern": [0, 1],
    },
    "fun_asr_nano": {
        "adaptor_config": {"intermediate_size": WIDTH // 4},
        "audio_config": {"num_mel_bins": 8, "num_timestamp_prediction_layers": 1},
    },
    "granite_speech5_ctc": {"encoder_config": {"context_size": 8}},
    "kyutai_speech_to_text": {
        "num_codebooks": 2,
        "codebook_vocab_size": VOCABULARY,
        "codec_config": _CODEC | {"upsample_groups": WIDTH, "num_quantizers": 2},
    },
    "moonshine_streaming": {"num_key_value_heads": 2},
    "musicgen_melody": {"decoder_start_token_id": _AUDIO, "pad_token_id": _AUDIO},
    "nemo_speechlm": {
        "audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": WIDTH}}},
        "text_config": {"layers_block_type": ["linear_attention", "moe", "full_attention"]},
    },
    "vibevoice": {
        "audio_config": _VIBEVOICE_TOKENIZER,
        "semantic_model_config": _VIBEVOICE_TOKENIZER,
        "diffusion_head_config": {"latent_size": WIDTH},
    },
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": _VIBEVOICE_TOKENIZER,
        "semantic_tokenizer_encoder_config": _VIBEVOICE_TOKENIZER,
    },
}

_QUANTIZER = {
    "base_channels": 32,
    "latent_channels": 32,
    "channel_multiplier": [1, 1],
    "num_res_blocks": 1,
}
# The default of these towers is 1e-10, which hides the image.
_ORDINARY_WEIGHTS = {"initializer_range": 0.02}
_BLIP = {"vision_config": _ORDINARY_WEIGHTS, "num_query_tokens": 4}
_OMNI = {
    "vision_start_token_id": 100,
    "vision_end_token_id": 102,
    "audio_start_token_id": 101,
    "audio_config": {"num_mel_bins": 16, "n_window": 8},
}
_MULTIMODAL = {
    "align": {"vision_config": _EFFICIENTNET, "projection_dim": 80, "initializer_range": 0.4},
    "apertus1p5": {
        "vision_config": _QUANTIZER | {"codebook_size": _CODES, "resolution": 32},
        "audio_config": _CODEC | {"codebook_dim": WIDTH},
        "image_token_offset": 64,
        "audio_token_offset": 64 + _CODES,
        "image_token_id": _IMAGE,
        "audio_token_id": _AUDIO,
    },
    "blip-2": _BLIP | {"image_token_index": _IMAGE},
    "chameleon": {
        "vq_config": _QUANTIZER | {"num_embeddings": 10, "resolution": 8},
        "image_token_id": _IMAGE,
        "vocabulary_map": {"<image>": _IMAGE}
        | {f"IMGIMG{letter}Z": 64 + code for code, letter in enumerate("ABCDEFGHIJ")},
    },
    "cohere_compass": {"text_config": _COHERE_COMPASS},
    "deepseek_ocr2": {
        "vision_config": {
            "sam_config": _ORDINARY_WEIGHTS
            | {"output_channels": 16, "downsample_channels": [16, WIDTH], "window_size": 2}
        },
        "text_config": {"mlp_layer_types": ["dense", "sparse"]},
    },
    "dots3_note": {
        "text_config": {
            "shared_experts_intermediate_size": 16,
            "per_layer_config": {1: {"kv_lora_rank": 8}},
        },
        "vision_config": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
        "audio_config": {
            "adapter_input_size": WIDTH,
            "adapter_out_dim": WIDTH,
            "downsample_hidden_size": 8,
            "feature_size": 16,
            "conv_output_size": 16,
        },
    },
    "emu3": {
        "vq_config": _QUANTIZER
        | {"latent_channels": 4, "codebook_size": _CODES, "attn_resolutions": [1]},
        "image_token_id": _IMAGE,
        "vocabulary_map": {"<image>": _IMAGE, "<|extra_200|>": 100}
        | {f"<|visual token {code:06}|>": 64 + code for code in range(_CODES)},
    },
    "ernie4_5_vl_moe": {
        "text_config": {
            "moe_intermediate_size": [16, 8],
            "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        }
    },
    "florence2": {
        "vision_config": {
            "embed_dim": [8, 16, 16, WIDTH],
            "num_heads": [2, 2, 2, 2],
            "num_groups": [2, 2, 2, 2],
            "window_size": 4,
        }
    },
    "gemma3n": {
        "audio_config": {
            "vocab_offset": 120,
            "vocab_size": 8,
            "input_feat_size": 16,
            "conf_num_attention_heads": 2,
            "conf_num_hidden_layers": 1,
            "conf_attention_chunk_size": 4,
            "conf_attention_context_left": 5,
            "sscp_conv_channel_size": [8, 4],
        },
        "image_token_id": 113,
        "audio_token_id": 121,
        "vision_soft_tokens_per_image": 4,
        "audio_soft_tokens_per_image": 4,
    },
    "glm5_next": {
        "text_config": {"index_kpool": 2, "index_n_heads": _INDEXER_HEADS},
        "vision_config": {"projection_intermediate_size": 2 * WIDTH},
    },
    "granite4_vision": {
        # Its Q-Former has one head for every 64 channels.
        "vision_config": {"hidden_size": 64, "patch_size": 8, "image_size": 32},
        "image_grid_pinpoints": [[32, 32]],
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1, 2, 3, 4],
        "text_config": {"num_hidden_layers": 5},
        "qformer_config": {"intermediate_size": 16},
    },
    "hy_v4_vl": {
        "text_config": {
            "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]},
            "index_n_heads": _INDEXER_HEADS,
        },
        "vision_config": {"max_image_size": 128},
    },
    "idefics": {
        "use_resampler": True,
        "alpha_initializer": "ones",
        "freeze_text_layers": False,
        "freeze_vision_layers": False,
        "perceiver_config": {
            "resampler_n_latents": 4,
            "resampler_depth": 1,
            "resampler_n_heads": 2,
            "resampler_head_dim": 16,
        },
    },
    "instructblip": _BLIP | {"image_token_index": _IMAGE},
    "instructblipvideo": _BLIP | {"video_token_index": _VIDEO},
    "janus": {"vq_config": _QUANTIZER | {"num_embeddings": _CODES, "image_token_embed_dim": WIDTH}},
    "kosmos-2": {"text_config": {"layers": 2}, "latent_query_num": 4},
    "muse_spark": {
        "text_config": {"moe_hidden_size": 16},
        "audio_config": {"patch_sizes": [4, 2], "hidden_sizes": [8, 16], "depths": [1, 1]},
        "out_hidden_size": 4 * WIDTH,
    },
    "perception_lm": {"projector_pooling_ratio": 2},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI
    | {"audio_config": {"num_mel_bins": 16, "downsample_hidden_size": 8}},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "step3p7": {
        "text_config": {
            "layer_types": ["full_attention", "sliding_attention"],
            "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE},
            "sliding_window": 4,
            "num_sliding_attention_heads": 4,
            "share_expert_dim": 16,
        }
    },
    "videoprism": {
        "vision_config": {
            "image_size": 36,
            "num_frames": 2,
            "num_spatial_layers": 1,
            "num_temporal_layers": 1,
            "num_auxiliary_layers": 1,
        }
    },
}

OVERRIDES = _TEXT | _VISION | _SOUND | _MULTIMODAL
