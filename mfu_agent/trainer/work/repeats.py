"""Counts a step that is like the one before it, with no need to look at its calls again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from mfu_agent.trainer.work.watching.watched_step import Documents

# What a step adds to the run's totals: linear FLOPs, score FLOPs, the seconds that those took,
# and padding. The FLOPs and seconds may include earlier steps that could not be counted at once.
StepCount = tuple[float, float, float, float]
UNCOUNTED: StepCount = (0.0, 0.0, 0.0, 0.0)


class Rates(NamedTuple):
    """A document of n tokens takes `linear` n, and `scores` n + `squared_scores` n² FLOPs."""

    linear: float
    scores: float
    squared_scores: float


class Repeat:
    """What the latest step was counted from, leaving out its documents, and how it was counted."""

    def __init__(self, inputs: tuple[Any, ...], count: StepCount, replicas: float) -> None:
        self.inputs, self._count, self._replicas = inputs, count, replicas
        self._rates: Rates | None = None
        self._padded_tokens = 0

    def set_rates(self, rates: Rates | None, padded_tokens: int) -> None:
        """For the calls of one replica, whose rows hold `padded_tokens` tokens."""
        self._rates, self._padded_tokens = rates, padded_tokens

    def count(self, documents: Documents, seconds: float) -> StepCount | None:
        """For a step with the same inputs. None if it has documents, and there are no rates."""
        if not documents:
            linear, scores, _, padding = self._count
            return linear, scores, seconds, padding
        if self._rates is None:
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
