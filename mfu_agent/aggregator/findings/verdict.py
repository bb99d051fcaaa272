"""Picks a run's largest losses that can be acted on, and says what to do about each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mfu_agent.aggregator.figures.ratios import Loss
from mfu_agent.aggregator.findings.detectors.waits import CAUSES
from mfu_agent.aggregator.findings.finding import LEAST_COST, Finding
from mfu_agent.aggregator.findings.kinds import KINDS, title

_MOST_ITEMS = 3
_LEAST_STEPS, _LEAST_STEP_SECONDS = 10, 5.0  # A shorter run is mostly its start and its end.
_NODE_ADVICE = "Have the GPU checked, or move the job off its node."
_PHASE_ADVICE = {
    "checkpoint": "Save less often, or in the background.",
    "eval": "Evaluate less often, or on less data.",
}
_LOSS_ADVICE = {
    "phase": "Shorten this phase, enter it less often, or overlap it with the steps.",
    "between_steps": "Name the work between steps with mfu_agent.phase, to see what it is.",
    "input": "Give the data loader more workers.",
    "gc": "Call gc.freeze() after set-up, or collect on all ranks at the same step.",
    "recomputation": "Recompute fewer layers, if the GPUs have the memory.",
}


class VerdictItem(NamedTuple):
    name: str  # A finding's kind, or a part of the loss breakdown.
    label: str
    cost: float  # The share of throughput that it takes.
    advice: str


def reach_verdict(
    findings: Iterable[Finding], losses: Iterable[Loss], steps: float, step_seconds: float
) -> list[VerdictItem]:
    """The costliest first. `steps` and `step_seconds` are the run's totals."""
    items: dict[str, VerdictItem] = {}
    causes = [finding for finding in findings if KINDS[finding.kind].explains_drop]
    for finding in sorted(causes, key=lambda finding: finding.cost or 0.0):
        advice = finding.advice or _NODE_ADVICE * KINDS[finding.kind].per_host
        items[finding.kind] = VerdictItem(finding.kind, title(finding), finding.cost or 0.0, advice)
    found = list(items.values())
    if steps >= _LEAST_STEPS and step_seconds >= _LEAST_STEP_SECONDS:
        explained = {(cause.part, "") for cause in CAUSES if cause.kind in items}
        explained |= {("phase", finding.phase) for finding in causes}
        for loss in (loss for loss in losses if (loss.part, loss.phase) not in explained):
            advice = _PHASE_ADVICE.get(loss.phase) or _LOSS_ADVICE.get(loss.part, "")
            found.append(VerdictItem(loss.part, loss.label, loss.ratio, advice))
    found = [item for item in found if item.advice and item.cost >= LEAST_COST]
    return sorted(found, key=lambda item: -item.cost)[:_MOST_ITEMS]
