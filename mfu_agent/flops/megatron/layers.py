"""Builds the layers of Megatron's GPT, T5 and hybrid models from its keys."""

from __future__ import annotations

from dataclasses import replace

from mfu_agent.flops import blocks
from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.keys import Keys, shown
from mfu_agent.flops.shape import Layer, Mask, Matmul, Scores


def mtp_depths(keys: Keys) -> int:
    return keys.layer_count("mtp_num_layers") if keys.is_set("mtp_num_layers") else 0


def gpt_layers(keys: Keys, causal: bool = True) -> list[Layer]:
    count = keys.layer_count("num_layers")
    sparse = linear = [False] * count
    if _has_experts(keys):
        sparse = _layer_flags(keys, "moe_layer_freq", count, first=0, on_multiples=True)
    if keys.text("experimental_attention_variant"):
        linear = _layer_flags(keys, "linear_attention_freq", count, first=1, on_multiples=False)
    masks = _masks(keys, count, causal)
    attention = _latent if keys.flag("multi_latent_attention") else _attention
    return [
        (_delta_net(keys) if linear[i] else attention(keys, masks[i]))
        + (_mixture(keys) if sparse[i] else _mlp(keys))
        for i in range(count)
    ]


def _has_experts(keys: Keys) -> bool:
    if not keys.is_list("num_experts"):
        return bool(keys.optional("num_experts", minimum=0))
    # Megatron-DeepSpeed has a list there, which is [1] for a dense model.
    if any(count > 1 for count in keys.numbers("num_experts") or ()):
        raise UnsupportedModelError("The FLOPs of Megatron-DeepSpeed's experts are not modelled")
    return False


def t5_layers(keys: Keys, source: object, share: float) -> list[Layer]:
    """`share` is the decoder's sequence length divided by the encoder's."""
    encoder_keys = Keys(getattr(source, "encoder_config", None))
    encoders = encoder_keys.optional("num_layers") or keys.layer_count("num_layers")
    decoders = keys.optional("decoder_num_layers") or keys.optional("num_layers") or encoders
    if hasattr(source, "transformer"):
        decoders = Keys(source.transformer).layer_count("num_layers")
    encoder = _attention(keys, Mask(causal=False)) + _mlp(keys)
    decoder = tuple(
        replace(part, uses=share * share if isinstance(part, Scores) else share)
        for part in _attention(keys, Mask()) + _mlp(keys)
        if isinstance(part, (Matmul, Scores))
    )
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    cross = blocks.cross_attention(hidden, heads, _head_dim(keys), share)
    return [encoder] * encoders + [decoder + cross] * decoders


def hybrid_layers(keys: Keys, pattern: str) -> tuple[list[Layer], list[Layer]]:
    """The layers and MTP depths of a pattern such as "M*E|M*E/*E"."""
    main, *depths = pattern.replace("|", "").split("/")
    if not depths and mtp_depths(keys):
        legacy = keys.text("mtp_hybrid_override_pattern")
        if not legacy:
            raise UnsupportedModelError("mtp_num_layers is set, but the pattern has no MTP layers")
        depths = [legacy] * mtp_depths(keys)
    layers = [
        _hybrid_layer(keys, *pair) for pair in zip(main, _masks(keys, len(main)), strict=True)
    ]
    return layers, [
        tuple(part for symbol in depth for part in _hybrid_layer(keys, symbol, Mask()))
        for depth in depths
    ]


def _hybrid_layer(keys: Keys, symbol: str, mask: Mask) -> Layer:
    if symbol in "*+":
        return _attention(keys, mask) if symbol == "*" else _latent(keys, mask)
    build = {"M": _mamba, "G": _delta_net, "-": _mlp, "E": _mixture}.get(symbol)
    if build is None:
        raise UnsupportedModelError(
            f"The FLOPs of layer {shown(symbol)} in hybrid_layer_pattern are not modelled"
        )
    return build(keys)


def _layer_flags(keys: Keys, key: str, count: int, *, first: int, on_multiples: bool) -> list[bool]:
    """Which layers have a feature. The key lists 0 or 1 for each layer, or gives a period.

    With layers numbered from `first`, the period's multiples are flagged, or all the others are.
    """
    if keys.is_list(key):
        return [bool(entry) for entry in keys.numbers(key, count) or ()]
    period = keys.size(key)
    return [((i + first) % period == 0) == on_multiples for i in range(count)]


def _masks(keys: Keys, count: int, causal: bool = True) -> list[Mask]:
    if keys.is_set("interleaved_attn_pattern"):
        return _interleaved_masks(keys, count)
    left, right = keys.numbers("window_size", 2, minimum=-1) or (-1, -1)
    if left < 0:
        return [Mask(causal)] * count
    if not causal and right != left:
        raise UnsupportedModelError("The FLOPs of an asymmetric window_size are not modelled")
    windowed = [True] * count
    if keys.get("window_attn_skip_freq") is not None:
        windowed = _layer_flags(keys, "window_attn_skip_freq", count, first=1, on_multiples=False)
    return [Mask(causal, left + 1 if has_window else None) for has_window in windowed]


