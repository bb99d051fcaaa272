"""Plain words for findings and losses, which the status page and `top` both show."""

from __future__ import annotations

from mfu_agent.aggregator.figures.ratios import Loss
from mfu_agent.aggregator.findings import Finding

_FINDINGS = {
    "gpu_lost": "GPU lost",
    "rank_lost": "Rank lost",
    "stalled": "Training has stalled",
    "throttled": "GPU running slow",
    "straggler": "Slower than its peers",
    "precision_fallback": "Precision fell back",
    "mfu_drop": "MFU has dropped",
    "goodput_drop": "More time outside steps",
    "implausible_mfu": "MFU is too high to be true",
    "token_mismatch": "Ranks disagree on tokens",
    "mfu_unavailable": "MFU is missing",
    "duplicate_run": "Two jobs share a name",
    "agent_unreachable": "Ranks have gone quiet",
    "ranks_missing": "Not all ranks report",
    "steps_dropped": "Steps were dropped",
}
_THROTTLES = {
    "hw_thermal": "GPU overheating",
    "sw_thermal": "GPU overheating",
    "hw_power_brake": "GPU braked by its power supply",
    "power_cap": "GPU held back by its power limit",
    "clocks_setting": "GPU held to a set clock",
}
_LOSSES = {
    "useful": "Model FLOPs",
    "recomputation": "Recomputation",
    "clocks": "Clocks under boost",
    "waiting": "Waiting for the slowest GPU",
    "rest": "Rest of the step",
    "between_steps": "Between steps",
}


def finding_title(finding: Finding) -> str:
    # A finding about several hosts has only the reason of its worst GPU.
    if finding.kind == "throttled" and finding.hostname and finding.reason in _THROTTLES:
        return _THROTTLES[finding.reason]
    return _FINDINGS.get(finding.kind, finding.kind)


def loss_label(loss: Loss) -> str:
    return _LOSSES.get(loss.part, loss.phase)
