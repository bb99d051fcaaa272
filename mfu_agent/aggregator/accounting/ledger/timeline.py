"""How a run spent a period of wall time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import add, sub

from mfu_agent.aggregator.model.listed_steps import PartSums
from mfu_agent.aggregator.model.sums import quotient

_MAX_LOSSES = 64
LostTime = Mapping[tuple[str, int], float]  # Seconds on the critical path, by cause and WaitPlace.
ESTIMATED = 0  # In place of a WaitPlace: step time that a detector has put down to slow GPUs.


@dataclass(frozen=True)
class Timeline:
    wall_seconds: float = 0.0
    step_seconds: float = 0.0
    steps: int = 0
    phase_seconds: Mapping[str, float] = field(default_factory=dict)  # Outside steps.
    stalled_seconds: float = 0.0
    lost_seconds: LostTime = field(default_factory=dict)
    parts: PartSums = field(default_factory=PartSums)  # Of the steps that were timed.

    def __add__(self, other: Timeline) -> Timeline:
        return self._combine(other, add)

    def __sub__(self, other: Timeline) -> Timeline:
        return self._combine(other, sub)

    @property
    def goodput(self) -> float | None:
        return quotient(self.step_seconds, max(self.wall_seconds, self.step_seconds))

    def share_of(self, seconds: float) -> float:
        return quotient(seconds, max(self.wall_seconds, self.step_seconds)) or 0.0

    def lost_to(self, cause: str, *places: int) -> float:
        return max(sum(self.lost_seconds.get((cause, place), 0.0) for place in places), 0.0)

    @property
    def named_seconds(self) -> float:
        """The time outside steps that is explained."""
        return sum(self.phase_seconds.values()) + self.stalled_seconds

    def _combine(self, other: Timeline, operation: Callable[[float, float], float]) -> Timeline:
        phases = dict(self.phase_seconds)
        for name, seconds in other.phase_seconds.items():
            phases[name] = operation(phases.get(name, 0.0), seconds)
        lost = dict(self.lost_seconds)
        for key, seconds in other.lost_seconds.items():
            if key in lost or len(lost) < _MAX_LOSSES:
                lost[key] = operation(lost.get(key, 0.0), seconds)
        return Timeline(
            operation(self.wall_seconds, other.wall_seconds),
            operation(self.step_seconds, other.step_seconds),
            int(operation(self.steps, other.steps)),
            phases,
            operation(self.stalled_seconds, other.stalled_seconds),
            lost,
            PartSums._make(map(operation, self.parts, other.parts)),
        )


def longest_of(*phase_seconds: Mapping[str, float]) -> dict[str, float]:
    """Each phase's longest time."""
    longest: dict[str, float] = {}
    for phases in phase_seconds:
        for name, seconds in phases.items():
            longest[name] = max(longest.get(name, 0.0), seconds)
    return longest
