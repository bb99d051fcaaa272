"""Reads Megatron's args, configs, providers and Core models into a shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from . import blocks
from .errors import UnsupportedModelError
from .keys import Keys, shown
from .shape import Layer, Mask, Matmul, ModelShape, Scores, Stage

# As in megatron.core's TransformerConfig and MLATransformerConfig.
_DEFAULTS = {
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "kv_lora_rank": 512,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "mamba_state_dim": 128,
    "mamba_head_dim": 64,
    "mamba_num_groups": 8,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "make_vocab_size_divisible_by": 128,
    "tensor_model_parallel_size": 1,
}
_ALIASES = {
    "num_experts": ("num_moe_experts", "num_experts"),
    "num_layers": ("encoder_num_layers", "num_layers"),
    "seq_length": ("encoder_seq_length", "seq_length", "max_seq_length_per_sample"),
    "max_position_embeddings": ("max_sequence_length", "max_position_embeddings"),
    "hybrid_layer_pattern": ("hybrid_override_pattern", "hybrid_layer_pattern"),
}
_MARKERS = ("ffn_hidden_size", "kv_channels", "padded_vocab_size", "seq_length")
_UNMODELLED = (
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_path",
    "heterogeneous_layers_config_encoded_json",
    "enable_mhc_connections",
    "enable_hyper_connections",
    "wide_residual",
    "moe_shortcut_connection",
    "moe_num_hash_layers",
    "freeze_base_model_for_mtp",
    "retro_add_retriever",
    "hybrid_layer_config_list",
    "vision_config",
    "vision_model_type",
    "interleaved_attn_pattern",
    "attention_chunk_size",
)
_DELTA_NETS = ("gated_delta_net", "gdn", "gdn2")


class _Chain:
    """Attributes of the first object that has them: a model, say, then its config."""

    def __init__(self, *holders: object) -> None:
        self._holders = holders

    def __getattr__(self, name: str) -> Any:
        values = [getattr(holder, name) for holder in self._holders if hasattr(holder, name)]
        if not values:
            raise AttributeError(name)
        return next((value for value in values if value is not None), None)


def megatron_settings(source: object) -> object | None:
    """The object to read Megatron's keys from, or None if `source` is not Megatron's."""
    model_type = Keys(source).get("model_type")
    if isinstance(model_type, str) and not model_type.startswith("ModelType."):
        return None
    if not isinstance(source, Mapping):
        for name in ("transformer", "config"):
            inner = getattr(source, name, None)
            if hasattr(inner, "kv_channels") and not hasattr(inner, "auto_map"):
                return _Chain(source, inner)
    found = any(Keys(source).get(marker) is not None for marker in _MARKERS)
    return source if found else None


def read_megatron(source: object, settings: object) -> ModelShape:
    keys = Keys(settings, _DEFAULTS, _ALIASES)
    classes = " ".join(cls.__name__ for cls in type(source).__mro__)
    pattern = keys.text("hybrid_layer_pattern")
    _refuse_unmodelled(keys, classes, pattern)
    hidden = keys.size("hidden_size")
    logits = blocks.logits(hidden, _vocabulary(keys, source))
    head: Layer = (logits,)
    notes: tuple[str, ...] = ()
    if pattern:
        name, (layers, depths) = "hybrid", _hybrid_layers(keys, pattern)
    elif "T5Model" in classes or keys.get("decoder_seq_length") is not None:
        share = keys.size("decoder_seq_length") / keys.size("seq_length")
        name, layers, depths = "t5", _t5_layers(keys, source, share), []
        head, notes = (replace(logits, uses=share),), ("tokens are the encoder's",)
    elif "BertModel" in classes:
        name, layers, depths = "bert", _gpt_layers(keys, causal=False), []
        head = (Matmul("mlm_transform", "transform", hidden, hidden), logits)
    else:
        name, layers = "gpt", _gpt_layers(keys)
        depths = [layers[-1]] * _mtp_depths(keys)
    merge = Matmul("mtp_projection", "mtp_merge", 2 * hidden, hidden, Stage.MIXER_IN, "outputs")
    return ModelShape(
        f"megatron-{name}",
        tuple(layers),
        head,
        tuple((merge, *depth, logits) for depth in depths),
        max_seq_len=keys.optional("max_position_embeddings"),
        seq_len=keys.optional("seq_length"),
        notes=notes,
    )


def _refuse_unmodelled(keys: Keys, classes: str, pattern: str | None) -> None:
    for key in _UNMODELLED:
        if keys.is_set(key) and not (pattern and key == "hybrid_layer_config_list"):
            raise UnsupportedModelError(f"The FLOPs of Megatron's {key} are not modelled")
    variant = keys.text("experimental_attention_variant")
    if variant is not None and variant not in _DELTA_NETS:
        raise UnsupportedModelError(
            f"The FLOPs of experimental_attention_variant {shown(variant)} are not modelled"
        )
    if not pattern and (keys.flag("is_hybrid_model") or keys.is_set("hybrid_attention_ratio")):
        raise UnsupportedModelError("This hybrid model states no hybrid_layer_pattern")
    if any(name in classes for name in ("LLaVA", "Mimo", "ViT")):
        raise UnsupportedModelError(f"Megatron's {classes.split()[0]} is not a language model")
    spec = keys.get("hybrid_stack_spec") or keys.get("spec")
    for step in ("submodules", "mamba_layer", "submodules", "mixer", "module"):
        spec = getattr(spec, step, spec)
    mixer = str(spec if isinstance(spec, (list, str)) else getattr(spec, "__name__", "")).lower()
    if "gdp" in mixer or "deltaproduct" in mixer.replace("_", ""):
        raise UnsupportedModelError("The FLOPs of Megatron's Gated DeltaProduct are not modelled")


def _vocabulary(keys: Keys, source: object) -> int:
    """The padded vocabulary, which is what the output layer multiplies by."""
    if padded := keys.optional("padded_vocab_size"):
        return padded
    if keys.get("vocab_size") is None:
        raise ValueError(
            f"{type(source).__name__} states no padded_vocab_size or vocab_size: "
            "pass the model, or set vocab_size on it."
        )
    size = keys.size("vocab_size")
    is_args = keys.get("should_pad_vocab") is None and keys.get("swiglu") is not None
    if keys.flag("should_pad_vocab") or is_args:
        step = keys.size("make_vocab_size_divisible_by") * keys.size("tensor_model_parallel_size")
        return -(-size // step) * step
    return size


def _mtp_depths(keys: Keys) -> int:
    return keys.layer_count("mtp_num_layers") if keys.is_set("mtp_num_layers") else 0


def _gpt_layers(keys: Keys, causal: bool = True) -> list[Layer]:
    count = keys.layer_count("num_layers")
    sparse = linear = [False] * count
    if keys.optional("num_experts", minimum=0):
        sparse = _choice(keys, "moe_layer_freq", count, first=0, on_beat=True)
    if keys.text("experimental_attention_variant"):
        linear = _choice(keys, "linear_attention_freq", count, first=1, on_beat=False)
    masks = _masks(keys, count, causal)
    attention = _latent if keys.flag("multi_latent_attention") else _attention
    return [
        (_delta_net(keys) if linear[i] else attention(keys, masks[i]))
        + (_mixture(keys) if sparse[i] else _mlp(keys))
        for i in range(count)
    ]


def _t5_layers(keys: Keys, source: object, share: float) -> list[Layer]:
    """`share` is the decoder's length over the encoder's."""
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


def _hybrid_layers(keys: Keys, pattern: str) -> tuple[list[Layer], list[Layer]]:
    """The layers and MTP depths of a pattern such as "M*E|M*E/*E"."""
    main, *depths = pattern.replace("|", "").split("/")
    if not depths and _mtp_depths(keys):
        legacy = keys.text("mtp_hybrid_override_pattern")
        if not legacy:
            raise UnsupportedModelError("mtp_num_layers is set, but the pattern has no MTP layers")
        depths = [legacy] * _mtp_depths(keys)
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


def _choice(keys: Keys, key: str, count: int, *, first: int, on_beat: bool) -> list[bool]:
    """A list of 0 and 1, or a period over layers numbered from `first`."""
    if keys.is_list(key):
        return [bool(entry) for entry in keys.numbers(key, count) or ()]
    period = keys.size(key)
    return [((i + first) % period == 0) == on_beat for i in range(count)]


def _masks(keys: Keys, count: int, causal: bool = True) -> list[Mask]:
    left, right = keys.numbers("window_size", 2, minimum=-1) or (-1, -1)
    if left < 0:
        return [Mask(causal)] * count
    if not causal and right != left:
        raise UnsupportedModelError("The FLOPs of a lopsided window_size are not modelled")
    windowed = [True] * count
    if keys.get("window_attn_skip_freq") is not None:
        windowed = _choice(keys, "window_attn_skip_freq", count, first=1, on_beat=False)
    return [Mask(causal, left + 1 if has_window else None) for has_window in windowed]


def _head_dim(keys: Keys) -> int:
    return keys.optional("kv_channels") or (
        keys.size("hidden_size") // keys.size("num_attention_heads")
    )


def _attention(keys: Keys, mask: Mask) -> Layer:
    heads, head_dim = keys.size("num_attention_heads"), _head_dim(keys)
    # Args hold num_query_groups=1 even while the flag that enables it is off.
    grouped = keys.get("group_query_attention") is None or keys.flag("group_query_attention")
    kv_heads = (keys.optional("num_query_groups") if grouped else None) or heads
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
    return any(keys.flag(key) for key in ("gated_linear_unit", "swiglu", "quick_geglu"))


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
