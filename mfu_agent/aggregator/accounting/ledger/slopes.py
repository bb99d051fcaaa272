"""Measures how much longer steps take when some quantity grows, as evidence that it costs time."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

_MEMORY = 200  # Samples. Older ones fade.
_LEAST_SAMPLES = 8
_LEAST_VARIATION = 0.03  # The quantity's standard deviation, over its mean.
_NEIGHBOURS = 15  # The recent samples that tell what is usual.
_OUTLIER_RATIO = 1.25  # A step this much longer than foretold had another cause, and is left out.


class Slope:
    """A running least-squares line through (quantity, seconds)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean_quantity = self.mean_seconds = 0.0
        self._quantity_variance = self._seconds_variance = self._covariance = 0.0

    def add(self, quantity: float, seconds: float) -> None:
        self.count += 1
        weight = 1 / min(self.count, _MEMORY)
        across, up = quantity - self.mean_quantity, seconds - self.mean_seconds
        self.mean_quantity += weight * across
        self.mean_seconds += weight * up
        self._quantity_variance = (1 - weight) * (self._quantity_variance + weight * across**2)
        self._seconds_variance = (1 - weight) * (self._seconds_variance + weight * up**2)
        self._covariance = (1 - weight) * (self._covariance + weight * across * up)

    @property
    def is_ready(self) -> bool:
        return self.count >= _LEAST_SAMPLES

    def estimate(self) -> float | None:
        """Seconds for each unit, or 0 if that could be chance. None if the quantity is steady."""
        variance = self._quantity_variance
        if not self.is_ready or variance <= (_LEAST_VARIATION * self.mean_quantity) ** 2:
            return None
        slope = self._covariance / variance
        unexplained = max(self._seconds_variance - slope * self._covariance, 0.0)
        standard_error = math.sqrt(unexplained / variance / (min(self.count, _MEMORY) - 2))
        return slope if slope > 3 * standard_error else 0.0


class OutlierFilter:
    """Drops a step that something else held up. One of those can swamp a least-squares line."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_NEIGHBOURS)
        self._unjudged: list[tuple[float, float]] = []

    def admit(self, work: float, seconds: float) -> list[tuple[float, float]]:
        """The samples to learn from now. The first few are held until they can be compared."""
        self._recent.append((work, seconds))
        self._unjudged.append((work, seconds))
        if len(self._recent) < _LEAST_SAMPLES:
            return []
        usual_seconds = median(seconds for _, seconds in self._recent)
        usual_rate = median(seconds / work for work, seconds in self._recent)
        samples, self._unjudged = self._unjudged, []
        # An outlier is too long both if time is constant and if it is in proportion to the work.
        return [
            (work, seconds)
            for work, seconds in samples
            if seconds <= _OUTLIER_RATIO * max(usual_seconds, usual_rate * work)
        ]
