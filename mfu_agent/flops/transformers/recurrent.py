"""Builds a transformers family's recurrent mixer from its keys."""

from __future__ import annotations

from mfu_agent.flops import blocks
from mfu_agent.flops.shape import Layer
from mfu_agent.flops.transformers.family_keys import FamilyKeys


def recurrent_mixer(keys: FamilyKeys) -> Layer:
    return _MIXERS[keys.family.recurrent or ""](keys, keys.size("hidden_size"))


def _mamba1(keys: FamilyKeys, hidden: int) -> Layer:
    automatic = keys.value("time_step_rank") == "auto"
    return blocks.mamba1(
        hidden,
        int(keys.factor("expand") * hidden),
        keys.size("state_size"),
        -(-hidden // 16) if automatic else keys.size("time_step_rank"),
        keys.size("conv_kernel"),
    )


def _mamba2(keys: FamilyKeys, hidden: int) -> Layer:
    heads = keys.size("mamba_num_heads" if keys.has("mamba_num_heads") else "num_heads")
    if keys.has("expand"):
        inner = keys.optional("mamba_d_ssm") or int(keys.factor("expand") * hidden)
    else:
        inner = heads * keys.size("mamba_head_dim")
    return blocks.mamba2(
        hidden,
        inner,
        heads,
        keys.size("state_size"),
        keys.size("n_groups"),
        keys.size("conv_kernel"),
    )


def _gated_delta_net(keys: FamilyKeys, hidden: int) -> Layer:
    def size(key: str, derived: int) -> int:
        """OLMo derives the sizes that other families have defaults for."""
        return derived if keys.value(key) is None else keys.size(key)

    heads = keys.size("num_attention_heads")
    key_heads = size("linear_num_key_heads", heads)
    key_dim = size("linear_key_head_dim", int(0.75 * hidden / key_heads))
    return blocks.gated_delta_net(
        hidden,
        key_heads=key_heads,
        key_dim=key_dim,
        value_heads=size("linear_num_value_heads", heads),
        value_dim=size("linear_value_head_dim", 2 * key_dim),
        kernel=keys.size("conv_kernel"),
    )


def _kimi_delta(keys: FamilyKeys, hidden: int) -> Layer:
    return blocks.kimi_delta(
        hidden,
        keys.size("linear_num_heads"),
        keys.size("linear_head_dim"),
        keys.size("conv_kernel"),
    )


def _lightning(keys: FamilyKeys, hidden: int) -> Layer:
    heads = keys.size("num_attention_heads")
    return blocks.lightning(hidden, heads, keys.optional("head_dim") or hidden // heads)


def _griffin(keys: FamilyKeys, hidden: int) -> Layer:
    width, heads = keys.optional("lru_width") or hidden, keys.size("num_attention_heads")
    return blocks.griffin(hidden, width, heads, keys.size("conv1d_width"))


def _convolution(keys: FamilyKeys, hidden: int) -> Layer:
    return blocks.short_convolution(hidden, keys.size("conv_kernel"))


_MIXERS = {
    "mamba1": _mamba1,
    "mamba2": _mamba2,
    "gated_delta_net": _gated_delta_net,
    "kimi_delta": _kimi_delta,
    "lightning": _lightning,
    "griffin": _griffin,
    "convolution": _convolution,
}
