"""Words slow ranks as findings: one for each host, with what they cost the run."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from mfu_agent.aggregator.findings.detectors.throttle import Slow
from mfu_agent.aggregator.findings.finding import Finding, Latch, about, name_with_hosts
from mfu_agent.aggregator.findings.step_speed import Pace
from mfu_agent.aggregator.settings import Settings

MAX_HOSTS = 16  # The others share one finding, which keeps the labels bounded.
_MAX_NAMED = 16


class SlowHosts:
    def __init__(self, kind: str, settings: Settings) -> None:
        self.cost: float | None = None
        self._kind, self._critical_cost = kind, settings.critical_cost
        self._onset: tuple[float, float | None] | None = None  # When, and the speed before.

    def describe(self, latch: Latch[int, Slow], pace: Pace, now: float) -> list[Finding]:
        if not latch.first_seen:
            self._onset = None
        elif self._onset is None:
            self._onset = (now, pace.speed_before(now))
        self.cost = None
        if not latch.held or self._onset is None:
            return []
        self.cost = pace.cost(self._onset[1], self._onset[0])
        hosts: defaultdict[str, list[Slow]] = defaultdict(list)
        for number in sorted(latch.held, key=lambda n: (latch.first_seen[n], n)):
            hosts[latch.held[number].rank.hostname].append(latch.held[number])
        groups = list(hosts.values())
        findings = [self._word(group) for group in groups[:MAX_HOSTS]]
        if rest := [slow for group in groups[MAX_HOSTS:] for slow in group]:
            findings.append(self._word(rest))
        return findings

    def _word(self, group: list[Slow]) -> Finding:
        worst = max(group, key=lambda slow: slow.hardware)
        group = sorted(group, key=lambda slow: slow.rank.number)
        ranks = [slow.rank for slow in group]
        if len(group) <= _MAX_NAMED:
            message = "; ".join(f"{slow.rank.describe()}: {slow.text}" for slow in group)
        else:
            message = f"{name_with_hosts(ranks)}, such as {worst.rank.describe()}: {worst.text}"
        if self.cost is not None:
            lost = self.cost >= 0.01
            message += f", costing the run {self.cost:.0%}" if lost else ", at no cost in step time"
        costly = (self.cost or 0.0) >= self._critical_cost
        severity = "critical" if worst.hardware or costly else "warning"
        finding = about(self._kind, severity, message, ranks, worst.reason)
        return dataclasses.replace(finding, cost=self.cost)
