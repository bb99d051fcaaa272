"""Builds the layers of a transformers decoder or encoder from its keys."""

from __future__ import annotations

from mfu_agent.flops import blocks
from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.keys import MAX_LAYERS, shown
from mfu_agent.flops.shape import Layer, Mask, Matmul, Position
from mfu_agent.flops.transformers.family import CHUNKED, FULL, INDEXED, PARALLEL, RECURRENT, SLIDING
from mfu_agent.flops.transformers.family_keys import FamilyKeys
from mfu_agent.flops.transformers.recurrent import recurrent_mixer

_LEGACY_KINDS = {
    "attention": FULL,
    "mamba": RECURRENT,
    "conv": RECURRENT,
    "deepseek_sparse_attention": INDEXED,
}
_NEMOTRON_KINDS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}


def build_layers(keys: FamilyKeys) -> list[Layer]:
    if keys.has("hybrid_override_pattern"):
        return _single_block_layers(keys)
    kinds = mixer_kinds(keys)
    sparse = _sparse_layers(keys, len(kinds))
    return [
        _mixer(keys, kind, index) + (_mixture(keys, index) if sparse[index] else _dense_mlp(keys))
        for index, kind in enumerate(kinds)
    ]


def mixer_kinds(keys: FamilyKeys) -> list[str]:
    count = keys.layer_count("num_hidden_layers")
    listed = keys.items("layer_types", count)
    if listed is not None:
        return [_LEGACY_KINDS.get(str(kind), str(kind)) for kind in listed]
    pattern = keys.family.mixers
    return [pattern(keys, index, count) if pattern else SLIDING for index in range(count)]


def attention_mask(keys: FamilyKeys, kind: str) -> Mask:
    causal = keys.family.layout != "encoder" or keys.flag("is_decoder")
    if kind == CHUNKED:
        return Mask(causal, chunk=keys.optional("attention_chunk_size"))
    if kind == INDEXED:  # The top k keys cost as much as a window of k.
        return Mask(causal, keys.size("index_topk"))
    if kind == FULL and keys.family.recurrent != "lightning":  # MiniMax windows its full layers
        return Mask(causal)
    if kind not in (FULL, SLIDING):
        raise UnsupportedModelError(f"The FLOPs of layer type {shown(kind)} are not modelled")
    window = keys.resolved("sliding_window", minimum=0)
    return Mask(causal, window + (not causal) if window else None)


def head_size(keys: FamilyKeys) -> int:
    if keys.get("head_dim") is not None:
        return keys.size("head_dim")
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    if heads > hidden:
        raise ValueError(
            f"{keys.spelling('num_attention_heads')} is {heads}, over the hidden size."
        )
    return hidden // heads


def _dense_mlp(keys: FamilyKeys) -> Layer:
    if keys.has("mamba_d_head") and keys.has("shared_intermediate_size"):  # Granite 4, no experts
        width = keys.size("shared_intermediate_size")
    else:
        width = keys.optional("dense_intermediate_size") or 0
        if not width and keys.has("intermediate_size"):
            width = _width(keys)
    return blocks.mlp(keys.size("hidden_size"), width, keys.family.gated)


def _width(keys: FamilyKeys) -> int:
    return keys.resolved("intermediate_size") or keys.size("intermediate_size")


def _single_block_layers(keys: FamilyKeys) -> list[Layer]:
    """Nemotron-H, where a layer is a mixer or an MLP but never both."""
    kinds = keys.items("layer_types") or [
        _NEMOTRON_KINDS.get(symbol, symbol) for symbol in keys.text("hybrid_override_pattern") or ""
    ]
    if not 0 < len(kinds) <= MAX_LAYERS:
        raise ValueError("The config has no usable hybrid_override_pattern or layers_block_type.")
    layers = []
    for index, kind in enumerate(map(str, kinds)):
        if kind in ("mlp", "moe"):
            layers.append(_dense_mlp(keys) if kind == "mlp" else _mixture(keys, index))
        else:
            layers.append(_mixer(keys, _LEGACY_KINDS.get(kind, kind), index))
    return layers


