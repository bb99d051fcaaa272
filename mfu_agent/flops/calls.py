"""Counts one call of a model, whose encoder, decoder and head may each take other tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mfu_agent.flops.counter import StepCounter, StepFlops
from mfu_agent.flops.recompute import Recompute
from mfu_agent.flops.shape import Layer, Matmul, ModelShape, Part, Scores


class CallCounter:
    def __init__(self, shape: ModelShape, attention: str, recompute: Recompute) -> None:
        def counter(tower: str) -> StepCounter:
            layers = tuple(
                tuple(part for part in layer if _tower(layer, part) == tower)
                for layer in shape.layers
            )
            head = tuple(part for part in shape.head if _head_tower(part) == tower)
            return StepCounter(ModelShape(shape.name, layers, head), attention, recompute)

        self.has_decoder = has_decoder(shape)
        self._tokens, self._targets = counter("tokens"), counter("targets")
        self._cross, self._head = counter("cross"), counter("head").per_token(1)
        self.has_windows = self._tokens.has_windows

    def count(
        self,
        lengths: Sequence[int],
        target_lengths: Sequence[int] = (),
        head_tokens: float | None = None,
    ) -> StepFlops:
        """The head takes every token, or every target, unless `head_tokens` says how many."""
        if head_tokens is None:
            head_tokens = sum(target_lengths if self.has_decoder else lengths)
        layers = self._tokens.packed(lengths)
        if self.has_decoder:
            cross = self._cross.packed((cross_pairs(lengths, target_lengths) ** 0.5,))
            towers = layers, self._targets.packed(target_lengths), cross
            layers = StepFlops(*map(sum, zip(*towers, strict=True)))
        return StepFlops(
            layers.linear + head_tokens * self._head.linear,
            layers.scores,
            layers.recomputed_linear + head_tokens * self._head.recomputed_linear,
            layers.recomputed_scores,
        )


def cross_pairs(lengths: Sequence[int], target_lengths: Sequence[int]) -> float:
    if len(lengths) == len(target_lengths):
        return sum(map(int.__mul__, lengths, target_lengths))
    return sum(lengths) * sum(target_lengths) / max(len(lengths), 1)


def has_decoder(shape: ModelShape) -> bool:
    """Whether the shape is that of an encoder-decoder."""
    return any(map(attends_to_encoder, shape.layers))


def with_parts(shape: ModelShape, change: Callable[[Part], Part | None]) -> ModelShape:
    """The shape with each part changed, or left out where `change` gives None."""

    def changed(layer: Layer) -> Layer:
        return tuple(part for part in map(change, layer) if part is not None)

    return replace(shape, layers=tuple(map(changed, shape.layers)), head=changed(shape.head))


def forward_only(shape: ModelShape) -> ModelShape:
    return with_parts(shape, lambda part: replace(part, passes=1))


def attends_to_encoder(layer: Layer) -> bool:
    return any(isinstance(part, Matmul) and part.name == "cross_kv" for part in layer)


def _tower(layer: Layer, part: Part) -> str:
    if not attends_to_encoder(layer) or (isinstance(part, Matmul) and part.name == "cross_kv"):
        return "tokens"
    return "cross" if isinstance(part, Scores) and not part.mask.causal else "targets"


def _head_tower(part: Part) -> str:
    return "head" if part.component in ("logits", "mlm_transform") else "tokens"
