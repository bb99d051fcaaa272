"""Finds a debugging switch that has been left on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.model.finding import Finding, finding_for_ranks, name_with_hosts
from mfu_agent.settings.thresholds import Settings

# By the protocol's name: what is on, what that does, and how to turn it off.
_SWITCHES = {
    "anomaly_detection": (
        "Autograd's anomaly detection",
        "saves a traceback for each operator, and checks each gradient",
        "Remove torch.autograd.set_detect_anomaly(True), or detect_anomaly.",
    ),
    "launch_blocking": (
        "CUDA_LAUNCH_BLOCKING=1",
        "has the host wait for each kernel",
        "Unset CUDA_LAUNCH_BLOCKING.",
    ),
    "distributed_debug": (
        "TORCH_DISTRIBUTED_DEBUG=DETAIL",
        "has the ranks compare notes before each collective",
        "Unset TORCH_DISTRIBUTED_DEBUG.",
    ),
    "profiler": (
        "torch.profiler",
        "records each operator, and keeps the records in memory",
        "Give the profiler a schedule with repeat=1, or stop it.",
    ),
}
_WARNING_COST = 0.05


class DebugDetector(Detector):
    """Only a switch that comes on later has a speed to be compared with, and so a known cost."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._began: tuple[float, float | None] | None = None  # When, and the speed before.
        self._cost: float | None = None

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        ranks = [rank for rank in attempt.ranks.stepped if rank.debug_switches]
        names = [name for name in _SWITCHES if any(name in r.debug_switches for r in ranks)]
        if not names:
            self._began = self._cost = None
            return
        began_at, speed = self._began = self._began or (
            attempt.now,
            evidence.speed.before(attempt.now),
        )
        if not attempt.outcome:
            self._cost = evidence.speed.lost_since(began_at, speed)
        rows, cost = [_SWITCHES[name] for name in names], self._cost
        where = name_with_hosts(ranks)
        message = " ".join(f"{what} is on in {where}: it {does}." for what, does, _ in rows)
        if cost is not None:
            message += f" The run has been {cost:.0%} slower since."
        is_new = (cost or 0.0) >= _WARNING_COST and not attempt.outcome
        finding = replace(
            finding_for_ranks("debug_mode", "warning" if is_new else "info", message, ranks),
            reason=names[0],
            cost=cost,
            most_cost=sum(loss.ratio for loss in attempt.costs if loss.part == "rest"),
            advice=" ".join(advice for *_, advice in rows),
            seen=" ".join(f"{what} is on." for what, *_ in rows),
            blame="code",
        )
        since = min((attempt.now - began_at) / (attempt.period.wall_seconds or 1.0), 1.0)
        evidence.priced.append(replace(finding, cost=cost and cost * since))
        yield finding
