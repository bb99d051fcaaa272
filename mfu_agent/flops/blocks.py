"""The products inside each kind of block: attention, MLPs, experts and recurrent mixers."""

from __future__ import annotations

from dataclasses import replace

from mfu_agent.flops.shape import Layer, Mask, Matmul, Recurrence, Scores, Stage

_ATTENTION = "attention_projections"
_SSM = "ssm_projections"


def _into(component: str, name: str, inputs: int, outputs: int) -> Matmul:
    return Matmul(component, name, inputs, outputs, Stage.MIXER_IN, "outputs")


def _out_of(component: str, name: str, inputs: int, outputs: int) -> Matmul:
    return Matmul(component, name, inputs, outputs, Stage.MIXER_OUT, "inputs")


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
        _into(_ATTENTION, "qkv", hidden, width),
        Scores(heads, head_dim, value_dim, mask),
        _out_of(_ATTENTION, "attention_out", heads * value_dim, hidden),
    )


def cross_attention(hidden: int, heads: int, head_dim: int, queries_per_key: float = 1.0) -> Layer:
    """A decoder's attention to its encoder, counted per encoder token."""
    width = heads * head_dim
    return (
        replace(_into(_ATTENTION, "cross_q", hidden, width), uses=queries_per_key),
        _into(_ATTENTION, "cross_kv", hidden, 2 * width),
        Scores(heads, head_dim, head_dim, Mask(causal=False), uses=queries_per_key),
        replace(_out_of(_ATTENTION, "cross_out", width, hidden), uses=queries_per_key),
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
    queries: Layer = (_into(_ATTENTION, "q", hidden, q_width),)
    if q_rank:
        queries = (
            Matmul(_ATTENTION, "q_down", hidden, q_rank, Stage.MIXER_IN),
            _into(_ATTENTION, "q_up", q_rank, q_width),
        )
    return (
        *queries,
        Matmul(_ATTENTION, "kv_down", hidden, kv_rank + rope_dim, Stage.MIXER_IN),
        _into(_ATTENTION, "kv_up", kv_rank, heads * (nope_dim + value_dim)),
        Scores(heads, nope_dim + rope_dim, value_dim, mask),
        _out_of(_ATTENTION, "attention_out", heads * value_dim, hidden),
    )


def indexer(hidden: int, q_rank: int, heads: int, head_dim: int) -> Layer:
    """DeepSeek-V3.2's chooser of keys. The language-model loss sends it no gradient."""
    return (
        Matmul("indexer", "index_q", q_rank, heads * head_dim, Stage.MIXER_IN, passes=1),
        Matmul("indexer", "index_k", hidden, head_dim + heads, Stage.MIXER_IN, passes=1),
        Scores(heads, head_dim, 1, passes=1, component="indexer"),
    )


def mlp(hidden: int, width: int, gated: bool, component: str = "mlp") -> tuple[Matmul, ...]:
    if not width:
        return ()
    return (
        Matmul(component, "fc1", hidden, width * (2 if gated else 1), Stage.MLP_IN, "outputs"),
        Matmul(component, "fc2", width, hidden, Stage.MLP_OUT, "inputs"),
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
        parts.append(Matmul("latent_projections", "latent_up", latent, hidden, Stage.MLP_OUT))
    routed = mlp(latent or hidden, width, gated, "routed_experts")
    parts += [replace(part, uses=top_k, copies=experts) for part in routed]
    parts += mlp(hidden, shared_width, gated, "shared_experts")
    if shared_gate:
        parts.append(Matmul("shared_expert_gate", "gate", hidden, 1))
    return tuple(parts)


def scan(state_size: int) -> Recurrence:
    """One write and one read of the state a token. What a kernel adds to that is its own."""
    return Recurrence("ssm_scan", 4.0 * state_size)


def convolution(channels: int, kernel: int) -> Recurrence:
    return Recurrence("convolution", 2.0 * channels * kernel)


def mamba1(hidden: int, inner: int, state: int, step_rank: int, kernel: int) -> Layer:
    return (
        _into(_SSM, "ssm_in", hidden, 2 * inner),
        convolution(inner, kernel),
        Matmul(_SSM, "ssm_x", inner, step_rank + 2 * state, Stage.MIXER, "inputs"),
        Matmul(_SSM, "ssm_dt", step_rank, inner, Stage.MIXER, "outputs"),
        scan(inner * state),
        _out_of(_SSM, "ssm_out", inner, hidden),
    )


def mamba2(hidden: int, inner: int, heads: int, state: int, groups: int, kernel: int) -> Layer:
    convolved = inner + 2 * groups * state
    return (
        _into(_SSM, "ssm_in", hidden, inner + convolved + heads),
        convolution(convolved, kernel),
        scan(inner * state),
        _out_of(_SSM, "ssm_out", inner, hidden),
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
        _into(_SSM, "ssm_in", hidden, 2 * keys + 2 * values + gates),
        convolution(2 * keys + values, kernel),
        scan(values * key_dim),
        _out_of(_SSM, "ssm_out", values, hidden),
    )


def kimi_delta(hidden: int, heads: int, head_dim: int, kernel: int) -> Layer:
    """Kimi Delta Attention, whose two gates are of rank `head_dim`."""
    width = heads * head_dim
    return (
        _into(_SSM, "ssm_in", hidden, 3 * width + heads + 2 * head_dim),
        _into(_SSM, "ssm_gates", head_dim, 2 * width),
        convolution(3 * width, kernel),
        scan(width * head_dim),
        _out_of(_SSM, "ssm_out", width, hidden),
    )


def lightning(hidden: int, heads: int, head_dim: int) -> Layer:
    """MiniMax's gated linear attention."""
    width = heads * head_dim
    return (
        _into(_SSM, "ssm_in", hidden, 4 * width),
        scan(width * head_dim),
        _out_of(_SSM, "ssm_out", width, hidden),
    )


def griffin(hidden: int, width: int, heads: int, kernel: int) -> Layer:
    """RecurrentGemma's block, whose two gates are block-diagonal (arXiv:2402.19427)."""
    return (
        _into(_SSM, "ssm_in", hidden, 2 * width),
        convolution(width, kernel),
        _into(_SSM, "ssm_gates", width // heads, 2 * width),
        scan(width),
        _out_of(_SSM, "ssm_out", width, hidden),
    )


def short_convolution(hidden: int, kernel: int) -> Layer:
    """LFM2's gated convolution."""
    return (
        _into(_SSM, "ssm_in", hidden, 3 * hidden),
        convolution(hidden, kernel),
        _out_of(_SSM, "ssm_out", hidden, hidden),
    )


def logits(hidden: int, vocabulary: int) -> Matmul:
    return Matmul("logits", "logits", hidden, vocabulary, Stage.MLP_OUT, "outputs")