def _mixer(keys: FamilyKeys, kind: str, index: int) -> Layer:
    if keys.family.recurrent and kind in (RECURRENT, PARALLEL):
        return recurrent_mixer(keys) + (_mixer(keys, FULL, index) if kind == PARALLEL else ())
    mask = attention_mask(keys, kind)
    if keys.has("kv_lora_rank"):
        return _latent(keys, mask) + (_indexer(keys, index) if kind == INDEXED else ())
    if keys.family.routed_attention:
        return _routed_attention(keys, mask)
    heads, head_dim = keys.size("num_attention_heads"), head_size(keys)
    kv_heads = keys.resolved("num_key_value_heads") or heads
    if kind == SLIDING:
        kv_heads = keys.resolved("sliding_kv_heads") or kv_heads
    if keys.is_set("num_attention_heads_per_layer"):
        heads = _for_layer(keys, "num_attention_heads_per_layer", index)
    gate = keys.family.output_gate
    if keys.has("gating") and str(keys.value("gating")).lower() not in ("true", "per-head"):
        gate = "channels"
    return blocks.attention(
        keys.size("hidden_size"),
        heads,
        kv_heads,
        head_dim,
        mask,
        gate_width={"channels": heads * head_dim, "heads": heads, None: 0}[gate],
        value_dim=keys.optional("v_head_dim"),
    )


def _routed_attention(keys: FamilyKeys, mask: Mask) -> Layer:
    hidden, kv_heads = keys.size("hidden_size"), keys.size("num_key_value_heads")
    heads = kv_heads * keys.size("num_experts_per_tok")
    router = Matmul("router", "router", hidden, keys.size("num_experts"), Position.MIXER_IN)
    return (router, *blocks.attention(hidden, heads, kv_heads, keys.size("head_dim"), mask))


def _latent(keys: FamilyKeys, mask: Mask) -> Layer:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    return blocks.latent_attention(
        hidden,
        heads,
        mask,
        q_rank=keys.optional("q_lora_rank", minimum=0),
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=keys.size("qk_nope_head_dim", minimum=0),
        rope_dim=keys.size("qk_rope_head_dim", minimum=0),
        value_dim=keys.size_or("v_head_dim", hidden // heads),
    )


def _indexer(keys: FamilyKeys, index: int) -> Layer:
    """A layer that reuses the keys that an earlier layer picked has no indexer."""
    count = keys.layer_count("num_hidden_layers")
    listed = keys.items("indexer_types", count) or keys.get("index_topk_pattern")
    if listed:
        if not isinstance(listed, (str, list)) or len(listed) < count:
            raise ValueError(f"index_topk_pattern must have {count} entries.")
        if listed[index] in ("shared", "S"):
            return ()
    elif keys.has("index_topk_freq"):
        position = max(index - keys.size("index_skip_topk_offset", minimum=0) + 1, 0)
        if position % max(keys.size("index_topk_freq", minimum=0), 1):
            return ()
    return blocks.indexer(
        keys.size("hidden_size"),
        keys.size("q_lora_rank"),
        keys.size("index_n_heads"),
        keys.size("index_head_dim"),
    )


def _sparse_layers(keys: FamilyKeys, count: int) -> list[bool]:
    stated_zero = not keys.is_list("num_experts") and keys.optional("num_experts", minimum=0) == 0
    if stated_zero or not keys.has("num_experts"):
        return [False] * count
    listed = keys.items("mlp_layer_types", count)
    if listed is None:
        pattern = keys.family.sparse
        return [pattern(keys, index, count) if pattern else True for index in range(count)]
    for kind in listed:
        if kind not in ("dense", "sparse"):
            raise UnsupportedModelError(f"The FLOPs of MLP type {shown(kind)} are not modelled")
    return [kind == "sparse" for kind in listed]


def _mixture(keys: FamilyKeys, index: int) -> Layer:
    width = (
        keys.size("moe_intermediate_size") if keys.has("moe_intermediate_size") else _width(keys)
    )
    experts = _for_layer(keys, "num_experts", index)
    top_k = _for_layer(keys, "num_experts_per_tok", index)
    if top_k > experts:
        name = keys.spelling("num_experts_per_tok")
        raise ValueError(f"{name} is {top_k}, but there are only {experts} experts.")
    if keys.has("shared_intermediate_size"):
        shared_width = keys.size("shared_intermediate_size", minimum=0)
    else:
        shared_width = width * (keys.resolved("n_shared_experts", minimum=0) or 0)
    return blocks.mixture(
        keys.size("hidden_size"),
        width,
        keys.family.gated,
        experts=experts,
        top_k=top_k,
        shared_width=shared_width,
        shared_gate=keys.family.shared_gate,
        latent=keys.optional("moe_latent_size"),
    )


def _for_layer(keys: FamilyKeys, key: str, index: int) -> int:
    """A size that a config gives once, or for each layer."""
    if not keys.is_list(key):
        return keys.size(key)
    return (keys.numbers(key, keys.layer_count("num_hidden_layers"), minimum=1) or [])[index]
