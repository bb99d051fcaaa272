"""Turns slow ranks into findings: one for each host, with the cost to the run."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from mfu_agent.aggregator.findings.detector import Detector, Latch
from mfu_agent.aggregator.findings.finding import Finding, finding_for_ranks, name_with_hosts
from mfu_agent.aggregator.findings.step_speed import StepSpeed
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.rank import Rank

MAX_HOSTS = 16  # The other hosts share one finding, which keeps the labels bounded.
_MAX_NAMED_RANKS = 16


@dataclasses.dataclass(frozen=True)
class SlowRank:
    rank: Rank
    reason: str
    text: str
    hardware: bool = False


class SlowRankDetector(Detector):
    """The base of detectors that name slow ranks. `detect` gives those ranks to `report`."""

    def __init__(self, settings: Settings, open_seconds: float = 0.0) -> None:
        super().__init__(settings)
        self.latch: Latch[int, SlowRank] = Latch(open_seconds, settings.clear_seconds)
        self.cost: float | None = None
        self._noticed_at: float | None = None
        self._speed_before: float | None = None

    def report(
        self, kind: str, seen: Mapping[int, SlowRank], speed: StepSpeed, now: float
    ) -> list[Finding]:
        held, first_seen = self.latch.update(seen, now), self.latch.first_seen
        if not first_seen:
            self._noticed_at = None
        elif self._noticed_at is None:
            self._noticed_at, self._speed_before = now, speed.before(now)
        self.cost = None
        if not held or self._noticed_at is None:
            return []
        self.cost = speed.lost_since(self._noticed_at, self._speed_before)
        hosts: defaultdict[str, list[SlowRank]] = defaultdict(list)
        for number in sorted(held, key=lambda number: (first_seen[number], number)):
            hosts[held[number].rank.hostname].append(held[number])
        groups = list(hosts.values())
        rest = [slow for group in groups[MAX_HOSTS:] for slow in group]
        return [self._describe(kind, group) for group in (*groups[:MAX_HOSTS], rest) if group]

    def _describe(self, kind: str, group: list[SlowRank]) -> Finding:
        worst = max(group, key=lambda slow: slow.hardware)
        group = sorted(group, key=lambda slow: slow.rank.number)
        ranks = [slow.rank for slow in group]
        if len(group) <= _MAX_NAMED_RANKS:
            message = "; ".join(f"{slow.rank.describe()}: {slow.text}" for slow in group)
        else:
            message = f"{name_with_hosts(ranks)}, such as {worst.rank.describe()}: {worst.text}"
        if self.cost is not None:
            lost = self.cost >= 0.01
            message += f", costing the run {self.cost:.0%}" if lost else ", at no cost in step time"
        costly = (self.cost or 0.0) >= self.settings.critical_cost
        severity = "critical" if worst.hardware or costly else "warning"
        finding = finding_for_ranks(kind, severity, message, ranks, worst.reason)
        return dataclasses.replace(finding, cost=self.cost)
