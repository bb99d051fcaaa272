"""Books an attempt's steps, so that no figure depends on which rank kept the others waiting.

Each report's steps are held until all ranks have reported them. Then the time that they spent
waiting is moved out of the steps. Every rank adds to the sums. One rank, the timekeeper, adds to
the timeline: once the waits are moved, any rank would give the same one.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from mfu_agent.aggregator.accounting.ledger.causes import CauseAccounts
from mfu_agent.aggregator.accounting.ledger.parts import PartAccounts
from mfu_agent.aggregator.accounting.ledger.peer_waits import PeerWaits
from mfu_agent.aggregator.accounting.ledger.reported_steps import (
    RankAtStep,
    ReportedSteps,
    StepTime,
    fit_into,
    read_steps,
)
from mfu_agent.aggregator.accounting.ledger.steady import SteadySteps
from mfu_agent.aggregator.accounting.ledger.timeline import ESTIMATED, Timeline, longest_of
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.rank_groups import RankGroups
from mfu_agent.aggregator.model.sums import Sums, add_sums
from mfu_agent.wire.vocabulary import STEP_BOUNDS_SECONDS


class BookedPause(NamedTuple):
    """A long phase or a stall that was booked while it lasted. No step's `dt` gets it back."""

    step: int  # The step that ends it.
    time: Timeline
    usual_step_seconds: float


