"""Builds a transformers family's recurrent mixer from its keys."""

from __future__ import annotations

from mfu_agent.flops import blocks
from mfu_agent.flops.blocks import SSM, convolution, input_projection, output_projection, scan
from mfu_agent.flops.shape import Layer, Matmul, Position
from mfu_agent.flops.transformers.family_keys import FamilyKeys


def recurrent_mixer(keys: FamilyKeys) -> Layer:
    return _MIXERS[keys.family.recurrent or ""](keys, keys.size("hidden_size"))


def _mamba1(keys: FamilyKeys, hidden: int) -> Layer:
    inner, state = int(keys.factor("expand") * hidden), keys.size("state_size")
    automatic = keys.value("time_step_rank") == "auto"
    step_rank = -(-hidden // 16) if automatic else keys.size("time_step_rank")
    return (
        input_projection(SSM, "ssm_in", hidden, 2 * inner),
        convolution(inner, keys.size("conv_kernel")),
        Matmul(SSM, "ssm_x", inner, step_rank + 2 * state, Position.MIXER, "inputs"),
        Matmul(SSM, "ssm_dt", step_rank, inner, Position.MIXER, "outputs"),
        scan(inner * state),
        output_projection(SSM, "ssm_out", inner, hidden),
    )


def _mamba2(keys: FamilyKeys, hidden: int) -> Layer:
    heads = keys.size("mamba_num_heads" if keys.has("mamba_num_heads") else "num_heads")
    if keys.has("expand"):
        inner = keys.optional("mamba_d_ssm") or int(keys.factor("expand") * hidden)
    else:
        inner = heads * keys.size("mamba_head_dim")
    state, groups = keys.size("state_size"), keys.size("n_groups")
    return blocks.mamba2(hidden, inner, heads, state, groups, keys.size("conv_kernel"))


def _gated_delta_net(keys: FamilyKeys, hidden: int) -> Layer:
    # OLMo works out the sizes that other families have defaults for.
    heads = keys.size("num_attention_heads")
    key_heads = keys.size_or("linear_num_key_heads", heads)
    key_dim = keys.size_or("linear_key_head_dim", int(0.75 * hidden / key_heads))
    return blocks.gated_delta_net(
        hidden,
        key_heads=key_heads,
        key_dim=key_dim,
        value_heads=keys.size_or("linear_num_value_heads", heads),
        value_dim=keys.size_or("linear_value_head_dim", 2 * key_dim),
        kernel=keys.size("conv_kernel"),
    )


def _kimi_delta(keys: FamilyKeys, hidden: int) -> Layer:
    """Kimi Delta Attention, whose two gates are of rank `head_dim`."""
    heads, head_dim = keys.size("linear_num_heads"), keys.size("linear_head_dim")
    width = heads * head_dim
    return (
        input_projection(SSM, "ssm_in", hidden, 3 * width + heads + 2 * head_dim),
        input_projection(SSM, "ssm_gates", head_dim, 2 * width),
        convolution(3 * width, keys.size("conv_kernel")),
        scan(width * head_dim),
        output_projection(SSM, "ssm_out", width, hidden),
    )


def _lightning(keys: FamilyKeys, hidden: int) -> Layer:
    """MiniMax's gated linear attention."""
    heads = keys.size("num_attention_heads")
    head_dim = keys.optional("head_dim") or hidden // heads
    return (
        input_projection(SSM, "ssm_in", hidden, 4 * heads * head_dim),
        scan(heads * head_dim * head_dim),
        output_projection(SSM, "ssm_out", heads * head_dim, hidden),
    )


def _griffin(keys: FamilyKeys, hidden: int) -> Layer:
    """RecurrentGemma's block, whose two gates are block-diagonal (arXiv:2402.19427)."""
    width, heads = keys.optional("lru_width") or hidden, keys.size("num_attention_heads")
    return (
        input_projection(SSM, "ssm_in", hidden, 2 * width),
        convolution(width, keys.size("conv1d_width")),
        input_projection(SSM, "ssm_gates", width // heads, 2 * width),
        scan(width),
        output_projection(SSM, "ssm_out", width, hidden),
    )


def _convolution(keys: FamilyKeys, hidden: int) -> Layer:
    """LFM2's gated convolution."""
    return (
        input_projection(SSM, "ssm_in", hidden, 3 * hidden),
        convolution(hidden, keys.size("conv_kernel")),
        output_projection(SSM, "ssm_out", hidden, hidden),
    )


_MIXERS = {
    "mamba1": _mamba1,
    "mamba2": _mamba2,
    "gated_delta_net": _gated_delta_net,
    "kimi_delta": _kimi_delta,
    "lightning": _lightning,
    "griffin": _griffin,
    "convolution": _convolution,
}
