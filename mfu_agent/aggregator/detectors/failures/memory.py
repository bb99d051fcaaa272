"""Warns of memory that climbs steadily toward its limit, and says when it will get there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mfu_agent.aggregator.evidence.deaths import LEAK_ADVICE
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Evidence, LatchedDetector
from mfu_agent.aggregator.model.finding import Finding, finding_for_ranks, name_with_hosts
from mfu_agent.wording.numbers import duration


class MemoryDetector(LatchedDetector):
    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterable[Finding]:
        if attempt.outcome:
            return ()  # A death that followed from the growth tells of it.
        growing = {r: r.memory_growth for r in attempt.ranks.running if r.memory_growth}
        if not growing:
            return self.hold([], attempt.now)
        first = min(growing.values(), key=lambda growth: growth.seconds_left)
        ranks = [rank for rank, growth in growing.items() if growth.pool == first.pool]
        message = (
            f"{first.describe('has grown')}, on {name_with_hosts(ranks)}. At that rate it runs "
            f"out in about {duration(max(round(first.seconds_left), 1))}."
        )
        reason = "gpu" if first.pool == "gpu" else "host"
        finding = finding_for_ranks("memory_growth", "warning", message, ranks, reason)
        advice = f"Save a checkpoint before then. {LEAK_ADVICE}"
        return self.hold([replace(finding, advice=advice, blame="code")], attempt.now)
