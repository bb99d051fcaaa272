"""Recognises the pattern in an attention mask that a model really built."""

from __future__ import annotations

from typing import Any

from mfu_agent.flops import Mask

_MASKED_OUT = -9999.0  # old models add -10000, new ones the lowest float


def recognise(mask: Any, *, true_is_masked: bool) -> Mask | None:
    """The pattern of a square mask, boolean or additive. None if the pattern is unknown."""
    square = mask.reshape(-1, *mask.shape[-2:])[0]
    if square.is_floating_point():
        allowed = square > _MASKED_OUT
    else:
        allowed = ~square if true_is_masked else square
    length = allowed.shape[0]
    # Summed by row, so that no temporary is wider than the mask itself.
    keys_per_row = [int(row.count_nonzero()) for row in allowed]
    widest, first = max(keys_per_row), keys_per_row[0]
    candidates = (
        Mask(causal=False),
        Mask(),
        Mask(window=widest),
        Mask(chunk=widest),
        Mask(causal=False, window=first),
    )
    pairs, is_causal = sum(keys_per_row), first == 1
    matches = (m for m in candidates if m.causal == is_causal and m.pairs(length) == pairs)
    return next(matches, None) if pairs else None
