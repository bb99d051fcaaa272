"""Random small configs for any transformers family, made from its config class's own fields."""

import copy
import dataclasses
import re

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

ATTENTION_KINDS = ("full_attention", "sliding_attention")
# Switches that choose a kernel or an output, or that need an input which a plain step lacks.
NEVER_FLIPPED = re.compile(
    "output_|return_|use_cache|kernels|mambapy|associative|is_encoder_decoder|rescale|tie_|onnx"
)


def small_config(model_type, rng):
    """Sizes are always given. Patterns and switches are given or left to their defaults."""
    config_class = CONFIG_MAPPING[model_type]
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    layers, heads = rng.randint(2, 7), rng.choice([4, 8])
    hidden = heads * 16
    config = {}
    for names, value in _sizes(rng, layers, heads, hidden).items():
        config.update({name: value for name in names.split() if name in fields})
    for name, value in _patterns(rng, layers).items():
        if name in fields and rng.random() < 0.5:
            config[name] = value
    for name, default in fields.items():
        if isinstance(default, bool) and not NEVER_FLIPPED.search(name) and rng.random() < 0.2:
            config[name] = not default
        elif name.endswith("token_id") and default is not None:
            config[name] = 1
    for name, value in _undeclared(rng, model_type).items():
        if name not in fields and rng.random() < 0.3:
            config[name] = value
    for name in ("head_dim", "q_lora_rank", "sliding_window", "n_inner", "num_key_value_heads"):
        if name in fields and rng.random() < 0.15:
            config[name] = None
    if "layer_types" in fields and rng.random() < 0.4:
        kinds = sorted(set(getattr(config_class(), "layer_types", None) or ()))
        if kinds == ["full_attention"] and "sliding_window" in fields:
            kinds = ATTENTION_KINDS
        config["layer_types"] = [rng.choice(kinds or ATTENTION_KINDS) for _ in range(layers)]
    if "kv_lora_rank" in fields:
        config["num_key_value_heads"] = heads
        config.pop("head_dim", None)
    config.update(_peculiar(rng, model_type, config, layers, hidden))
    return {"model_type": model_type, **copy.deepcopy(config)}


def _sizes(rng, layers, heads, hidden):
    def size():
        return 8 * rng.randint(4, 12)

    return {
        "hidden_size n_embd d_model dim": hidden,
        "num_hidden_layers n_layer n_layers num_layers encoder_layers": layers,
        "num_attention_heads n_head n_heads num_heads attention_heads": heads,
        "encoder_attention_heads": heads,
        "decoder_attention_heads num_key_value_heads num_kv_heads": rng.choice([1, 2, 4]),
        "decoder_layers num_decoder_layers": rng.randint(1, 3),
        "vocab_size decoder_vocab_size vocab_size_per_layer_input": size() + 1,
        "head_dim d_kv kv_channels": rng.choice([16, 32]),
        "intermediate_size n_inner ffn_dim ffn_hidden_size dff d_ff hidden_dim": size(),
        "encoder_ffn_dim intermediate_size_mlp first_dense_intermediate_size": size(),
        "prefix_dense_intermediate_size decoder_ffn_dim": size(),
        "moe_intermediate_size": size(),
        "shared_intermediate_size shared_expert_intermediate_size": size(),
        "moe_shared_expert_intermediate_size": size(),
        "num_experts num_local_experts n_routed_experts moe_num_experts": rng.choice([4, 6]),
        "num_experts_per_tok moe_k moe_topk top_k_experts": rng.randint(1, 3),
        "n_shared_experts num_shared_experts moe_num_shared_experts": rng.randint(0, 2),
        "n_group topk_group": 1,
        "max_position_embeddings n_positions max_seq_len": 64,
        "attention_chunk_size index_topk": rng.randint(3, 12),
        "sliding_window window_size attention_window_size": rng.randint(3, 12),
        "local_attention": rng.randint(4, 12),
        "embedding_size word_embed_proj_dim": rng.choice([hidden, size()]),
        "q_lora_rank": size(),
        "kv_lora_rank": size(),
        "qk_rope_head_dim rotary_dim": 8,
        "qk_nope_head_dim index_head_dim linear_key_head_dim linear_head_dim": rng.choice([8, 16]),
        "v_head_dim linear_value_head_dim hidden_size_per_layer_input": rng.choice([12, 20]),
        "index_n_heads linear_num_key_heads linear_num_heads n_groups mamba_n_groups": 2,
        "linear_num_value_heads mamba_n_heads mamba_num_heads": rng.choice([4, 8]),
        "state_size ssm_state_size mamba_d_state mamba_head_dim": rng.choice([8, 12]),
        "expand mamba_expand intermediate_multiple_size": rng.randint(1, 3),
        "chunk_size mamba_chunk_size block_multiple_of block_size": 16,
    }


