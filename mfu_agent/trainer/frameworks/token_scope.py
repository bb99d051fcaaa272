"""Decides whether a Megatron loop reports one replica's tokens or the global batch's."""

from __future__ import annotations


def decide_scope(
    tokens: float, batch: tuple[int, int] | None, seq_len: int | None, packed_tokens: float | None
) -> tuple[str | None, str]:
    """The scope, or None if it can't be told, and a sentence that says why.

    `batch` is Megatron's count of sequences: one replica's, and all replicas'.
    """
    if batch is None or seq_len is None:
        return "replica", (
            "Megatron's batch size is not known here, so tokens are taken as one data-parallel "
            'replica\'s. If they are the global batch, pass token_scope="global".'
        )
    replica, whole = batch[0] * seq_len, batch[1] * seq_len
    if replica == whole:
        return "replica", "Megatron has one replica, so tokens are the whole batch's."
    if tokens in (whole, packed_tokens):
        return "global", f"{tokens:.0f} tokens a step match Megatron's global batch."
    if tokens == replica:
        return "replica", f"{tokens:.0f} tokens a step match the batch of one Megatron replica."
    return None, (
        f"{tokens:.0f} tokens a step match neither one Megatron replica's batch ({replica}) nor "
        f"the global batch ({whole}): set MFU_AGENT_TOKEN_SCOPE, or init's token_scope, to "
        "replica or global."
    )
