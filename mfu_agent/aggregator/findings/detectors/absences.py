"""Finds ranks and GPUs that are lost, unreachable, or do not report."""

from __future__ import annotations

from mfu_agent.aggregator.findings.finding import Finding, Scene, about, name_ranks, name_with_hosts
from mfu_agent.aggregator.state.endings import describe_departure

_MAX_NAMED = 8


def find_lost(scene: Scene) -> list[Finding]:
    census, verdict, findings = scene.census, scene.verdict, []
    ranks = (*census.running, *census.starting, *census.silent, *census.ended)
    lost = sorted((rank for rank in ranks if rank.gpu_lost), key=lambda rank: rank.number)
    if lost and (verdict is None or verdict.state == "failed"):
        named = "; ".join(rank.describe() for rank in lost[:_MAX_NAMED])
        more = f" and {len(lost) - _MAX_NAMED} more" if len(lost) > _MAX_NAMED else ""
        message = (
            f"{named}{more}: NVML says that the GPU is lost. Drain the node and read its Xid log."
        )
        findings.append(about("gpu_lost", "critical", message, lost))
    if verdict and verdict.first:
        rank, departure = verdict.first
        message = (
            f"{rank.describe()}: left first, after step {rank.sums.steps}. It "
            f"{describe_departure(departure)}. Read that rank's log first."
        )
        findings.append(about("rank_lost", "critical", message, [rank]))
    return findings


def find_unheard(scene: Scene, settled: bool) -> list[Finding]:
    """`settled` says that all ranks have had time to report a first step."""
    census, findings = scene.census, []
    if census.silent and not (scene.verdict and scene.verdict.state != "failed"):
        message = (
            f"No report from {name_with_hosts(census.silent)}. Training may be going on: check "
            "the nodes, and the network to the aggregator."
        )
        findings.append(about("agent_unreachable", "warning", message, census.silent))
    if settled and 0 < census.coverage < 1:
        missing = set(range(census.world_size)) - {rank.number for rank in census.stepped}
        message = (
            f"{len(census.stepped)} of {census.world_size} ranks report steps, and MFU comes "
            f"from those. No steps from {name_ranks(missing)}."
        )
        if not scene.lead.reports_whole_batch:
            message += " Their tokens are not counted."
        findings.append(Finding("ranks_missing", "info", message, tuple(sorted(missing))))
    return findings
