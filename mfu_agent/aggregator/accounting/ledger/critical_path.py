"""Finds what held up one step. Ranks meet in every step, so the rank that took longest did."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from mfu_agent.wire import pb

RankWaits = Mapping[tuple[str, int], float]  # Seconds, by cause and WaitPlace.
WAIT_PARTS = ("input", "gc", "compile", "host", "cpu")


@dataclass(slots=True)
class StepDelays:
    """Of one step, over the ranks that have reported it.

    A rank's time is its waits and its FLOPs' time. One that is not included had neither.
    """

    seconds_per_flop: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)  # Phases inside `dt`.
    longest_wait_seconds: float = 0.0
    # The replica with the most FLOPs.
    most_flops: float = 0.0
    heaviest_rank: int = 0
    heaviest_waits: RankWaits = field(default_factory=dict)
    ranks_with_flops: int = 0
    _all_flops: float = 0.0
    # The rank that took longest.
    _longest_seconds: float = 0.0
    _slowest_flops: float = 0.0
    _slowest_waits: RankWaits = field(default_factory=dict)
    # By cause, what the longest time would be if no rank had that cause.
    _without: dict[str, float] = field(default_factory=dict)
    _longest_unhindered_seconds: float = 0.0  # Of the ranks that did not wait.

    def include(self, rank: int, flops: float, waits: RankWaits, slack_seconds: float) -> None:
        """`slack_seconds` is what the rank can lose for free, as a light pipeline stage can."""
        seconds = flops * self.seconds_per_flop
        if waits:
            waits, seconds = self._include_waits(waits, seconds, slack_seconds)
        elif seconds > self._longest_unhindered_seconds:
            self._longest_unhindered_seconds = seconds
        if seconds > self._longest_seconds:
            self._longest_seconds, self._slowest_flops, self._slowest_waits = seconds, flops, waits
        if flops:
            self._all_flops += flops
            self.ranks_with_flops += 1
            if flops > self.most_flops:
                self.most_flops, self.heaviest_rank, self.heaviest_waits = flops, rank, waits

    def merge(self, unhindered: StepDelays) -> None:
        """Includes ranks that did not wait, of which only the heaviest can hold up a step."""
        self.include(unhindered.heaviest_rank, unhindered.most_flops, {}, 0.0)
        self._all_flops += unhindered._all_flops - unhindered.most_flops
        self.ranks_with_flops += unhindered.ranks_with_flops - 1

    def _include_waits(
        self, waits: RankWaits, work_seconds: float, slack_seconds: float
    ) -> tuple[RankWaits, float]:
        own, by_cause = {}, dict.fromkeys(WAIT_PARTS, 0.0)
        for (name, place), seconds in waits.items():
            if place == pb.WAIT_PLACE_PHASE_IN_STEP:
                self.phase_seconds[name] = max(self.phase_seconds.get(name, 0.0), seconds)
            elif name in by_cause:
                own[name, place] = seconds
                by_cause[name] += seconds
        waited = max(sum(by_cause.values()) - slack_seconds, 0.0)
        self.longest_wait_seconds = max(self.longest_wait_seconds, waited)
        for name, seconds in by_cause.items():
            left = work_seconds + max(waited - seconds, 0.0)
            self._without[name] = max(self._without.get(name, 0.0), left)
        return own, work_seconds + waited

    @property
    def mean_flops(self) -> float:
        return self._all_flops / max(self.ranks_with_flops, 1)

    def lost_seconds(self) -> dict[tuple[str, int], float]:
        """Splits the slowest rank's time, beyond the mean rank's work, among its causes."""
        delay = self._longest_seconds - self.mean_flops * self.seconds_per_flop
        lost: dict[tuple[str, int], float] = {}
        if self._slowest_flops > self.mean_flops and self._is_uneven:
            uneven = (self._slowest_flops - self.mean_flops) * self.seconds_per_flop
            lost["imbalance", pb.WAIT_PLACE_STEP], delay = uneven, delay - uneven
        if delay > 0 and (waited := sum(self._slowest_waits.values())):
            lost.update({key: own / waited * delay for key, own in self._slowest_waits.items()})
        return lost

    def gain_seconds(self, part: str) -> float:
        """What removing this cause alone would save."""
        if part == "imbalance":
            left = self.mean_flops * self.seconds_per_flop + self.longest_wait_seconds
        else:
            left = max(self._without.get(part, 0.0), self._longest_unhindered_seconds)
        return self._longest_seconds - left

    @property
    def _is_uneven(self) -> bool:
        return not math.isclose(self.most_flops, self.mean_flops, rel_tol=1e-6)
