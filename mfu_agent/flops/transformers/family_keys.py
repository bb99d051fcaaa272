"""Reads a transformers config by one set of key names, with transformers' defaults."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from mfu_agent.flops.errors import OwnCodeError, UnsupportedModelError
from mfu_agent.flops.keys import Keys, shown
from mfu_agent.flops.transformers.family import Family

# The name that this package uses for a size, and the names that some families use instead. If a
# config has several of these, the last one listed wins.
SYNONYMS = {
    "hidden_size": "n_embd d_model dim n_embed",
    "num_hidden_layers": "n_layer n_layers num_layers encoder_layers",
    "num_attention_heads": "n_head n_heads num_heads attention_heads encoder_attention_heads",
    "num_key_value_heads": "num_kv_heads attn_config.kv_n_heads",
    "head_dim": "d_kv kv_channels",
    "intermediate_size": (
        "n_inner ffn_dim ffn_hidden_size dff d_ff hidden_dim encoder_ffn_dim "
        "ffn_config.ffn_hidden_size"
    ),
    "max_position_embeddings": "n_positions max_seq_len",
    "embedding_size": "word_embed_proj_dim",
    "sliding_window": "window_size attention_window_size",
    "layer_types": "layers_block_type",
    "decoder_layers": "num_decoder_layers",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts ffn_config.moe_num_experts",
    "num_experts_per_tok": "moe_k moe_topk top_k_experts ffn_config.moe_top_k",
    "n_shared_experts": "num_shared_experts moe_num_shared_experts",
    "shared_intermediate_size": (
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "dense_intermediate_size": (
        "intermediate_size_mlp prefix_dense_intermediate_size first_dense_intermediate_size"
    ),
    "state_size": "ssm_state_size mamba_d_state",
    "expand": "mamba_expand",
    "n_groups": "mamba_n_groups",
    "time_step_rank": "mamba_dt_rank",
    "mamba_num_heads": "mamba_n_heads",
    "conv_kernel": (
        "mamba_d_conv conv_L_cache linear_conv_kernel_dim linear_attn_config.short_conv_kernel_size"
    ),
    "linear_head_dim": "linear_attn_config.head_dim",
    "linear_num_heads": "linear_attn_config.num_heads",
}

# A saved config that lacks one of these keys is damaged, and a default would hide the damage.
ESSENTIAL = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "vocab_size",
)

# These keys change the FLOPs. If the family has no such key, the config is for other code.
_OWN_CODE_KEYS = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "kv_lora_rank",
    "moe_latent_size",
    "block_configs",
    "cross_attention_layers",
    # Kimi K3, which is saved as kimi_linear.
    "routed_expert_hidden_size",
    "mla_use_output_gate",
    "linear_attn_config.use_full_rank_gate",
    # Draft models for speculative decoding, which are saved with their target's model_type.
    "draft_vocab_size",
    "eagle_config",
    "dflash_config",
)
_FIXED: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "use_bidirectional_attention": (False, "vision"),
    "is_folding_model": (False,),
    "pruned_heads": ({},),
}


class FamilyKeys(Keys):
    """Holds only the keys that the family's model reads, since transformers ignores the rest."""

    def __init__(
        self, config: Mapping[str, Any], model_type: str, family: Family, *, is_nested: bool
    ) -> None:
        """transformers may leave the keys that have default values out of a nested config."""
        known = transformers_defaults()["families"][model_type]
        defaults = {**known["defaults"], **family.extra}
        if family.head_dim:
            defaults.setdefault("head_dim", None)
        aliases = {}
        for name in defaults.keys() | SYNONYMS.keys():
            fields = [key for key in (name, *SYNONYMS.get(name, "").split()) if key in defaults]
            if fields:
                aliases[name] = [*known["aliases"].get(fields[0], ()), *reversed(fields)]
                defaults[name] = defaults[fields[0]]
        for name in family.unused:
            del aliases[name], defaults[name]
        stated = _flattened(config)
        for key in known.get("never_null", ()):
            if Keys(stated).get(key) is None:
                stated.pop(key, None)
        spellings = {spelling for names in aliases.values() for spelling in names}
        _refuse_unmodelled(Keys(stated), model_type, family, spellings, "num_experts" in aliases)
        super().__init__(
            {key: value for key, value in stated.items() if key in spellings},
            defaults,
            aliases,
            () if is_nested else ESSENTIAL,
        )
        self.family = family

    def has(self, key: str) -> bool:
        return key in self._aliases or key in self.family.derived

    def resolved(self, key: str, minimum: int = 1) -> int | None:
        """A size that the config states, or that the family derives from other keys."""
        derive = self.family.derived.get(key)
        return derive(self) if derive else self.optional(key, minimum)


@functools.cache
def transformers_defaults() -> dict[str, Any]:
    """Written by benchmarks/flops_defaults.py from transformers' config classes."""
    with open(os.path.join(os.path.dirname(__file__), "defaults.json"), "rb") as file:
        table: dict[str, Any] = json.load(file)
    return table


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(config)
    for outer, section in config.items():
        if isinstance(section, Mapping):
            flat.update({f"{outer}.{inner}": value for inner, value in section.items()})
    return flat


def _refuse_unmodelled(
    keys: Keys, model_type: str, family: Family, known: set[str], has_experts: bool
) -> None:
    def refuse(key: str, *, is_own_code: bool = False) -> None:
        reason = f"The FLOPs of {model_type} with {key}={shown(keys.get(key))} are not modelled"
        raise OwnCodeError(reason) if is_own_code else UnsupportedModelError(reason)

    if "per_layer_config" not in known and keys.is_set("per_layer_config"):
        refuse("per_layer_config")
    for key in _OWN_CODE_KEYS:
        if key not in known and keys.is_set(key) and not (has_experts and "experts" in key):
            refuse(key, is_own_code=True)
    fixed = {**_FIXED, "is_causal": (family.layout != "encoder",), **family.fixed}
    for key, allowed in fixed.items():
        value = keys.get(key)
        if value is None or value in allowed:
            continue
        if str(value).strip().lower() not in [str(choice).lower() for choice in allowed]:
            refuse(key, is_own_code=key in family.fixed and keys.is_set("auto_map"))
