"""Layer patterns and derived sizes that are peculiar to a few transformers families."""

from __future__ import annotations

from mfu_agent.flops.keys import MAX_LAYERS, Keys, round_up, shown, whole_number
from mfu_agent.flops.transformers.family import CHUNKED, FULL, RECURRENT, SLIDING


def must_be_listed(keys: Keys, index: int, count: int) -> str:
    raise ValueError("The config has no layer_types, and the FLOPs depend on it.")


def qwen_windows(keys: Keys, index: int, count: int) -> str:
    if keys.get("use_sliding_window") is not None and not keys.flag("use_sliding_window"):
        return FULL
    return SLIDING if index >= keys.size("max_window_layers", minimum=0) else FULL


def qwen2_moe_windows(keys: Keys, index: int, count: int) -> str:
    return SLIDING if index % 2 == 0 and index < keys.size("max_window_layers", 0) else FULL


def qwen_sparse(keys: Keys, index: int, count: int) -> bool:
    listed = index in (keys.numbers("mlp_only_layers") or ())
    return not listed and (index + 1) % keys.size("decoder_sparse_step") == 0


def deepseek_sparse(keys: Keys, index: int, count: int) -> bool:
    first = keys.size("first_k_dense_replace", minimum=0)
    return index >= first and index % keys.size("moe_layer_freq") == 0


def ernie_sparse(keys: Keys, index: int, count: int) -> bool:
    last = keys.size("moe_layer_end_index", minimum=-1)
    within = keys.size("moe_layer_start_index", 0) <= index <= (count if last < 0 else last)
    return within and (index + 1) % keys.size("moe_layer_interval") == 0


def cohere_moe_windows(keys: Keys, index: int, count: int) -> str:
    prefix = keys.size("first_k_dense_replace", minimum=0)
    if index < prefix:
        return SLIDING if (index + 1) % keys.size("prefix_dense_sliding_window_pattern") else FULL
    return SLIDING if (index - prefix + 1) % keys.size("sliding_window_pattern") else FULL


def exaone_windows(keys: Keys, index: int, count: int) -> str:
    """The pattern is a period, or letters such as "LLLG" for local and global."""
    pattern = keys.get("sliding_window_pattern")
    if not keys.is_set("sliding_window"):
        return FULL
    if isinstance(pattern, str) and set(pattern) <= {"L", "G"}:
        return SLIDING if pattern[index % len(pattern)] == "L" else FULL
    return SLIDING if (index + 1) % keys.size("sliding_window_pattern") else FULL


def _has_rope(keys: Keys, index: int, count: int) -> bool:
    if keys.is_set("no_rope_layers"):
        listed = keys.numbers("no_rope_layers") or []
        if len(listed) < count:
            raise ValueError(f"no_rope_layers has {len(listed)} entries, not {count}.")
        return bool(listed[index])
    return (index + 1) % keys.size("no_rope_layer_interval") != 0


def smollm_windows(keys: Keys, index: int, count: int) -> str:
    return (
        SLIDING if keys.flag("use_sliding_window") and not _has_rope(keys, index, count) else FULL
    )


def llama4_chunks(keys: Keys, index: int, count: int) -> str:
    return CHUNKED if _has_rope(keys, index, count) else FULL


def llama4_sparse(keys: Keys, index: int, count: int) -> bool:
    listed = keys.numbers("moe_layers")
    if listed is not None:
        return index in listed
    return (index + 1) % keys.size("interleave_moe_layer_step") == 0


def gpt_neo_windows(keys: Keys, index: int, count: int) -> str:
    """Reads repeated groups of layer types, such as [[["global", "local"], 12]]."""
    runs = keys.items("attention_types") or [[["global", "local"], 12]]
    try:
        kinds = [
            kind
            for names, repeats in runs
            for kind in names * min(whole_number("A repeat count", repeats), MAX_LAYERS)
        ]
        return {"global": FULL, "local": SLIDING}[kinds[index]]
    except (TypeError, ValueError, LookupError):
        raise ValueError(f"attention_types {shown(runs)} does not give {count} layers.") from None


def jamba_mixers(keys: Keys, index: int, count: int) -> str:
    is_attention = index % keys.size("attn_layer_period") == keys.size("attn_layer_offset", 0)
    return FULL if is_attention else RECURRENT


def jamba_sparse(keys: Keys, index: int, count: int) -> bool:
    has_experts = index % keys.size("expert_layer_period") == keys.size("expert_layer_offset", 0)
    return has_experts and keys.size("num_experts") > 1


def griffin_mixers(keys: Keys, index: int, count: int) -> str:
    kinds = keys.items("block_types") or ["recurrent", "recurrent", "attention"]
    kind = str(kinds[index % len(kinds)])
    return {"recurrent": RECURRENT, "attention": SLIDING}.get(kind, kind)


def lfm2_mixers(keys: Keys, index: int, count: int) -> str:
    listed = keys.numbers("full_attn_idxs")
    return FULL if listed is None or index in listed else RECURRENT


def kimi_mixers(keys: Keys, index: int, count: int) -> str:
    listed = keys.numbers("linear_attn_config.full_attn_layers")
    is_full = index > 0 and index % 4 == 0 if listed is None else index + 1 in listed
    return FULL if is_full else RECURRENT


def lfm2_width(keys: Keys) -> int:
    width = keys.optional("block_ff_dim") or keys.size("intermediate_size")
    if not keys.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if keys.get("block_ffn_dim_multiplier") is None:
        return width
    step = keys.size("block_multiple_of")
    return round_up(int(keys.factor("block_ffn_dim_multiplier") * width), step)


def falcon_kv_heads(keys: Keys) -> int | None:
    if keys.flag("new_decoder_architecture"):
        return keys.optional("num_key_value_heads")
    return multi_query_heads(keys)


def multi_query_heads(keys: Keys) -> int | None:
    return 1 if keys.flag("multi_query") else None


def four_times_hidden(keys: Keys) -> int:
    """The width of an MLP that the config may leave unstated."""
    return keys.optional("intermediate_size") or 4 * keys.size("hidden_size")


def modernbert_window(keys: Keys) -> int:
    stated = keys.optional("sliding_window", minimum=-1) or 0
    return stated if stated > 0 else keys.size("local_attention") // 2


def switched_window(keys: Keys) -> int | None:
    """Qwen's configs state a window even while it is off."""
    return keys.optional("sliding_window", 0) if keys.flag("use_sliding_window") else None


def mimo_window(keys: Keys) -> int | None:
    reach = keys.optional("sliding_window_size")
    return reach + 1 if reach else keys.optional("sliding_window")
