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
_CHECK_THE_NODE = "Have the GPU checked, or move the job off its node."
_MORE_WORKERS = "Give the data loader more workers."
_FREEZE = "Call gc.freeze() after set-up, or collect on all ranks at the same step."
# Advice with no numbers in it, for a finding that brings none, and for a metric's label.
_FINDING_ADVICE = {
    "throttled": _CHECK_THE_NODE,
    "straggler": _CHECK_THE_NODE,
    "input_wait": _MORE_WORKERS,
    "gc_pauses": _FREEZE,
    "recompiling": "Keep shapes fixed, or compile with dynamic=True.",
    "cpu_starved": "Ask for more CPUs, or check the pinning.",
    "length_imbalance": "Pack sequences, or sort them by length.",
    "stage_imbalance": "Move layers off the heaviest stage.",
    "pipeline_bubble": "Run more microbatches, or more virtual stages.",
    "padding": "Pack sequences, or group them by length.",
    "fp32_matmuls": "Compute in BF16.",
}
_PHASE_ADVICE = {
    "checkpoint": "Save less often, or in the background.",
    "eval": "Evaluate less often, or on less data.",
}
_LOSS_ADVICE = {
    "phase": "Shorten this phase, enter it less often, or overlap it with the steps.",
    "between_steps": "Name the work between steps with mfu_agent.phase, to see what it is.",
    "input": _MORE_WORKERS,
    "gc": _FREEZE,
    "recomputation": "Recompute fewer layers, if the GPUs have the memory.",
}


class VerdictItem(NamedTuple):
    name: str  # A finding's kind, or a part of the loss breakdown.
    label: str
    cost: float  # The share of throughput that it takes.
    advice: str

    @property
    def general_advice(self) -> str:
        """It does not change as the run's figures do."""
        return _FINDING_ADVICE.get(self.name, self.advice)


def reach_verdict(
    findings: Iterable[Finding], losses: Iterable[Loss], steps: float, step_seconds: float
) -> list[VerdictItem]:
    """The costliest first. `steps` and `step_seconds` are the run's totals."""
    items: dict[str, VerdictItem] = {}
    causes = [finding for finding in findings if KINDS[finding.kind].explains_drop]
    for finding in causes:
        advice = finding.advice or _FINDING_ADVICE.get(finding.kind, "")
        label, cost = title(finding), finding.cost or 0.0
        if finding.cost is None and finding.kind == "straggler" and finding.severity != "info":
            label, cost = f"{label}, at most", finding.most_cost
        if finding.kind not in items or cost > items[finding.kind].cost:
            items[finding.kind] = VerdictItem(finding.kind, label, cost, advice)
    found = list(items.values())
    if steps >= _LEAST_STEPS and step_seconds >= _LEAST_STEP_SECONDS:
        explained = {(cause.part, "") for cause in CAUSES if cause.kind in items}
        explained |= {("phase", finding.phase) for finding in causes}
        for loss in (loss for loss in losses if (loss.part, loss.phase) not in explained):
            advice = _PHASE_ADVICE.get(loss.phase) or _LOSS_ADVICE.get(loss.part, "")
            found.append(VerdictItem(loss.part, loss.label, loss.ratio, advice))
    found = [item for item in found if item.advice and item.cost >= LEAST_COST]
    return sorted(found, key=lambda item: -item.cost)[:_MOST_ITEMS]