def _interleaved_masks(keys: Keys, count: int) -> list[Mask]:
    """Megatron-Bridge's Gemma 3: runs of local and global layers, or each layer's type."""
    pattern = keys.items("interleaved_attn_pattern") or []
    if isinstance(pattern[0], str):
        local = [
            kind == "sliding_attention"
            for kind in keys.items("interleaved_attn_pattern", count) or ()
        ]
    else:
        runs = keys.numbers("interleaved_attn_pattern", 2, minimum=1) or []
        local = [index % sum(runs) < runs[0] for index in range(count)]
    return [Mask(window=keys.optional("window_size") if is_local else None) for is_local in local]


def _head_dim(keys: Keys) -> int:
    return keys.optional("kv_channels") or (
        keys.size("hidden_size") // keys.size("num_attention_heads")
    )


def _key_value_heads(keys: Keys) -> int | None:
    # Args hold num_query_groups=1 even while the flag that enables it is off.
    grouped = keys.get("group_query_attention") is None or keys.flag("group_query_attention")
    if grouped and (groups := keys.optional("num_query_groups")):
        return groups
    # These are the keys of BigCode's fork, of Megatron-DeepSpeed and of Megatron-LLM.
    if keys.get("attention_head_type") == "multiquery":
        return 1
    return keys.optional("num_key_value_heads") or keys.optional("num_attention_heads_kv")


def _attention(keys: Keys, mask: Mask) -> Layer:
    heads, head_dim = keys.size("num_attention_heads"), _head_dim(keys)
    kv_heads = _key_value_heads(keys) or heads
    gate_width = heads * head_dim if keys.flag("attention_output_gate") else 0
    return blocks.attention(
        keys.size("hidden_size"), heads, kv_heads, head_dim, mask, gate_width=gate_width
    )


def _latent(keys: Keys, mask: Mask) -> Layer:
    if keys.flag("attention_output_gate"):
        raise UnsupportedModelError("The FLOPs of gated latent attention are not modelled")
    return blocks.latent_attention(
        keys.size("hidden_size"),
        keys.size("num_attention_heads"),
        mask,
        q_rank=keys.optional("q_lora_rank"),
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=keys.size("qk_head_dim"),
        rope_dim=keys.size("qk_pos_emb_head_dim", minimum=0),
        value_dim=keys.size("v_head_dim"),
    )


def _gated(keys: Keys) -> bool:
    flags = ("gated_linear_unit", "swiglu", "quick_geglu")
    return any(map(keys.flag, flags)) or keys.is_set("glu_activation")  # BigScience's fork.


def _mlp_width(keys: Keys) -> int:
    hidden = keys.size("hidden_size")
    default = int(4 * hidden * 2 / 3 / 64) * 64 if keys.flag("swiglu") else 4 * hidden
    return keys.optional("ffn_hidden_size") or default


def _mlp(keys: Keys) -> Layer:
    return blocks.mlp(keys.size("hidden_size"), _mlp_width(keys), _gated(keys))


def _mixture(keys: Keys) -> Layer:
    shared_width = keys.optional("moe_shared_expert_intermediate_size", minimum=0) or 0
    return blocks.mixture(
        keys.size("hidden_size"),
        keys.optional("moe_ffn_hidden_size") or _mlp_width(keys),
        _gated(keys),
        experts=keys.size("num_experts"),
        top_k=keys.size("moe_router_topk"),
        shared_width=shared_width,
        shared_gate=bool(shared_width) and keys.flag("moe_shared_expert_gate"),
        latent=keys.optional("moe_latent_size"),
    )


def _mamba(keys: Keys) -> Layer:
    hidden, head_dim = keys.size("hidden_size"), keys.size("mamba_head_dim")
    heads = keys.optional("mamba_num_heads") or 2 * hidden // head_dim
    state, groups = keys.size("mamba_state_dim"), keys.size("mamba_num_groups")
    return blocks.mamba2(hidden, heads * head_dim, heads, state, groups, kernel=4)


def _delta_net(keys: Keys) -> Layer:
    return blocks.gated_delta_net(
        keys.size("hidden_size"),
        key_heads=keys.size("linear_num_key_heads"),
        key_dim=keys.size("linear_key_head_dim"),
        value_heads=keys.size("linear_num_value_heads"),
        value_dim=keys.size("linear_value_head_dim"),
        kernel=keys.size("linear_conv_kernel_dim"),
        channel_gates=keys.text("experimental_attention_variant") == "gdn2",
    )
