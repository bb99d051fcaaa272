"""Finds what held up one step. Ranks meet in every step, so the rank that waited longest did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mfu_agent.wire import pb

RankWaits = Mapping[tuple[str, int], float]  # Seconds, by cause and WaitPlace.
WAIT_PARTS = ("input", "gc", "compile", "cpu")


@dataclass(slots=True)
class StepDelays:
    """Of one step, over the ranks that have reported it."""

    longest_seconds: float = 0.0
    longest: RankWaits = field(default_factory=dict)  # The waits of the rank that waited longest.
    # By cause, what the longest wait would be if no rank had that cause.
    without: dict[str, float] = field(default_factory=dict)
    phase_seconds: dict[str, float] = field(default_factory=dict)  # Phases inside `dt`.
    most_flops: float = 0.0
    heaviest_rank: int = 0
    all_flops: float = 0.0
    ranks_with_flops: int = 0

    def include_waits(self, waits: RankWaits, slack_seconds: float) -> None:
        """`slack_seconds` is what the rank can lose for free, as a light pipeline stage can."""
        own, by_cause = {}, dict.fromkeys(WAIT_PARTS, 0.0)
        for (name, place), seconds in waits.items():
            if place == pb.WAIT_PLACE_PHASE_IN_STEP:
                self.phase_seconds[name] = max(self.phase_seconds.get(name, 0.0), seconds)
            elif name in by_cause:
                own[name, place] = seconds
                by_cause[name] += seconds
        whole = sum(by_cause.values())
        total = whole - slack_seconds
        if total > self.longest_seconds:
            self.longest_seconds = total
            self.longest = {key: seconds * total / whole for key, seconds in own.items()}
        for name, seconds in by_cause.items():
            if total - seconds > self.without.get(name, 0.0):
                self.without[name] = total - seconds

    def include_flops(self, flops: float, rank: int) -> None:
        self.all_flops += flops
        self.ranks_with_flops += 1
        if flops > self.most_flops:
            self.most_flops, self.heaviest_rank = flops, rank

    def gain_seconds(self, cause: str) -> float:
        """What removing this cause alone would save."""
        return max(self.longest_seconds - self.without.get(cause, 0.0), 0.0)

    @property
    def excess_flops(self) -> float:
        """The heaviest replica's, over the mean."""
        return self.most_flops - self.all_flops / max(self.ranks_with_flops, 1)
