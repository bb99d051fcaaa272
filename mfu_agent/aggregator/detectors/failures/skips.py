"""Finds a run whose updates are thrown away, because its gradients are not finite."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.settings.thresholds import Settings

# A loss scale starts high, and halves at each skip: Megatron's takes about 20 to come down from
# 2 ** 32. Later it probes upwards, which skips one step in a thousand, or a few after a spike.
_SETTLING_STEPS = 50
_RECENT_STEPS, _LEAST_SKIPS, _LEAST_RATIO = 200, 20, 0.1
_CRITICAL_RATIO = 0.9  # Of the last `_LEAST_SKIPS` steps or more.
_ADVICE = (
    "The loss or its gradients are NaN or overflow. Go back to a checkpoint from before that, "
    "with a lower learning rate or in BF16, and check the data."
)


class SkipDetector(Detector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._totals: deque[tuple[float, float]] = deque()  # Steps and skips, as they grew.

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        totals, sums = self._totals, attempt.lead.sums
        steps, skips = sums.steps, sums.skipped_updates
        if steps < _SETTLING_STEPS:
            return
        if not totals:  # The first review may come long after the scale has settled.
            totals.append((_SETTLING_STEPS, min(skips, _SETTLING_STEPS)))
        if steps > totals[-1][0]:
            totals.append((steps, skips))
        while len(totals) > 1 and totals[1][0] <= steps - _RECENT_STEPS:
            totals.popleft()
        recent_steps, recent_skips = steps - totals[0][0], skips - totals[0][1]
        is_open = recent_skips >= max(_LEAST_SKIPS, _LEAST_RATIO * recent_steps)
        share = skips / steps if attempt.outcome else recent_skips / (recent_steps or 1)
        if not is_open and not (attempt.outcome and skips > _SETTLING_STEPS + steps * _LEAST_RATIO):
            return
        then = next(one for one in reversed(totals) if one == totals[0] or _is_old(one, steps))
        is_total = skips - then[1] >= _CRITICAL_RATIO * (steps - then[0])
        message = f"{skips:,.0f} of {steps:,.0f} updates were skipped, for gradients that were not "
        message += "finite. The model has stopped learning." if is_total else "finite."
        severity = "info" if attempt.outcome else "critical" if is_total else "warning"
        cost = min(share * (attempt.period.goodput or 1.0), 1.0)
        finding = Finding("skipped_updates", severity, message, cost=cost, advice=_ADVICE)
        finding = replace(finding, seen=message, blame="code")
        evidence.priced.append(finding)
        yield finding


def _is_old(total: tuple[float, float], steps: float) -> bool:
    return total[0] <= steps - _LEAST_SKIPS
