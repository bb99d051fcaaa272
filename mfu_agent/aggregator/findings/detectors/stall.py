"""Finds a run that has stopped stepping, and the ranks that may be holding it up."""

from __future__ import annotations

from mfu_agent.aggregator.findings.finding import Finding, Scene, about, duration, name_with_hosts
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.rank import Rank


class StallDetector:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._longest_phase: dict[str, float] = {}
        self._phase = ("", 0.0)

    def find(self, scene: Scene, usual_step_seconds: float) -> list[Finding]:
        census, settings = scene.census, self._settings
        self._learn_phase(scene.lead)
        heard = census.running or ([] if census.stepped else census.starting)
        shortest = max(settings.stall_seconds, settings.stall_steps * usual_step_seconds)
        # Ranks time their own quiet, so a late report can't look like a stall.
        if not heard or (
            heard[0].activity.quiet_seconds <= shortest and not heard[0].activity.stopped
        ):
            return []
        stopped = [rank for rank in (*census.running, *census.starting) if rank.activity.stopped]
        # A suspended process is saving no checkpoint.
        allowed = shortest if stopped else max(shortest, self._allowance(heard))
        if min(rank.activity.quiet_seconds for rank in heard) <= allowed:
            return []

        newest = max(rank.sums.steps for rank in heard)
        behind = [r for r in heard if r.sums.steps < newest and not r.activity.stopped]
        groups = {
            "stopped": stopped,
            "silent": census.silent,
            "gone": census.ended,
            "behind": behind,
            "in a phase": [rank for rank in heard if rank.activity.phase],
        }
        if len(groups["in a phase"]) == len(heard):
            del groups["in a phase"]
        waited = duration(min(rank.activity.step_age_seconds for rank in heard))
        if newest:
            usual = duration(usual_step_seconds)
            message = f"No step for {waited} since step {newest}, where one takes {usual}"
        else:
            message = f"No first step after {waited}"
        if phase := next((rank.activity.phase for rank in heard if rank.activity.phase), ""):
            message += f", in phase {phase!r}"
        named = [f"{name_with_hosts(ranks)} {how}" for how, ranks in groups.items() if ranks]
        message += ": " + ("; ".join(named) or "all ranks wait at the same step")
        reason, ranks = next(((how, ranks) for how, ranks in groups.items() if ranks), ("", []))
        others = [r for group in groups.values() if group is not ranks for r in group]
        suspects = sorted({*ranks, *others}, key=lambda rank: rank.number)
        return [about("stalled", "critical", message, suspects, reason.replace(" ", "_"))]

    def _allowance(self, heard: list[Rank]) -> float:
        settings, activities = self._settings, [rank.activity for rank in heard]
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
        name, seconds = self._phase
        self._phase = (lead.activity.phase, lead.activity.quiet_seconds)
        if name and name != self._phase[0] and name in lead.totals.phase_seconds:
            self._longest_phase[name] = max(self._longest_phase.get(name, 0.0), seconds)
