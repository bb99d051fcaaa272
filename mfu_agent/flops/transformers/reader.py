"""Reads a transformers config into a shape, without transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mfu_agent.flops import blocks
from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.keys import Keys, shown
from mfu_agent.flops.shape import TEXT_ONLY_NOTE, Layer, Mask, Matmul, ModelShape, Position
from mfu_agent.flops.transformers import architectures
from mfu_agent.flops.transformers.families import FAMILIES, SAME_AS
from mfu_agent.flops.transformers.family_keys import FamilyKeys, transformers_defaults
from mfu_agent.flops.transformers.gemma4 import gemma4_layers
from mfu_agent.flops.transformers.layers import build_layers, head_size

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_GPT2_SIZES = {"n_embd", "n_layer", "n_head", "vocab_size"}
_GPT2_OTHERS = {"n_inner", "n_positions", "n_ctx", "block_size", "dropout", "bias", "model_type"}
_MTP_KEYS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
)


def read_transformers(config: Mapping[str, Any], *, logits: bool | None = None) -> ModelShape:
    """`logits` says whether the model has a language-model head. If None, the config decides."""
    text, model_type = _text_part(config)
    known_type = SAME_AS.get(model_type, model_type)
    family = FAMILIES.get(known_type)
    if family is None:
        raise UnsupportedModelError(f"FLOPs can't be counted from a {shown(model_type)} config")
    nested = text is not config
    keys = FamilyKeys(text, known_type, family, is_nested=nested)
    max_seq_len = keys.optional("max_position_embeddings", minimum=-1) or 0
    if keys.defaulted:  # The family's default limit may not be this checkpoint's.
        max_seq_len = 0
        keys.defaulted.clear()
    notes = [TEXT_ONLY_NOTE] if nested or "vision_config" in config else []
    saved = architectures.saved_class(config) if logits is None else ""
    if family.layout == "encoder_decoder":
        if architectures.is_one_half(saved) and not nested:
            raise UnsupportedModelError(f"{shown(saved)} is one half of an encoder-decoder")
        layers = _encoder_decoder_layers(keys)
        notes.append("encoder and decoder both take seq_len tokens")
    else:
        layers = gemma4_layers(keys) if family.layout == "gemma4" else build_layers(keys)
    if logits is None:
        logits = not architectures.lacks_logits(saved, is_encoder=family.layout == "encoder")
        if not logits:
            notes.append(f"no logits, as architectures names {shown(saved)}")
        elif architectures.is_headless(saved):
            notes.append(f"logits are counted, though architectures names {shown(saved)}")
    if Keys(text).is_set("auto_map"):
        notes.append(f"counted as transformers' {known_type}: the model's own code is not read")
    head = _embedding_projections(keys) + (_language_head(keys) if logits else ())
    if any(Keys(text).is_set(key) for key in _MTP_KEYS):
        notes.append("multi-token prediction is left out, as transformers does not train it")
    if keys.defaulted:
        taken = ", ".join(f"{key}={value}" for key, value in keys.defaulted.items())
        notes.append(f"transformers' defaults taken for {taken}")
    return ModelShape(
        Keys(config).text("model_type") or model_type,
        tuple(layers),
        head,
        max_seq_len=max_seq_len if max_seq_len > 0 else None,
        notes=tuple(notes),
    )


def _text_part(
    config: Mapping[str, Any], depth: int = 0, outer_type: str = ""
) -> tuple[Mapping[str, Any], str]:
    """The language model's own config, and its type."""
    model_type = Keys(config).text("model_type") or ""
    # An assistant is a draft model for speculative decoding, which borrows its target's layers.
    if model_type in FAMILIES or "assistant" in model_type:
        return config, model_type
    text_defaults = transformers_defaults()["multimodal"].get(model_type, {})
    for name in _TEXT_SECTIONS:
        section = config.get(name)
        if isinstance(section, Mapping) and depth < 3:
            section_type = Keys(section).text("model_type")
            usual_type = text_defaults.get("model_type")
            if section_type in (None, model_type, usual_type):
                section = {**text_defaults, **section, "model_type": usual_type or section_type}
            return _text_part(section, depth + 1, model_type or outer_type)
    if text_defaults and "hidden_size" in config:  # An old config, with no text section.
        return dict(config), text_defaults["model_type"]
    if model_type:
        return config, model_type
    if _GPT2_SIZES <= config.keys() <= _GPT2_SIZES | _GPT2_OTHERS:
        return config, "gpt2"
    if outer_type:
        raise UnsupportedModelError(f"FLOPs can't be counted from a {shown(outer_type)} config")
    raise UnsupportedModelError("The config has no model_type, so its architecture is unknown")


def _encoder_decoder_layers(keys: FamilyKeys) -> list[Layer]:
    hidden, head_dim = keys.size("hidden_size"), head_size(keys)
    heads, width = keys.size("num_attention_heads"), keys.size("intermediate_size")
    gated = (keys.text("feed_forward_proj") or "").startswith("gated")
    encoder = blocks.attention(hidden, heads, heads, head_dim, Mask(causal=False))
    encoder += blocks.mlp(hidden, width, gated)
    encoders = decoders = keys.layer_count("num_hidden_layers")
    if keys.value("decoder_layers") is not None:
        decoders = keys.layer_count("decoder_layers")
    if keys.has("decoder_attention_heads"):
        heads, width = keys.size("decoder_attention_heads"), keys.size("decoder_ffn_dim")
        head_dim = hidden // heads
    decoder = blocks.attention(hidden, heads, heads, head_dim, Mask())
    decoder += blocks.cross_attention(hidden, heads, head_dim) + blocks.mlp(hidden, width, gated)
    return [encoder] * encoders + [decoder] * decoders


def _embedding_size(keys: FamilyKeys) -> int:
    return keys.size_or("embedding_size", keys.size("hidden_size"))


def _embedding_projections(keys: FamilyKeys) -> Layer:
    hidden, embedding = keys.size("hidden_size"), _embedding_size(keys)
    if embedding == hidden and not keys.has("inner_group_num"):  # ALBERT always projects
        return ()
    inwards = Matmul("embedding_projections", "project_in", embedding, hidden, Position.MIXER_IN)
    if keys.family.head_transform:
        return (inwards,)
    return inwards, Matmul("embedding_projections", "project_out", hidden, embedding)


def _language_head(keys: FamilyKeys) -> Layer:
    embedding = _embedding_size(keys)
    logits = blocks.logits(embedding, keys.size("vocab_size"))
    if not keys.family.head_transform:
        return (logits,)
    return Matmul("mlm_transform", "transform", keys.size("hidden_size"), embedding), logits
