"""FLOPs of a shape: by component, by layer, and for each training step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

from mfu_agent.flops.recompute import Recompute
from mfu_agent.flops.shape import Layer, Mask, ModelShape, Scores

ATTENTION_CONVENTIONS = ("mask", "half", "full")


class StepFlops(NamedTuple):
    """Model FLOPs, forward and backward, and the hardware FLOPs that recomputation adds."""

    linear: float
    scores: float
    recomputed_linear: float
    recomputed_scores: float

    @property
    def model(self) -> float:
        return self.linear + self.scores

    @property
    def hardware(self) -> float:
        return self.model + self.recomputed_linear + self.recomputed_scores


class StepCounter:
    """Counts the FLOPs of one model's steps. It sums the layers once, so each count is cheap."""

    def __init__(
        self, shape: ModelShape, attention: str = "mask", recompute: Recompute | None = None
    ) -> None:
        check_convention(attention)
        self.shape = shape
        self.attention = attention
        self._linear = self._recomputed_linear = 0.0
        # The FLOPs of one query-key pair, summed over the layers that have each mask.
        pair_flops: dict[Mask, float] = defaultdict(float)
        recomputed: dict[Mask, float] = defaultdict(float)
        for part in shape.parts():
            if isinstance(part, Scores):
                pair_flops[part.mask] += part.forward_flops_per_pair * part.passes
            else:
                self._linear += part.forward_flops * part.passes
        for part in (recompute or Recompute()).repeated(shape):
            if isinstance(part, Scores):
                recomputed[part.mask] += part.forward_flops_per_pair
            else:
                self._recomputed_linear += part.forward_flops
        self._masks = [(mask, flops, recomputed[mask]) for mask, flops in pair_flops.items()]
        self.has_windows = attention == "mask" and any(
            mask.window or mask.chunk for mask in pair_flops
        )

    def per_token(self, seq_len: float) -> StepFlops:
        """FLOPs of one token, averaged over a sequence of `seq_len`."""
        _check_length(seq_len)
        total = self.packed((seq_len,))
        scores, recomputed_scores = total.scores / seq_len, total.recomputed_scores / seq_len
        return StepFlops(self._linear, scores, self._recomputed_linear, recomputed_scores)

    def packed(self, seq_lens: Iterable[float]) -> StepFlops:
        """Total FLOPs of documents that don't attend to each other."""
        lengths = list(seq_lens)
        if lengths and min(lengths) < 0:
            raise ValueError(f"seq_lens holds a negative length, {min(lengths)}.")
        return self._total(sum(lengths), sum(map(mul, lengths, lengths)), lengths)

    def packed_sums(self, tokens: float, squared_lengths_sum: float) -> StepFlops | None:
        """Like `packed`, from sums alone. None for windowed attention, which needs each length."""
        return None if self.has_windows else self._total(tokens, squared_lengths_sum, ())

    def _total(self, tokens: float, squares: float, lengths: Sequence[float]) -> StepFlops:
        longest = max(lengths, default=0) if self.has_windows else 0
        scores = recomputed = 0.0
        for mask, pair_flops, recomputed_pair_flops in self._masks:
            if longest > (mask.window or mask.chunk or longest):
                pairs = sum(map(mask.pairs, lengths))
            else:
                pairs = _unwindowed_pairs(mask, tokens, squares, self.attention)
            scores += pairs * pair_flops
            recomputed += pairs * recomputed_pair_flops
        return StepFlops(
            tokens * self._linear, scores, tokens * self._recomputed_linear, recomputed
        )


def layer_breakdown(layer: Layer, seq_len: float, attention: str = "mask") -> dict[str, float]:
    """Model FLOPs per token by component, for one layer of a shape or for its head."""
    check_convention(attention)
    _check_length(seq_len)
    flops: dict[str, float] = defaultdict(float)
    for part in layer:
        if not isinstance(part, Scores):
            flops[part.component] += part.forward_flops * part.passes
            continue
        pairs = counted_pairs(part.mask, seq_len, attention)
        flops[part.component] += part.forward_flops_per_pair * part.passes * pairs / seq_len
    return dict(flops)


def breakdown(shape: ModelShape, seq_len: float, attention: str = "mask") -> dict[str, float]:
    """Model FLOPs per token by component, for the whole model."""
    return layer_breakdown(tuple(shape.parts()), seq_len, attention)


def counted_pairs(mask: Mask, length: float, attention: str) -> float:
    """The query-key pairs of one document that count under a convention."""
    if attention == "mask":
        return mask.pairs(length)
    return _unwindowed_pairs(mask, length, length * length, attention)


def check_convention(attention: object) -> None:
    if attention not in ATTENTION_CONVENTIONS:
        raise ValueError(f"attention must be 'mask', 'half' or 'full', not {attention!r}.")


def _check_length(seq_len: float) -> None:
    if not 0 < seq_len < math.inf:
        raise ValueError(f"seq_len must be positive, not {seq_len!r}.")


def _unwindowed_pairs(mask: Mask, tokens: float, squares: float, attention: str) -> float:
    if attention == "full" or not mask.causal:
        return squares
    return squares / 2 if attention == "half" else (squares + tokens) / 2
