"""Counts a step that is like the one before it, with no need to look at its calls again."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mfu_agent.trainer.work.watching.watched_step import Documents, WatchedStep

# What a step adds to the run's totals: linear FLOPs, score FLOPs, the seconds that those took,
# and padding. The FLOPs and seconds may include earlier steps that could not be counted at once.
StepCount = tuple[float, float, float, float]
UNCOUNTED: StepCount = (0.0, 0.0, 0.0, 0.0)
# A step's reported tokens, lengths, sum of squared lengths and FLOPs, and its outline.
StepInputs = tuple[float, list[int] | None, float | None, float | None, "WatchedStep"]


class Rates(NamedTuple):
    """A document of n tokens takes `linear` n, and `scores` n + `squared_scores` n² FLOPs."""

    linear: float
    scores: float
    squared_scores: float


class Repeat:
    """Counts steps that have the same `inputs` as the latest one."""

    def __init__(
        self, inputs: StepInputs, count: StepCount | None, rates: Rates | None, replicas: float
    ) -> None:
        """`count` is for steps with no documents, and `rates` for one replica's documents."""
        self.inputs, self._count, self._rates, self._replicas = inputs, count, rates, replicas
        *_, outline = inputs
        self._calls, self._padded_tokens = len(outline.calls), outline.tokens

    def count(self, documents: Documents, seconds: float) -> StepCount | None:
        """None if the step must be counted in full."""
        if not documents and self._count is not None:
            linear, scores, _, padding = self._count
            return linear, scores, seconds, padding
        if self._rates is None or len(documents) != self._calls:
            return None
        tokens = squares = 0
        for counts in documents.values():
            for length in counts.positive():
                tokens += length
                squares += length * length
        linear_rate, score_rate, squared_rate = self._rates
        linear, scores = linear_rate * tokens, score_rate * tokens + squared_rate * squares
        padding, replicas = self._padded_tokens - tokens, self._replicas
        return linear * replicas, scores * replicas, seconds, padding * replicas
