"""Measures how much longer steps take when some quantity grows, as evidence that it costs time."""

from __future__ import annotations

import math

_MEMORY = 200  # Samples. Older ones fade.
_LEAST_SAMPLES = 8
_LEAST_VARIATION = 0.03  # The quantity's standard deviation, over its mean.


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
