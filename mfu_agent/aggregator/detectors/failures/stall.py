"""Finds a run that has stopped stepping, and the ranks that may be holding it up."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.evidence.hang_text import advise, describe_hang
from mfu_agent.aggregator.evidence.hangs import Hang, HangFinder
from mfu_agent.aggregator.model.endings import Outcome
from mfu_agent.aggregator.model.finding import Finding, finding_for_ranks, name_with_hosts
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.records.run_states import FINISHED
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wording.numbers import duration

_COMPILING_STEPS = 2
_CAPTURING_STEPS = 5  # Megatron captures its CUDA graphs after step 3.
_CAPTURING_RATIO = 5  # How many times longer a stall takes until then.
_PAUSE_SECONDS, _PAUSE_STEPS = 10.0, 3
_IDLE_RATIO = 0.8  # The part of the shortest stall for which a culprit must have shown no work.
_TIMEOUT_RATIO = 0.75  # A wait for this much of the time-out is a stall.
_SURE_WORK = ("compile", "io", "gpu")  # An endless loop uses the CPU too, but does none of these.


class _Pauses:
    """The pauses that are this loop's habit. A hang that it once got over is not one of them."""

    def __init__(self) -> None:
        self.gap_seconds = 0.0  # The longest ordinary gap outside phases.
        self.phase_seconds: dict[str, float] = {}  # The longest ordinary time in each phase.
        self._stall_seconds: deque[float] = deque(maxlen=4)  # Of the last stalls that ended.
        self._reported_seconds = 0.0
        self._phase, self._phase_seconds = "", 0.0

    def learn(self, lead: Rank, ordinary: bool, stalled: bool) -> None:
        """A gap that ended since the last review is learned only if it was `ordinary`."""
        activity = lead.activity
        # A new lead rank reports the same gaps, a little longer or shorter.
        if activity.longest_quiet_seconds > 1.1 * self._reported_seconds:
            self._reported_seconds = activity.longest_quiet_seconds
            if ordinary:
                self.gap_seconds = self._reported_seconds
        name, seconds = self._phase, self._phase_seconds
        self._phase, self._phase_seconds = activity.phase, activity.quiet_seconds
        if name and name != self._phase and name in lead.totals.phase_seconds and not stalled:
            self.phase_seconds[name] = max(self.phase_seconds.get(name, 0.0), seconds)

    def add_stall(self, seconds: float) -> None:
        self._stall_seconds.append(seconds)

    def recurring_seconds(self) -> float:
        """The longest stall that has ended twice at about that length, as a checkpoint would."""
        lengths = sorted(self._stall_seconds)
        alike = (long for short, long in pairwise(lengths) if long < 1.25 * short)
        return max(alike, default=0.0)


