"""Reads a transformers config into a shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import blocks
from .errors import UnsupportedModelError
from .keys import Keys, shown
from .shape import Mask, ModelShape

_GPT2 = {
    "hidden_size": ("hidden_size", "n_embd"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("max_position_embeddings", "n_positions"),
}


def read_transformers(config: Mapping[str, Any]) -> ModelShape:
    name = config.get("model_type")
    if name not in ("gpt2", "llama"):
        raise UnsupportedModelError(f"No reader knows model_type {shown(name)}")
    keys = Keys(config, aliases=_GPT2 if name == "gpt2" else None)
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    kv_heads = keys.optional("num_key_value_heads") or heads
    head_dim = keys.optional("head_dim") or hidden // heads
    width = keys.optional("intermediate_size") if name == "gpt2" else keys.size("intermediate_size")
    layer = blocks.attention(hidden, heads, kv_heads, head_dim, Mask()) + blocks.mlp(
        hidden, width or 4 * hidden, name == "llama"
    )
    return ModelShape(
        name,
        (layer,) * keys.layer_count("num_hidden_layers"),
        (blocks.logits(hidden, keys.size("vocab_size")),),
        max_seq_len=keys.optional("max_position_embeddings"),
    )
