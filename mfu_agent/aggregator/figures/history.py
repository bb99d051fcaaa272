"""A run's headline figures over time, in bounded memory, for the status page."""

from __future__ import annotations

from mfu_agent.aggregator.figures.ratios import Figures

SERIES = ("mfu", "mfu_datasheet", "mfu_bf16", "tokens_per_second")
MAX_POINTS = 360
_WIDEST_SECONDS = 240.0


class History:
    """A full history drops every other point. Once it spans a day, it drops the oldest."""

    def __init__(self) -> None:
        self.points: list[tuple[float, tuple[float | None, ...]]] = []
        self._spacing_seconds = 0.9

    def add(self, now: float, figures: Figures) -> None:
        if self.points and now - self.points[-1][0] < self._spacing_seconds:
            return
        if len(self.points) >= MAX_POINTS:
            if self._spacing_seconds * 2 <= _WIDEST_SECONDS:
                self.points, self._spacing_seconds = self.points[::2], self._spacing_seconds * 2
            else:
                del self.points[0]
        self.points.append((now, tuple(getattr(figures, name) for name in SERIES)))
