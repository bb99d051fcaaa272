"""Counts one step's FLOPs, by what the latest inspection found."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mfu_agent.flops import StepCounter, StepFlops


class FlopsRule(NamedTuple):
    """Without `per_token`, only steps that bring their `flops` or `seq_lens` can be counted."""

    per_token: tuple[float, float] | None = None  # Linear FLOPs, and attention-score FLOPs.
    counter: StepCounter | None = None  # For packed steps.
    reason: str = ""  # Why there is no `per_token`.
    recomputed_ratios: tuple[float, float] = (0.0, 0.0)  # Extra FLOPs, over each of `per_token`.

    def count_step(
        self,
        tokens: float,
        lengths: list[int] | None,
        squared_lengths: float | None,
        flops: float | None,
    ) -> tuple[float, float] | None:
        """A step's linear and score FLOPs, or None if they can't be told."""
        linear, scores = self.per_token or (1.0, 0.0)
        if flops is not None:
            return flops * linear / (linear + scores), flops * scores / (linear + scores)
        if lengths is not None and self.counter is not None:
            return _model_flops(self.counter.packed(lengths))
        if squared_lengths is not None and self.counter is not None:
            return _model_flops(self.counter.packed_sums(tokens, squared_lengths))
        return (tokens * linear, tokens * scores) if self.per_token else None


def _model_flops(step: StepFlops | None) -> tuple[float, float] | None:
    return None if step is None else (step.linear, step.scores)
