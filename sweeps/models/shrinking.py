"""Shrinks a default configuration by the names of its fields. No architecture is named here."""

import copy

from transformers import PreTrainedConfig

WIDTH, VOCABULARY, LAYERS = 32, 128, 2
_DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"
)
# The largest value of each field.
_LIMITS = {
    WIDTH: "hidden_size d_model n_embd embed_dim emb_dim dim hidden_dim embedding_size "
    "embedding_dim out_hidden_size projection_dim encoder_hidden_size decoder_hidden_size "
    "text_hidden_size word_embed_proj_dim output_hidden_size projector_hidden_size output_dim "
    "pooler_output_size classifier_proj_size lru_width attention_hidden_size d_embed "
    "true_hidden_size intra_bottleneck_size input_embedding_size output_embedding_size "
    "projection_hidden_dim hidden_size_global cross_attention_hidden_size image_text_hidden_size "
    "output_proj_dims d_input entity_emb_size fpn_hidden_size encoder_hidden_dim "
    "projection_size backbone_hidden_size",
    2 * WIDTH: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff mlp_dim n_inner "
    "ffn_hidden_size d_inner dff intermediate_size_mlp dense_intermediate_size mamba_d_ssm "
    "decoder_intermediate_size shared_intermediate_size feed_forward_size block_ff_dim "
    "mlp_only_intermediate_size",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size d_kv d_head dim_head "
    "shared_expert_intermediate_size index_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim linear_head_dim "
    "swa_head_dim kv_channels global_head_dim hidden_size_per_layer_input expert_ffn_hidden_size "
    "num_conv_pos_embeddings attention_head_size qk_head_dim indexer_head_dim hc_lowrank "
    "subsampling_conv_channels moe_shared_expert_intermediate_size ple_embed_dim laurel_rank "
    "o_lora_rank expert_intermediate_size num_queries",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim chunk_size mamba_chunk_size index_topk",
    4: "num_experts n_routed_experts num_local_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads sliding_window time_step_rank zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok top_k_experts moe_k "
    "moe_topk moe_top_k index_n_heads linear_num_key_heads linear_num_value_heads num_kv_heads "
    "linear_num_heads swa_num_attention_heads swa_num_key_value_heads o_groups hc_sinkhorn_iters "
    "num_conv_pos_embedding_groups num_global_key_value_heads num_encoder_attention_heads "
    "num_decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads attn_layer_period "
    "num_experts_per_token " + _DEPTHS,
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "attn_layer_offset num_layers_per_stack num_expert_group",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size src_vocab_size "
    "tgt_vocab_size decoder_vocab_size entity_vocab_size ngram_vocab_size_base",
    60: "max_source_positions max_length",
    512: "max_position_embeddings n_positions",
}
_LIMIT_OF = {name: limit for limit, names in _LIMITS.items() for name in names.split()}
# Some defaults leave these out, though the model needs them.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size")
_DERIVED = ("per_layer_config", "out_features", "out_indices")
_LIST_LIMITS = {"depths": 1, "conv_dim": 16, "num_block_repeats": 1, "stage_num_blocks": 1}


def shrunk(config, keep, overrides):
    """`keep` names fields that stay as they are, and `overrides` gives others their values."""
    fields = {k: v for k, v in config.to_dict().items() if not k.startswith(("_", "model_type"))}
    depth = next((fields[name] for name in _DEPTHS.split() if type(fields.get(name)) is int), None)
    small = dict(fields)
    given = copy.deepcopy(overrides)
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            small[name] = shrunk(part, keep, given.pop(name, {}))
        elif name not in keep:
            small[name] = _shrunk_field(name, copy.deepcopy(value), fields, depth)
    return type(config)(**small | given)


def _shrunk_field(name, value, fields, depth):
    if name == "head_dim" and value and value == fields.get("qk_rope_head_dim"):
        name = "qk_rope_head_dim"
    if type(value) is int:
        if name.endswith(("token_id", "token_index", "token_idx")) and value >= VOCABULARY:
            return VOCABULARY // 2 + value % (VOCABULARY // 2)
        if name == "image_size":
            patch = fields.get("patch_size")
            return min(value, 4 * patch if type(patch) is int and patch > 8 else 64)
        return min(value, _LIMIT_OF.get(name, value))
    if name == "rope_parameters" and isinstance(value, dict):
        return _with_small_rope(value)
    if name in _DERIVED and depth:
        return None
    if value is None and name in _NEEDED:
        return _LIMIT_OF[name]
    if not isinstance(value, list | tuple) or not value:
        return value
    if name.endswith("token_id"):
        return _shrunk_field(name, value[0], fields, depth)
    if name in _LIST_LIMITS:
        return [min(item, _LIST_LIMITS[name]) for item in value]
    if len(value) == depth and depth > LAYERS:  # One for each layer: keep two that differ.
        other = next((item for item in value if item != value[0]), value[0])
        return [_shrunk_field(name, item, fields, None) for item in (value[0], other)]
    if name.endswith(("_indexes", "feature_layer", "feature_layers")):
        return sorted({min(item, LAYERS - 1) for item in value if type(item) is int})
    return value


def _with_small_rope(parameters):
    if "rope_type" not in parameters:  # One set for each kind of layer.
        return parameters
    pairs = int(_LIMIT_OF["head_dim"] * parameters.get("partial_rotary_factor", 1)) // 2
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return parameters | {"mrope_section": sections}
