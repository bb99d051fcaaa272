"""Finds ranks and GPUs that are lost, unreachable, or do not report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mfu_agent.aggregator.evidence.deaths import explain_death
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.model.finding import Finding, finding_for_ranks, name_with_hosts
from mfu_agent.records.run_states import FAILED
from mfu_agent.wording.numbers import name_ranks

_MAX_NAMED = 8
_UNKNOWN_ENDING = (
    "All ranks were killed or cut off at once, and none reported a fault. Ray ends workers so "
    "when their work is done, and so does SIGKILL to a whole job: read the launcher's log. To "
    "have a finish recorded, call mfu_agent.shutdown() after the last step."
)


class LossDetector(Detector):
    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        groups, outcome = attempt.ranks, attempt.outcome
        ranks = (*groups.running, *groups.starting, *groups.silent, *groups.ended)
        lost = sorted((rank for rank in ranks if rank.gpu_lost), key=lambda rank: rank.number)
        if lost and (outcome is None or outcome.state == FAILED or not outcome.is_known):
            named = "; ".join(rank.describe() for rank in lost[:_MAX_NAMED])
            named += f" and {len(lost) - _MAX_NAMED} more" if len(lost) > _MAX_NAMED else ""
            message = (
                f"{named}: NVML says that the GPU is lost, or needs a reset. Drain the node and "
                "read its Xid log."
            )
            finding = finding_for_ranks("gpu_lost", "critical", message, lost)
            yield replace(finding, blame="node", advice="Restart the run on other nodes.")
        if outcome and outcome.first_to_leave:
            yield explain_death(*outcome.first_to_leave)
        elif outcome and not outcome.is_known:
            yield Finding("ending_unknown", "info", _UNKNOWN_ENDING)


class SilenceDetector(Detector):
    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        groups, outcome = attempt.ranks, attempt.outcome
        if evidence.stalled or (outcome and outcome.first_to_leave):
            return  # The stall or the lost rank explains the silence.
        if groups.silent and (outcome is None or outcome.state == FAILED):
            message = (
                f"No report from {name_with_hosts(groups.silent)}. Training may be going on: check "
                "the nodes, and the network to the aggregator."
            )
            yield finding_for_ranks("agent_unreachable", "warning", message, groups.silent)
        if attempt.settled and 0 < groups.coverage < 1:
            missing = set(range(groups.world_size)) - {rank.number for rank in groups.stepped}
            message = (
                f"{len(groups.stepped)} of {groups.world_size} ranks report steps, and MFU comes "
                f"from those. No steps from {name_ranks(missing)}."
            )
            if not attempt.lead.reports_whole_batch:
                message += " Their tokens are not counted."
            yield Finding("ranks_missing", "info", message, tuple(sorted(missing)))
