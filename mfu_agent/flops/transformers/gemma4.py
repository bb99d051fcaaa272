"""Builds Gemma 4's layers, which differ in head size and may share keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mfu_agent.flops import blocks
from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.keys import Keys, shown, whole_number
from mfu_agent.flops.shape import Layer, Matmul, Position
from mfu_agent.flops.transformers.family import FULL
from mfu_agent.flops.transformers.family_keys import FamilyKeys
from mfu_agent.flops.transformers.layers import attention_mask, mixer_kinds


def gemma4_layers(keys: FamilyKeys) -> list[Layer]:
    kinds = [*mixer_kinds(keys)[:-1], FULL]
    own_kv = len(kinds) - keys.size("num_kv_shared_layers", minimum=0)
    return [
        _attention(keys, kind, index, shares_kv=0 < own_kv <= index)
        + _feed_forward(keys, shares_kv=0 < own_kv <= index)
        for index, kind in enumerate(kinds)
    ]


def _attention(keys: FamilyKeys, kind: str, index: int, *, shares_kv: bool) -> Layer:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    overrides = Keys(_overrides(keys, kind, index))
    head_dim = overrides.optional("head_dim") or keys.size("head_dim")
    kv_heads = overrides.optional("num_key_value_heads") or keys.size("num_key_value_heads")
    kv_matrices = 0 if shares_kv else 1 if kind == FULL and keys.flag("attention_k_eq_v") else 2
    qkv, *rest = blocks.attention(hidden, heads, kv_heads, head_dim, attention_mask(keys, kind))
    assert isinstance(qkv, Matmul)
    return (replace(qkv, outputs=(heads + kv_matrices * kv_heads) * head_dim), *rest)


def _overrides(keys: FamilyKeys, kind: str, index: int) -> Mapping[str, object]:
    listed = keys.get("per_layer_config")
    if listed is None:
        if kind != FULL:
            return {}
        tied = keys.flag("attention_k_eq_v")
        return {
            "head_dim": keys.size("global_head_dim"),
            "num_key_value_heads": keys.optional("num_global_key_value_heads") if tied else None,
        }
    if not isinstance(listed, Mapping):
        raise ValueError(f"per_layer_config must be an object, not {shown(listed)}.")
    for number, own in listed.items():
        if not isinstance(own, Mapping) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedModelError(f"per_layer_config entry {shown(own)} is not modelled")
        if whole_number("A key of per_layer_config", number, minimum=0) == index:
            return own
    return {}


def _feed_forward(keys: FamilyKeys, *, shares_kv: bool) -> Layer:
    hidden, width = keys.size("hidden_size"), keys.size("intermediate_size")
    doubled = shares_kv and keys.flag("use_double_wide_mlp")
    parts: Layer = blocks.mlp(hidden, 2 * width if doubled else width, gated=True)
    if keys.flag("enable_moe_block"):
        parts += blocks.mixture(
            hidden,
            keys.size("moe_intermediate_size"),
            gated=True,
            experts=keys.size("num_experts"),
            top_k=keys.size("num_experts_per_tok"),
        )
    if extra := keys.optional("hidden_size_per_layer_input", minimum=0):
        parts += (
            Matmul("per_layer_inputs", "from_embedding", hidden, extra, Position.MLP_OUT),
            Matmul("per_layer_inputs", "gate", hidden, extra, Position.MLP_OUT),
            Matmul("per_layer_inputs", "projection", extra, hidden, Position.MLP_OUT),
        )
    return parts
