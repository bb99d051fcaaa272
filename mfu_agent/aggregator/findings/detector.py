"""The interface of a detector, what a detector is given, and the hysteresis that most use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mfu_agent.aggregator.figures.ratios import Figures
from mfu_agent.aggregator.figures.sums import Sums
from mfu_agent.aggregator.findings.finding import Finding
from mfu_agent.aggregator.findings.step_speed import StepSpeed
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.endings import Outcome
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.rank_groups import RankGroups


@dataclass(frozen=True)
class AttemptSnapshot:
    run: str
    now: float
    ranks: RankGroups
    lead: Rank
    sums: Sums  # All ranks together, since this aggregator has known them.
    figures: Figures
    outcome: Outcome | None  # None until the attempt has ended.
    name_clashes: Sequence[str]
    settled: bool  # All ranks have had time to report a first step.
    is_mixed_up: bool = False  # Some of its ranks may belong to another job.


@dataclass
class Evidence:
    """What detectors pass on, in one review, to later detectors and to the figures."""

    speed: StepSpeed
    # The estimated share of step time spent waiting for the slowest GPU. Kept between reviews.
    waiting_share: float = 0.0
    stalled: bool = False
    throttled: Mapping[int, str] = field(default_factory=dict)  # The reason, by rank.
    low_clock_ranks: Container[int] = ()  # Throttled ranks, and those that soon may be.
    throttle_cost: float | None = None
    mfu_baseline: float | None = None
    drop_causes: Sequence[Finding] = ()  # The findings so far that can explain a drop, worst first.


class Detector(ABC):
    """Each attempt has its own instance, which may keep a bounded amount of state."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterable[Finding]:
        """The findings that hold now. One that is left out closes. Called at every review."""


K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Latch(Generic[K, V]):
    """Holds a key from when it has been seen for a while until it has been gone for a while."""

    def __init__(self, open_seconds: float, clear_seconds: float) -> None:
        self.held: dict[K, V] = {}  # With the newest value seen.
        self.first_seen: dict[K, float] = {}
        self._last_seen: dict[K, float] = {}
        self._open_seconds, self._clear_seconds = open_seconds, clear_seconds

    def update(self, seen: Mapping[K, V], now: float) -> dict[K, V]:
        for key, value in seen.items():
            self._last_seen[key] = now
            if now - self.first_seen.setdefault(key, now) >= self._open_seconds:
                self.held[key] = value
        for key in self.first_seen.keys() - seen.keys():
            if key not in self.held or now - self._last_seen[key] >= self._clear_seconds:
                del self.first_seen[key], self._last_seen[key]
                self.held.pop(key, None)
        return self.held
