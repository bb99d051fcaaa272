"""The steps that one report of one rank added, as the time accounts need them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mfu_agent.aggregator.figures.sums import Sums, read_sums
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.wire import pb


class RankAtStep(NamedTuple):
    """A rank's totals as they were when a step ended."""

    totals: pb.Totals
    sums: Sums
    wall_seconds: float
    phase_seconds: Mapping[str, float]

    @classmethod
    def from_totals(cls, totals: pb.Totals) -> RankAtStep:
        """This may include a phase after the step, which plain totals can't tell apart."""
        phases = dict(totals.phase_seconds) if totals.steps else {}
        return cls(totals, read_sums(totals), totals.wall_seconds, phases)


class StepTime(NamedTuple):
    """One step and the gap before it, or the mean of `repeats` steps that were not listed."""

    number: int | None
    seconds: float
    gap_seconds: float
    phase_seconds: Mapping[str, float]  # The named part of the gap.
    repeats: int = 1


@dataclass
class ReportedSteps:
    rank: Rank
    before: RankAtStep
    after: RankAtStep
    sums: Sums
    times: list[StepTime]  # In order. Steps whose `dt` was not believed are left out.
    ended_at: float
    heard_at: float

    @property
    def first(self) -> int:
        return int(self.before.sums.steps) + 1

    @property
    def last(self) -> int:
        return int(self.after.sums.steps)

    @property
    def has_unlisted(self) -> bool:
        return bool(self.times) and self.times[0].number is None

    def mean(self) -> StepTime:
        count = sum(time.repeats for time in self.times)
        seconds = gap_seconds = 0.0
        phases: dict[str, float] = {}
        for time in self.times:
            weight = time.repeats / count
            seconds, gap_seconds = (
                seconds + time.seconds * weight,
                gap_seconds + time.gap_seconds * weight,
            )
            for name, part in time.phase_seconds.items():
                phases[name] = phases.get(name, 0.0) + part * weight
        return StepTime(None, seconds, gap_seconds, phases, count)

    def phase_seconds(self) -> dict[str, float]:
        """All of the rank's phases since the report before, inside steps too."""
        then = self.before.phase_seconds
        return {name: now - then.get(name, 0.0) for name, now in self.after.phase_seconds.items()}


def read_steps(rank: Rank, before: RankAtStep, now: float) -> ReportedSteps:
    """From the rank's newest report, which must have brought a step."""
    recent, times = rank.recent_steps, []
    sums = rank.sums.since(before.sums)
    if recent is None:
        after = RankAtStep.from_totals(rank.totals)
    else:
        totals, parts = {}, {}
        for phase in recent.phases:
            totals[phase.name] = phase.total_seconds
            if phase.gap_seconds:
                parts[phase.name] = phase.gap_seconds[:]
        after = RankAtStep(rank.totals, rank.sums, recent.wall_seconds, totals)
        seconds, gaps = recent.step_seconds[:], recent.gap_seconds[:]
        for index in range(-min(len(seconds), int(sums.steps)), 0):
            phases = {name: part[index] for name, part in parts.items() if part[index]}
            number = int(rank.sums.steps) + index + 1
            times.append(StepTime(number, seconds[index], gaps[index], phases))
    steps = ReportedSteps(
        rank, before, after, sums, times, now - rank.activity.step_age_seconds, now
    )
    if len(times) < sums.steps and (mean := _mean_of_unlisted(steps)):
        times.insert(0, mean)
    return steps


def _mean_of_unlisted(steps: ReportedSteps) -> StepTime | None:
    before, after, listed = steps.before, steps.after, steps.times
    count = sum(after.totals.step_counts) - sum(before.totals.step_counts) - len(listed)
    seconds = steps.sums.step_seconds - sum(time.seconds for time in listed)
    if count <= 0 or seconds <= 0:
        return None
    gaps = after.wall_seconds - before.wall_seconds - steps.sums.step_seconds
    gaps -= sum(time.gap_seconds for time in listed)
    phases = {
        name: total - sum(time.phase_seconds.get(name, 0.0) for time in listed)
        for name, total in steps.phase_seconds().items()
    }
    means = {name: part / count for name, part in fit_into(gaps, phases).items()}
    return StepTime(None, seconds / count, gaps / count, means, count)


def fit_into(room_seconds: float, phase_seconds: Mapping[str, float]) -> dict[str, float]:
    """The phases, shortened alike if together they would take more than `room_seconds`."""
    named = sum(seconds for seconds in phase_seconds.values() if seconds > 0)
    scale = max(room_seconds, 0.0) / named if named > max(room_seconds, 0.0) else 1.0
    return {name: seconds * scale for name, seconds in phase_seconds.items() if seconds * scale > 0}
