"""What a part reports: its figures, or why it can't run here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace


class MissingError(Exception):
    """Says what this machine lacks. The part is then skipped, and has not failed."""


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | str | bool | None  # None if it was not measured, and `reason` then says why.
    unit: str = ""
    expected: str = ""
    ok: bool | None = None  # None if nothing is expected of it.
    reason: str = ""
    needs_gpu: bool = True  # False if a CPU and the mock device can measure it too.

    def as_reported(self, is_rehearsal: bool) -> Figure:
        """A value that a stand-in made up is no measurement, and is left out."""
        if is_rehearsal and self.needs_gpu:
            return replace(self, value=None, ok=None, reason="it needs a GPU")
        if isinstance(self.value, float) and not math.isfinite(self.value):
            return replace(self, value=None, ok=False, reason=f"it came out as {self.value}")
        return self if self.value is None else replace(self, reason="")


def check(name: str, is_so: bool) -> Figure:
    """Something that must be true, in a rehearsal too."""
    return Figure(name, is_so, expected="yes", ok=is_so, needs_gpu=False)


def near(
    name: str, value: float, target: float, margin: float, unit: str = "", needs_gpu: bool = True
) -> Figure:
    """`target` is shown in a rehearsal too, so it must not come from a stand-in."""
    expected, ok = f"{target:.4g} +/- {margin:.4g}", abs(value - target) <= margin
    return Figure(name, value, unit, expected, ok, needs_gpu=needs_gpu)