class StepAccounts:
    """Its sums and its timeline cover the time for which this aggregator has known the attempt."""

    def __init__(self) -> None:
        self.sums, self.timeline = Sums(), Timeline()
        self.timed_tokens = 0.0  # In the timeline's steps.
        self.step_counts: Counter[int] = Counter()  # By histogram bucket.
        self.phase_seconds: dict[str, float] = {}  # Before the first step and inside steps too.
        self.steady = SteadySteps()
        self.causes = CauseAccounts()
        self.parts = PartAccounts()
        self.timekeeper: Rank | None = None
        self.last_step = 0  # The newest step in the timeline, and when it ended.
        self.last_step_ended_at: float | None = None
        self.latest_step_seconds = 0.0
        self.first_step_began_at: float | None = None
        self.booked_at = -math.inf  # When any rank's steps were last booked.
        self.pause: BookedPause | None = None
        self.phases_since_step: dict[str, float] = {}  # The longest that any rank has shown.
        self._estimated_until = 0.0  # The step time that `book_estimates` has covered.
        self._newest: dict[Rank, RankAtStep] = {}
        self._held: list[ReportedSteps] = []
        self._waits = PeerWaits()
        self._named_before: dict[str, float] = {}  # The phases of the timeline's last step.

    def add(self, rank: Rank) -> None:
        """Takes a report that brought steps."""
        steps = read_steps(rank, self.at_last_step(rank), rank.heard_at)
        self._newest[rank] = steps.after
        self._held.append(steps)
        self._waits.add(steps)
        self.causes.add(steps)
        self.parts.add(rank)
        self.steady.see_slowed(rank)

    def succeed(self, predecessor: Rank, rank: Rank) -> None:
        """`rank` has restarted alone, and its totals include those of `predecessor`."""
        self._newest[rank] = RankAtStep.from_totals(predecessor.totals)
        self._newest.pop(predecessor, None)

    def at_last_step(self, rank: Rank) -> RankAtStep:
        return self._newest.get(rank) or RankAtStep.from_totals(rank.offset)

    def book(
        self, groups: RankGroups, lead: Rank, settled: bool, hold_seconds: float, now: float
    ) -> None:
        """Books the steps that all ranks have reported, and those held for `hold_seconds`."""
        if not self._held:
            return
        live = [*groups.running, *(() if settled else groups.starting)]
        reached = min(
            [rank.sums.steps for rank in live if not rank.has_restarted], default=math.inf
        )
        if not settled and groups.counts()["missing"]:
            reached = 0
        keeper = self.timekeeper or lead
        has_left = keeper not in live
        held, self._held, booked = self._held, [], [self.sums]
        for steps in held:
            if steps.last <= reached or now - steps.heard_at >= hold_seconds:
                # Another rank takes over once all that a departed timekeeper reported is booked.
                is_free = has_left and keeper.sums.steps <= max(self.last_step, keeper.offset.steps)
                if steps.rank is not keeper and is_free and steps.last > self.last_step:
                    keeper, has_left = steps.rank, steps.rank not in live
                waited = self._book(steps, is_timekeeper=steps.rank is keeper)
                booked.append(steps.sums.shortened_by(waited))
                self.booked_at = now
            else:
                self._held.append(steps)
        self.sums = add_sums(booked)
        oldest = min([steps.first for steps in self._held], default=math.inf)
        self._waits.forget_before(int(min(oldest, reached + 1, self.last_step + 1)))

    def book_estimates(self, shares: Mapping[str, float]) -> None:
        """Each share holds for the step time that was booked since the last call."""
        seconds = self.timeline.step_seconds - self._estimated_until
        self._estimated_until = self.timeline.step_seconds
        if lost := {(name, ESTIMATED): share * seconds for name, share in shares.items() if share}:
            self.timeline += Timeline(lost_seconds=lost)

    def _book(self, steps: ReportedSteps, is_timekeeper: bool) -> float:
        """Returns the time that the steps spent waiting."""
        if self._waits.needs_means(steps):
            steps.keep_only_mean()
        waits = self._waits.waits(steps)
        self._take_out_pause(steps, waits)
        self.steady.add(steps, waits)
        if is_timekeeper:
            self.timekeeper = steps.rank
            self._extend_timeline(steps, waits)
        return sum(waits) + (waits[0] * (steps.unlisted.repeats - 1) if steps.unlisted else 0.0)

    def _take_out_pause(self, steps: ReportedSteps, waits: list[float]) -> None:
        """Where the step's `dt` covers a pause that is booked already, that counts as a wait."""
        pause = self.pause
        if pause is None or not steps.first <= pause.step <= steps.last or not steps.is_timed:
            return
        times = steps.times()
        outside = sum((t.gap_seconds + w) * t.repeats for t, w in zip(times, waits, strict=True))
        index = max(
            range(len(times)), key=lambda i: (times[i].seconds - waits[i]) * times[i].repeats
        )
        spare = times[index].seconds - waits[index] - pause.usual_step_seconds
        missing = (pause.time.named_seconds - outside) / times[index].repeats
        waits[index] += max(min(missing, spare), 0.0)

    def _extend_timeline(self, steps: ReportedSteps, waits: list[float]) -> None:
        wall = in_steps = 0.0
        count, phases = 0, defaultdict[str, float](float)
        repeated = max(self.last_step + 1 - steps.first, 0)  # By an earlier timekeeper.
        for time, wait in zip(steps.times(), waits, strict=True):
            new, repeated = max(time.repeats - repeated, 0), max(repeated - time.repeats, 0)
            seconds = time.seconds - wait
            outside = 0.0 if time.number == 1 else time.gap_seconds + wait
            for name, part in self._name_time(time, outside):
                phases[name] += part * new
            wall, in_steps = wall + (seconds + outside) * new, in_steps + seconds * new
            count, self.latest_step_seconds = count + new, seconds
            self.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds * (1 - 1e-9))] += new
            if new and time.number is not None:
                self.steady.add_step(time.number, seconds)
        named, stalled = dict(phases), 0.0
        if self.pause and steps.first <= self.pause.step <= steps.last:
            stalled = min(self.pause.time.stalled_seconds, max(wall - in_steps, 0.0))
            named = longest_of(named, self.pause.time.phase_seconds)
        named = fit_into(wall - in_steps - stalled, named)
        parts, exchange_seconds = self.parts.book()
        exchanged = min(exchange_seconds * count, in_steps)
        lost = self.causes.book(steps, wall, exchanged, self.pause.step if self.pause else 0)
        self.timeline += Timeline(wall, in_steps, count, named, stalled, lost, parts)
        self.timed_tokens += steps.sums.timed_tokens * count / steps.sums.steps
        for name, part in longest_of(steps.phase_seconds(), named, self.phases_since_step).items():
            self.phase_seconds[name] = self.phase_seconds.get(name, 0.0) + part
        self.phases_since_step = {}
        self.last_step, self.last_step_ended_at = steps.last, steps.ended_at
        if self.first_step_began_at is None and count:
            self.first_step_began_at = steps.ended_at - wall

    def _name_time(self, time: StepTime, outside: float) -> list[tuple[str, float]]:
        """Time outside a step goes to any rank's phases, or to those that the step before left."""
        longest = self._waits.longest_phases(time.number)
        earlier = self._waits.longest_phases(time.number - 1) if time.number else {}
        left = {name: part - self._named_before.get(name, 0.0) for name, part in earlier.items()}
        named = self._named_before = fit_into(outside, longest_of(longest, time.phase_seconds))
        return [*named.items(), *fit_into(outside - sum(named.values()), left).items()]
