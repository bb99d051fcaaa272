"""The products inside each kind of block: attention, MLPs, experts and recurrent mixers."""

from __future__ import annotations

from dataclasses import replace

from mfu_agent.flops.shape import Layer, Mask, Matmul, Position, Recurrence, Scores

ATTENTION = "attention_projections"
SSM = "ssm_projections"


def input_projection(component: str, name: str, inputs: int, outputs: int) -> Matmul:
    return Matmul(component, name, inputs, outputs, Position.MIXER_IN, "outputs")


def output_projection(component: str, name: str, inputs: int, outputs: int) -> Matmul:
    return Matmul(component, name, inputs, outputs, Position.MIXER_OUT, "inputs")


def attention(
    hidden: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    mask: Mask,
    *,
    gate_width: int = 0,
    value_dim: int | None = None,
) -> Layer:
    """Multi-head or grouped-query attention, with an output gate of `gate_width` channels."""
    value_dim = value_dim or head_dim
    width = (heads + kv_heads) * head_dim + kv_heads * value_dim + gate_width
    return (
        input_projection(ATTENTION, "qkv", hidden, width),
        Scores(heads, head_dim, value_dim, mask),
        output_projection(ATTENTION, "attention_out", heads * value_dim, hidden),
    )


def cross_attention(hidden: int, heads: int, head_dim: int, queries_per_key: float = 1.0) -> Layer:
    """A decoder's attention to its encoder, counted per encoder token."""
    width = heads * head_dim
    return (
        replace(input_projection(ATTENTION, "cross_q", hidden, width), uses=queries_per_key),
        input_projection(ATTENTION, "cross_kv", hidden, 2 * width),
        Scores(heads, head_dim, head_dim, Mask(causal=False), uses=queries_per_key),
        replace(output_projection(ATTENTION, "cross_out", width, hidden), uses=queries_per_key),
    )


def latent_attention(
    hidden: int,
    heads: int,
    mask: Mask,
    *,
    q_rank: int | None,
    kv_rank: int,
    nope_dim: int,
    rope_dim: int,
    value_dim: int,
) -> Layer:
    """Multi-head latent attention as it is trained, not absorbed (arXiv:2405.04434)."""
    q_width = heads * (nope_dim + rope_dim)
    queries: Layer = (input_projection(ATTENTION, "q", hidden, q_width),)
    if q_rank:
        queries = (
            Matmul(ATTENTION, "q_down", hidden, q_rank, Position.MIXER_IN),
            input_projection(ATTENTION, "q_up", q_rank, q_width),
        )
    return (
        *queries,
        Matmul(ATTENTION, "kv_down", hidden, kv_rank + rope_dim, Position.MIXER_IN),
        input_projection(ATTENTION, "kv_up", kv_rank, heads * (nope_dim + value_dim)),
        Scores(heads, nope_dim + rope_dim, value_dim, mask),
        output_projection(ATTENTION, "attention_out", heads * value_dim, hidden),
    )


def indexer(hidden: int, q_rank: int, heads: int, head_dim: int) -> Layer:
    """DeepSeek-V3.2's indexer, which picks keys. It gets no gradient from the main loss."""
    return (
        Matmul("indexer", "index_q", q_rank, heads * head_dim, Position.MIXER_IN, passes=1),
        Matmul("indexer", "index_k", hidden, head_dim + heads, Position.MIXER_IN, passes=1),
        Scores(heads, head_dim, 1, passes=1, component="indexer"),
    )


def mlp(hidden: int, width: int, gated: bool, component: str = "mlp") -> tuple[Matmul, ...]:
    if not width:
        return ()
    return (
        Matmul(component, "fc1", hidden, width * (2 if gated else 1), Position.MLP_IN, "outputs"),
        Matmul(component, "fc2", width, hidden, Position.MLP_OUT, "inputs"),
    )


def mixture(
    hidden: int,
    width: int,
    gated: bool,
    *,
    experts: int,
    top_k: int,
    shared_width: int = 0,
    shared_gate: bool = False,
    latent: int | None = None,
) -> Layer:
    """Routed experts, which work in `latent` channels if given, and any shared ones."""
    parts = [Matmul("router", "router", hidden, experts)]
    if latent:
        parts.append(Matmul("latent_projections", "latent_down", hidden, latent))
        parts.append(Matmul("latent_projections", "latent_up", latent, hidden, Position.MLP_OUT))
    routed = mlp(latent or hidden, width, gated, "routed_experts")
    parts += [replace(part, uses=top_k, copies=experts) for part in routed]
    parts += mlp(hidden, shared_width, gated, "shared_experts")
    if shared_gate:
        parts.append(Matmul("shared_expert_gate", "gate", hidden, 1))
    return tuple(parts)


def scan(state_size: int) -> Recurrence:
    """Counts one write and one read of the state per token, and none of a kernel's extra work."""
    return Recurrence("ssm_scan", 4.0 * state_size)


def convolution(channels: int, kernel: int) -> Recurrence:
    return Recurrence("convolution", 2.0 * channels * kernel)


def mamba2(hidden: int, inner: int, heads: int, state: int, groups: int, kernel: int) -> Layer:
    convolved = inner + 2 * groups * state
    return (
        input_projection(SSM, "ssm_in", hidden, inner + convolved + heads),
        convolution(convolved, kernel),
        scan(inner * state),
        output_projection(SSM, "ssm_out", inner, hidden),
    )


def gated_delta_net(
    hidden: int,
    *,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    kernel: int,
    channel_gates: bool = False,
) -> Layer:
    """Gated DeltaNet (arXiv:2412.06464). Its second version has gates for each channel."""
    keys, values = key_heads * key_dim, value_heads * value_dim
    gates = 2 * keys + values if channel_gates else 2 * value_heads
    return (
        input_projection(SSM, "ssm_in", hidden, 2 * keys + 2 * values + gates),
        convolution(2 * keys + values, kernel),
        scan(values * key_dim),
        output_projection(SSM, "ssm_out", values, hidden),
    )


def logits(hidden: int, vocabulary: int) -> Matmul:
    return Matmul("logits", "logits", hidden, vocabulary, Position.MLP_OUT, "outputs")
