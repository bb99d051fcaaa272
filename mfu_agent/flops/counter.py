"""FLOPs of a shape: by component, by layer, and for each training step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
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
    """Counts steps of one model. The layers are summed once, here, and never again."""

    def __init__(
        self, shape: ModelShape, attention: str = "mask", recompute: Recompute | None = None
    ) -> None:
        check_convention(attention)
        self.shape = shape
        self.attention = attention
        self._linear = 0.0
        self._recomputed_linear = 0.0
        per_pair: dict[Mask, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for part in shape.parts():
            if isinstance(part, Scores):
                per_pair[part.mask][0] += part.forward_flops_per_pair * part.passes
            else:
                self._linear += part.forward_flops * part.passes
        for part, share in (recompute or Recompute()).repeated(shape):
            if isinstance(part, Scores):
                per_pair[part.mask][1] += part.forward_flops_per_pair * share
            else:
                self._recomputed_linear += part.forward_flops * share
        self._per_pair = [(mask, model, extra) for mask, (model, extra) in per_pair.items()]
        self._local = attention == "mask" and any(mask.window or mask.chunk for mask in per_pair)

    def per_token(self, seq_len: float) -> StepFlops:
        """FLOPs of one token, averaged over a sequence of `seq_len`."""
        _check_length(seq_len)
        _, scores, _, recomputed_scores = self.packed((seq_len,))
        return StepFlops(
            self._linear, scores / seq_len, self._recomputed_linear, recomputed_scores / seq_len
        )

    def packed(self, seq_lens: Iterable[float]) -> StepFlops:
        """Total FLOPs of documents that don't attend to each other."""
        lengths = list(seq_lens)
        if lengths and min(lengths) < 0:
            raise ValueError(f"seq_lens holds a negative length, {min(lengths)}.")
        tokens = sum(lengths)
        squares = sum([length * length for length in lengths])
        longest = max(lengths, default=0)

        def pairs(mask: Mask) -> float:
            if self._local and longest > (mask.window or mask.chunk or longest):
                return sum(map(mask.pairs, lengths))
            return _unbounded_pairs(mask, tokens, squares, self.attention)

        return self._total(tokens, [pairs(mask) for mask, _, _ in self._per_pair])

    def packed_sums(self, tokens: float, squared_lengths_sum: float) -> StepFlops | None:
        """As `packed`, from the sums of lengths and of their squares. None if windows need more."""
        if self._local:
            return None
        return self._total(
            tokens,
            [
                _unbounded_pairs(mask, tokens, squared_lengths_sum, self.attention)
                for mask, _, _ in self._per_pair
            ],
        )

    def _total(self, tokens: float, pairs: list[float]) -> StepFlops:
        scores = recomputed = 0.0
        for count, (_, model, extra) in zip(pairs, self._per_pair, strict=True):
            scores += count * model
            recomputed += count * extra
        return StepFlops(
            tokens * self._linear, scores, tokens * self._recomputed_linear, recomputed
        )


def layer_breakdown(layer: Layer, seq_len: float, attention: str = "mask") -> dict[str, float]:
    """Model FLOPs a token by component, for one of `layers` or `mtp_layers`, or for `head`."""
    check_convention(attention)
    _check_length(seq_len)
    flops: dict[str, float] = defaultdict(float)
    for part in layer:
        if not isinstance(part, Scores):
            flops[part.component] += part.forward_flops * part.passes
            continue
        if attention == "mask":
            pairs = part.mask.pairs(seq_len)
        else:
            pairs = _unbounded_pairs(part.mask, seq_len, seq_len * seq_len, attention)
        flops[part.component] += part.forward_flops_per_pair * part.passes * pairs / seq_len
    return dict(flops)


def breakdown(shape: ModelShape, seq_len: float, attention: str = "mask") -> dict[str, float]:
    """Model FLOPs a token by component, for the whole model."""
    return layer_breakdown(tuple(shape.parts()), seq_len, attention)


def check_convention(attention: object) -> None:
    if attention not in ATTENTION_CONVENTIONS:
        raise ValueError(f"attention must be 'mask', 'half' or 'full', not {attention!r}.")


def _check_length(seq_len: float) -> None:
    if not 0 < seq_len < math.inf:
        raise ValueError(f"seq_len must be positive, not {seq_len!r}.")


def _unbounded_pairs(mask: Mask, tokens: float, squares: float, attention: str) -> float:
    if attention == "full" or not mask.causal:
        return squares
    return squares / 2 if attention == "half" else (squares + tokens) / 2