def _patterns(rng, layers):
    def some_layers():
        return sorted(rng.sample(range(layers), rng.randint(1, layers - 1)))

    periods = (
        "decoder_sparse_step sliding_window_pattern global_attn_every_n_layers moe_layer_interval "
        "interleave_moe_layer_step no_rope_layer_interval global_attention_every_n_layers "
        "attn_layer_period expert_layer_period prefix_dense_sliding_window_pattern"
    )
    offsets = (
        "first_k_dense_replace max_window_layers num_dense_layers num_dense_blocks "
        "moe_layer_start_index moe_layer_end_index attn_layer_offset expert_layer_offset "
        "num_kv_shared_layers"
    )
    listed = "mlp_only_layers moe_layers attn_layer_indices full_attn_idxs"
    return {
        **{name: rng.randint(1, 3) for name in periods.split()},
        **{name: rng.randint(0, 2) for name in offsets.split()},
        **{name: some_layers() for name in listed.split()},
        "mlp_layer_types": [rng.choice(["dense", "sparse"]) for _ in range(layers)],
        "no_rope_layers": [rng.randint(0, 1) for _ in range(layers)],
        "num_attention_heads_per_layer": [rng.choice([4, 8]) for _ in range(layers)],
        "indexer_types": ["full"] + [rng.choice(["full", "shared"]) for _ in range(layers - 1)],
        "use_sliding_window": True,
        "enable_moe_block": True,
        "gating": "per-element",
        "feed_forward_proj": rng.choice(["relu", "gated-gelu"]),
        "moe_latent_size": 40,
        "time_step_rank": 5,
        "mamba_dt_rank": 5,
        "block_ffn_dim_multiplier": 1.5,
    }


def _undeclared(rng, model_type):
    """Keys that some models obey though their config classes don't declare them."""
    return {
        "head_dim": 32,
        "num_key_value_heads": 2,
        "sliding_window": 5,
        "sliding_window_pattern": rng.randint(1, 3),
        "full_attention_interval": rng.randint(1, 3),
        "global_attn_every_n_layers": rng.randint(1, 3),
        "first_k_dense_replace": rng.randint(0, 2),
        "index_topk_freq": 2,
        "num_global_key_value_heads": 1,
    }


def _peculiar(rng, model_type, config, layers, hidden):
    if model_type == "nemotron_h":
        return {"hybrid_override_pattern": "".join(rng.sample("M*-EME", 5))}
    if model_type == "gpt_neo":
        return {"attention_types": [[["global", "local"], 1], [["local"], layers - 2]]}
    if model_type == "dbrx":
        return {
            "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
            "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 4, "moe_top_k": 2},
        }
    if model_type == "mamba2":
        return {"head_dim": hidden * config["expand"] // config["num_heads"]}
    if model_type == "falcon_h1":
        return {"mamba_d_ssm": rng.choice([None, 48])}
    if model_type == "lfm2_moe":
        return {"layer_types": [rng.choice(["conv", "full_attention"]) for _ in range(layers)]}
    if model_type == "qwen2_moe" and "layer_types" in config:
        return {"use_sliding_window": True}
    if model_type == "recurrent_gemma":
        return {"lru_width": rng.choice([None, 48])}
    if model_type == "hy_v3":
        return {"num_shared_experts": rng.randint(1, 2)}
    if model_type == "phimoe":
        return {"num_experts_per_tok": 2}
    if model_type == "granitemoehybrid" and rng.random() < 0.3:
        return {"num_local_experts": 0}
    if model_type.startswith("gemma4"):
        return {"global_head_dim": 48}
    if model_type == "esm":
        return {"pad_token_id": 1, "mask_token_id": 2}
    if model_type == "phi4_multimodal":
        small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        return {
            "vision_config": {**small, "num_hidden_layers": 1},
            "audio_config": {**small, "num_blocks": 1, "nemo_conv_channels": 16},
        }
    if re.search("_vl_|glm4v|glm_ocr", model_type):
        head_dim = config.get("head_dim") or 16
        sections = [head_dim // 4, head_dim // 8, head_dim // 8]
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
        return {"rope_parameters": {**rope, "mrope_section": sections}}
    return {}
