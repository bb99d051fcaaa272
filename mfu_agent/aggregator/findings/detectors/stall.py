"""Finds a run that has stopped stepping, and the ranks that may be holding it up."""

from __future__ import annotations

from collections.abc import Iterator

from mfu_agent.aggregator.findings.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.findings.finding import (
    Finding,
    duration,
    finding_for_ranks,
    name_with_hosts,
)
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.rank import Rank


class StallDetector(Detector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._longest_phase: dict[str, float] = {}
        self._phase, self._phase_seconds = "", 0.0

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        if attempt.outcome:
            return
        groups, settings = attempt.ranks, self.settings
        usual_step_seconds = evidence.speed.usual_step_seconds()
        self._learn_phase(attempt.lead)
        heard = groups.running or ([] if groups.stepped else groups.starting)
        shortest = max(settings.stall_seconds, settings.stall_steps * usual_step_seconds)
        # Each rank measures how long it has been quiet, so a late report can't look like a stall.
        if not heard or (
            heard[0].activity.quiet_seconds <= shortest and not heard[0].activity.stopped
        ):
            return
        stopped = [rank for rank in (*groups.running, *groups.starting) if rank.activity.stopped]
        # A suspended process can't be saving a checkpoint, so it gets no extra time.
        allowed = shortest if stopped else max(shortest, self._allowed_quiet_seconds(heard))
        if min(rank.activity.quiet_seconds for rank in heard) <= allowed:
            return

        newest = max(rank.sums.steps for rank in heard)
        behind = [r for r in heard if r.sums.steps < newest and not r.activity.stopped]
        by_reason = {
            "stopped": stopped,
            "silent": groups.silent,
            "gone": groups.ended,
            "behind": behind,
            "in a phase": [rank for rank in heard if rank.activity.phase],
        }
        if len(by_reason["in a phase"]) == len(heard):
            del by_reason["in a phase"]
        waited = duration(min(rank.activity.step_age_seconds for rank in heard))
        if newest:
            usual = duration(usual_step_seconds)
            message = f"No step for {waited} since step {newest}, where one takes {usual}"
        else:
            message = f"No first step after {waited}"
        if phase := next((rank.activity.phase for rank in heard if rank.activity.phase), ""):
            message += f", in phase {phase!r}"
        named = [f"{name_with_hosts(ranks)} {how}" for how, ranks in by_reason.items() if ranks]
        message += ": " + ("; ".join(named) or "all ranks wait at the same step")
        reason = next((how.replace(" ", "_") for how, ranks in by_reason.items() if ranks), "")
        suspects = sorted(set().union(*by_reason.values()), key=lambda rank: rank.number)
        evidence.stalled = True
        yield finding_for_ranks("stalled", "critical", message, suspects, reason)

    def _allowed_quiet_seconds(self, heard: list[Rank]) -> float:
        settings, activities = self.settings, [rank.activity for rank in heard]
        allowed = 2 * max(activity.longest_quiet_seconds for activity in activities)
        # Start-up lasts until the second step, since the first ones compile.
        if max(rank.sums.steps for rank in heard) < 2:
            return settings.stall_phase_seconds
        for phase in {activity.phase for activity in activities} - {""}:
            longest = self._longest_phase.get(phase, 0.0)
            allowed = max(allowed, settings.stall_phase_seconds, 2 * longest)
        if not any(activity.names_phases for activity in activities):
            allowed = max(allowed, settings.stall_unnamed_seconds)
        return allowed

    def _learn_phase(self, lead: Rank) -> None:
        name, seconds = self._phase, self._phase_seconds
        self._phase, self._phase_seconds = lead.activity.phase, lead.activity.quiet_seconds
        if name and name != self._phase and name in lead.totals.phase_seconds:
            self._longest_phase[name] = max(self._longest_phase.get(name, 0.0), seconds)
