"""Finds GPUs and links that have reported a fault during the run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.model import hardware
from mfu_agent.aggregator.model.finding import Finding, finding_for_ranks
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.symptoms import HardwareEvent

_Faults = list[tuple[Rank, list[HardwareEvent]]]

_MAX_HOSTS, _MAX_NAMED = 16, 8
_LINK_SECONDS = 1800.0  # A link with no new error for this long is sound again.
_LINK_ADVICE = {
    "pcie": "Drain the node when the run allows, and reseat the GPU or its riser.",
    "nvlink": "Drain the node when the run allows, and read `nvidia-smi nvlink -e` there.",
    "ib": "Check that port's cable, its transceiver and the switch's port.",
}


class HardwareDetector(Detector):
    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        groups, now = attempt.ranks, attempt.now
        everyone = (*groups.running, *groups.starting, *groups.silent, *groups.ended)
        ranks = sorted((r for r in everyone if r.hardware_events), key=lambda rank: rank.number)
        # A lost GPU has a finding of its own.
        for faults in _by_host([r for r in ranks if not r.gpu_lost], hardware.is_gpu_fault):
            gravest = hardware.gravest(event for _, own in faults for event in own)
            fault = hardware.classify(gravest)
            advice = fault.advice
            if fault.severity == "critical":
                advice = f"Save a checkpoint if the run still steps. {advice}"
            yield _make_finding("gpu_fault", fault.severity, faults, gravest.kind, advice)

        def is_link_fault(event: HardwareEvent) -> bool:
            is_open = event.kind.startswith("pcie") or now - event.time < _LINK_SECONDS
            return event.kind in hardware.LINK_KINDS and is_open

        for faults in _by_host(ranks, is_link_fault):
            kind = min((e.kind for _, own in faults for e in own), key=hardware.LINK_KINDS.index)
            severity = "info" if kind == "pcie_narrow" else "warning"
            advice = _LINK_ADVICE[kind.partition("_")[0]]
            yield _make_finding("link_degraded", severity, faults, kind, advice)


def _by_host(ranks: Sequence[Rank], counts: Callable[[HardwareEvent], bool]) -> list[_Faults]:
    """The first hosts are apart, and the others are together."""
    hosts: defaultdict[str, _Faults] = defaultdict(list)
    for rank in ranks:
        if events := list(filter(counts, rank.hardware_events)):
            hosts[rank.hostname].append((rank, events))
    each = list(hosts.values())
    others = [fault for faults in each[_MAX_HOSTS:] for fault in faults]
    return [*each[:_MAX_HOSTS], others] if others else each


def _make_finding(kind: str, severity: str, faults: _Faults, reason: str, advice: str) -> Finding:
    named = [f"{r.describe()}: {hardware.describe_events(own)}" for r, own in faults[:_MAX_NAMED]]
    more = f"; and {len(faults) - _MAX_NAMED} more" if len(faults) > _MAX_NAMED else ""
    ranks = [rank for rank, _ in faults]
    finding = finding_for_ranks(kind, severity, f"{'; '.join(named)}{more}.", ranks, reason)
    return replace(finding, advice=advice, blame="node")