class StallDetector(Detector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pauses = _Pauses()
        self._stall: Finding | None = None  # It is kept until the next step.
        self._paused: Finding | None = None
        self._hang: Hang | None = None  # The stacks behind those two.
        self._hangs, self._wait = HangFinder(), ""
        self._stall_seconds = 0.0
        self._steps = math.inf  # The lead rank's steps at the review before.
        self._stalled_at_step = 0.0

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        groups, lead = attempt.ranks, attempt.lead
        stalled = self._stall is not None
        self._pauses.learn(lead, not stalled and self._steps >= _CAPTURING_STEPS, stalled)
        if lead.sums.steps > self._steps:
            self._paused = self._hang = None
        self._steps = lead.sums.steps
        if self._stall and self._steps > self._stalled_at_step:
            self._stall = None
            self._pauses.add_stall(self._stall_seconds)
        if attempt.outcome:
            yield from self._at_ending(attempt, attempt.outcome, evidence)
            return
        heard = groups.running or ([] if groups.stepped else groups.starting)
        if not heard:
            return
        # Ranks that give up waiting leave one by one, and what they waited for must not be lost.
        hang = self._hangs.find([*heard, *filter(_has_paused, groups.ended)], groups.world_size)
        usual_seconds = evidence.speed.usual_step_seconds()
        self._wait = _describe_wait(heard, usual_seconds)
        if debugged := [rank for rank in heard if rank.pause and rank.pause.state == "debugger"]:
            where = f"{name_with_hosts(debugged)} at a debugger's prompt"
            message, self._stall = f"{self._wait}: {where}", None
            yield finding_for_ranks("paused", "info", message, debugged, "debugger")
        elif stall := self._find(attempt, heard, usual_seconds, hang):
            opened_at = self._stall.opened_at if self._stall else attempt.now
            self._stall = dataclasses.replace(stall, opened_at=opened_at)
            self._stall_seconds = heard[0].activity.step_age_seconds
            self._stalled_at_step = self._steps
            evidence.stalled, evidence.hang, self._hang = True, hang, hang
            yield self._stall
        elif hang and self._is_paused(heard, usual_seconds, hang):
            message = f"{self._wait}: {describe_hang(hang)}"
            paused = finding_for_ranks("paused", "info", message, _in_order(hang.culprits))
            opened_at = self._paused.opened_at if self._paused else attempt.now
            self._paused = dataclasses.replace(paused, opened_at=opened_at)
            evidence.hang = self._hang = hang
            yield self._paused

    def _at_ending(
        self, attempt: AttemptSnapshot, outcome: Outcome, evidence: Evidence
    ) -> Iterator[Finding]:
        """The dumps that NCCL's watchdog leaves arrive with the ranks' endings."""
        last, groups = self._stall or self._paused, attempt.ranks
        if last is None or outcome.state == FINISHED:
            return
        hang = self._hangs.find([*groups.running, *groups.ended], groups.world_size)
        if hang and hang.faults and not (self._hang and self._hang.faults):
            message, evidence.hang = f"{self._wait}: {describe_hang(hang)}", hang
            reason = last.kind == "stalled" and hang.verdict
            last = finding_for_ranks(last.kind, last.severity, message, _in_order(hang.culprits))
            blame, advice = advise(hang)
            last = dataclasses.replace(last, reason=reason or "", blame=blame, advice=advice)
        else:
            evidence.hang = self._hang
        message = f"The run ended while it was {last.kind}. {last.message}"
        yield dataclasses.replace(last, message=message)

    def _is_paused(self, heard: list[Rank], usual_seconds: float, hang: Hang) -> bool:
        """Start-up and named phases are expected to take time, unless nothing is at work."""
        shortest = self.settings.stall_seconds
        quiet_seconds = min(rank.activity.quiet_seconds for rank in heard)
        if any(rank.activity.phase or not rank.sums.steps for rank in heard):
            return quiet_seconds > shortest and hang.find_work(_IDLE_RATIO * shortest) == ""
        habit_seconds = max(_PAUSE_STEPS * usual_seconds, 1.25 * self._pauses.gap_seconds)
        return quiet_seconds > max(min(_PAUSE_SECONDS, shortest), habit_seconds)

    def _find(
        self, attempt: AttemptSnapshot, heard: list[Rank], usual_seconds: float, hang: Hang | None
    ) -> Finding | None:
        groups, settings, first = attempt.ranks, self.settings, heard[0].activity
        shortest = max(settings.stall_seconds, settings.stall_steps * usual_seconds)
        # Each rank measures how long it has been quiet, so a late report can't look like a stall.
        is_early = max(first.quiet_seconds, first.step_age_seconds) <= shortest
        is_idle = hang is not None and hang.find_work(first.quiet_seconds / 3) == ""
        is_doomed = hang is not None and hang.has_waited(_TIMEOUT_RATIO, is_idle)
        if is_early and not first.stopped and not is_doomed:
            return None
        stopped = [rank for rank in (*groups.running, *groups.starting) if rank.activity.stopped]
        work = hang.find_work(_IDLE_RATIO * shortest) if hang else None
        watched = sum(rank.pause is not None for rank in heard) + len(groups.ended)
        if hang and not work and not hang.blamed and watched < groups.world_size:
            work = None  # A rank that is not watched may be the one at work.
        # A suspended process can't be saving a checkpoint, so it gets no extra time.
        allowed = shortest if stopped else max(shortest, self._allowed_quiet_seconds(heard, work))
        quiet = is_doomed or min(rank.activity.quiet_seconds for rank in heard) > allowed
        if not quiet and not self._only_enters_phases(heard, shortest):
            return None

        newest = max(rank.sums.steps for rank in heard)
        behind = [r for r in heard if r.sums.steps < newest and not r.activity.stopped]
        by_reason = {
            "stopped": stopped,
            "silent": groups.silent,
            "gone": [rank for rank in groups.ended if not _has_paused(rank)],
            "behind": behind,
            "in a phase": [rank for rank in heard if rank.activity.phase],
        }
        if len(by_reason["in a phase"]) == len(heard) or not quiet:
            del by_reason["in a phase"]
        culprits = hang.culprits if hang else []
        if culprits:  # The stacks tell better than a step count who holds up the run.
            for how in by_reason.keys() & {"behind", "in a phase"}:
                by_reason[how] = _in_order(set(by_reason[how]).intersection(culprits))
        if hang and hang.verdict != "stuck":
            del by_reason["behind"]  # A rank in a wrong collective is not waited for.
        named = [f"{name_with_hosts(ranks)} {how}" for how, ranks in by_reason.items() if ranks]
        waiting = "all ranks wait at the same step" if quiet else "the loop keeps entering phases"
        opening = "; ".join(named) or ("" if culprits else waiting)
        evidence = describe_hang(hang, opening) if hang else opening
        message = f"{self._wait}: {evidence}"
        reason = next((how.replace(" ", "_") for how, ranks in by_reason.items() if ranks), "")
        if hang and culprits and not reason:
            reason = "stuck" if hang.verdict == "stuck" else "mismatch"
        reason = reason or ("" if quiet else "only_phases")
        suspects = _in_order(set(culprits).union(*by_reason.values()))
        finding = finding_for_ranks("stalled", "critical", message, suspects, reason)
        if hang is None or (suspects and not culprits):
            return finding
        blame, advice = advise(hang)
        return dataclasses.replace(finding, blame=blame, advice=advice)

    def _allowed_quiet_seconds(self, heard: list[Rank], work: str | None) -> float:
        """`work` is as `Hang.find_work` gives it."""
        settings, pauses = self.settings, self._pauses
        steps = max(rank.sums.steps for rank in heard)
        if steps < _COMPILING_STEPS:
            return settings.stall_phase_seconds
        allowed = max(2 * pauses.gap_seconds, 1.25 * pauses.recurring_seconds())
        if steps < _CAPTURING_STEPS:
            capturing = _CAPTURING_RATIO * settings.stall_seconds
            allowed = max(allowed, min(capturing, settings.stall_phase_seconds))
        for phase in {rank.activity.phase for rank in heard} - {""}:
            longest = pauses.phase_seconds.get(phase, 0.0)
            allowed = max(allowed, settings.stall_phase_seconds, 2 * longest)
        if work in _SURE_WORK:
            allowed = max(allowed, settings.stall_phase_seconds)
        if work or (work is None and not any(rank.activity.names_phases for rank in heard)):
            allowed = max(allowed, settings.stall_unnamed_seconds)
        return allowed

    def _only_enters_phases(self, heard: list[Rank], shortest: float) -> bool:
        """Whether phases have come and gone with no step, for longer than any one may last."""
        pauses = self._pauses
        allowed = self.settings.stall_phase_seconds + sum(pauses.phase_seconds.values())
        allowed = max(allowed, shortest, 1.25 * pauses.recurring_seconds())
        activities = [rank.activity for rank in heard]
        return min(a.step_age_seconds for a in activities) > allowed and any(
            a.step_age_seconds - a.quiet_seconds > allowed for a in activities
        )


def _has_paused(rank: Rank) -> bool:
    return rank.pause is not None


def _in_order(ranks: Iterable[Rank]) -> list[Rank]:
    return sorted(ranks, key=lambda rank: rank.number)


def _describe_wait(heard: list[Rank], usual_seconds: float) -> str:
    waited = duration(min(rank.activity.step_age_seconds for rank in heard))
    if newest := max(rank.sums.steps for rank in heard):
        text = (
            f"No step for {waited} since step {newest}, where one takes {duration(usual_seconds)}"
        )
    else:
        text = f"No first step after {waited}"
    phase = next((rank.activity.phase for rank in heard if rank.activity.phase), "")
    return f"{text}, in phase {phase!r}" if phase else text
