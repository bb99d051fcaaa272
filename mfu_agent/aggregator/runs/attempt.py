"""One launch of a run: its ranks, and the order in which each review updates its parts."""

from __future__ import annotations

import math
from operator import add

from mfu_agent.aggregator.accounting.figures.measurement import Measurement, Meter
from mfu_agent.aggregator.accounting.figures.periods import RecentPeriod
from mfu_agent.aggregator.accounting.figures.pipeline import Pipeline, read_pipeline
from mfu_agent.aggregator.accounting.figures.totals import AttemptTotals
from mfu_agent.aggregator.accounting.ledger.time_accounts import TimeAccounts
from mfu_agent.aggregator.diagnosis.review import Diagnosis
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot
from mfu_agent.aggregator.model.endings import Outcome, judge_attempt
from mfu_agent.aggregator.model.errors import ErrorGuard
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.rank_groups import RankGroups, group_ranks
from mfu_agent.aggregator.model.sums import Sums, read_sums
from mfu_agent.records.run_states import FINISHED, RUNNING, STALLED
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wire import pb

_REJOIN_SECONDS = 30.0  # For the ranks to come back after an aggregator's restart.
_SETTLE_SECONDS = 20.0  # After one rank's first step, for the other ranks to report theirs.
_RELAUNCH_SECONDS = (
    5.0  # A stream that closed this long before a process began is another launch's.
)
_LATE_AGENT_SECONDS = 10.0  # A short job can end before its last agent has started.


class Attempt:
    def __init__(self, first: Rank, settings: Settings, guard: ErrorGuard, now: float) -> None:
        self.key, self.world_size = first.identity.attempt, first.identity.world_size
        self.ranks: dict[int, Rank] = {}
        self.departed: set[Rank] = set()
        self.lead = first  # The lowest rank that steps. Its profile describes the run.
        self.began_at = now
        self.stepped_at = -math.inf  # When the newest step ended.
        self.first_step_at = math.inf  # When the first step was reported.
        self.reviewed_at = -math.inf
        self.ended_at: float | None = None
        self.retired_at: float | None = None  # When a newer attempt took its place.
        self.failing_since: float | None = None  # Every review since has met an internal error.
        self.dropped = False  # The cluster has forgotten this attempt.
        self.is_mixed_up = False  # Some of its ranks may belong to another job.
        self.internal_errors = 0  # Faults that its training processes have contained.
        self.changed = False  # A report has come since the last review.
        self.interval_seconds = 1.0  # How often its agents are told to report.
        self.name_clashes: list[str] = []  # Other live runs that were given the same name.
        self.credited_flops: dict[tuple[str, str], float] = {}  # Seen by the cluster's counters.

        self.rank_groups = RankGroups(self.world_size)
        self.outcome: Outcome | None = None
        self.profiled: Rank | None = None  # The lowest rank that has explained the newest capture.
        self.accounts = AttemptTotals()
        self.raw_sums = Sums()  # As the ranks reported them, since this aggregator has known them.
        self.time = TimeAccounts()
        self.recent = RecentPeriod(settings.window_seconds)
        self._pipeline: Pipeline | None = None
        self.diagnosis = Diagnosis(settings, guard)
        self._publish(Measurement())

        self._settings, self._guard = settings, guard
        self._resumed = self._in_order = False

    @property
    def state(self) -> str:
        if self.outcome:
            return self.outcome.state
        return STALLED if self.diagnosis.evidence.stalled else RUNNING

    @property
    def is_rejoining(self) -> bool:
        """Whether ranks that an earlier aggregator knew may still be on their way."""
        waited = self.reviewed_at - self.began_at > _REJOIN_SECONDS
        return self._resumed and len(self.ranks) < self.world_size and not waited

    @property
    def is_joining(self) -> bool:
        """Whether only some ranks have stepped so far, so that the run's tokens are too few."""
        patience = _SETTLE_SECONDS + 2 * self.interval_seconds
        is_early = self.reviewed_at - self.first_step_at <= patience
        return is_early and 0 < self.rank_groups.coverage < 1 and not self.lead.reports_whole_batch

    @property
    def is_dt_believed(self) -> bool:
        return self.lead.last_added.step_seconds > 0 or not self.lead.last_added.steps

    def expected_ranks(self, now: float) -> int:
        """How many ranks report, or are about to."""
        return self.world_size if now - self.began_at < 2 * _REJOIN_SECONDS else len(self.ranks)

    @property
    def has_stepped(self) -> bool:
        return self.stepped_at > -math.inf

    @property
    def is_over(self) -> bool:
        """Whether the attempt has ended, and the last review expected no further rank."""
        wait = _LATE_AGENT_SECONDS if len(self.ranks) < self.world_size else 0
        return self.ended_at is not None and self.reviewed_at >= self.ended_at + wait

    def has_live_ranks(self, now: float) -> bool:
        return any(rank.is_live(now, self.interval_seconds) for rank in self.ranks.values())

    def is_alive(self, now: float) -> bool:
        """Whether this attempt could go on beside a newer one."""
        return self.state == RUNNING and not self.departed and self.has_live_ranks(now)

    def admits(self, rank: Rank) -> bool:
        """Whether a new rank with this attempt's key can belong here. A relaunch repeats a key."""
        if rank.number in self.ranks:
            return False
        if self.ended_at is not None:
            grace = _REJOIN_SECONDS if self.state == FINISHED else 0
            return rank.started_at < self.ended_at + grace
        # A process that started after all known ranks were lost belongs to a relaunch.
        return any(
            r.departure or not r.closed_at or rank.started_at < r.closed_at + _RELAUNCH_SECONDS
            for r in self.ranks.values()
        )

    def join(self, rank: Rank, now: float) -> None:
        """Takes in all that the rank has reported. The rank succeeds any that has its number."""
        predecessor, self.ranks[rank.number] = self.ranks.get(rank.number), rank
        self._in_order = False
        self.time.join(rank)
        if rank.offset.steps:
            self._resumed = True
            self._note_step(rank, now)
        added = rank.sums.since(read_sums(rank.offset))
        if predecessor is not None:
            self.departed.discard(predecessor)
            if predecessor.sums.steps:
                rank.inherit(predecessor)
                self.time.steps.succeed(predecessor, rank)
            if predecessor is self.lead:
                self.lead = rank
        self.add(rank, added, now)

    def release(self, leaving: list[Rank], now: float) -> None:
        """Forgets ranks that do not belong here, and all that they have reported."""
        for rank in leaving:
            del self.ranks[rank.number]
            self.departed.discard(rank)
        self.changed = True
        if self.ranks and any(rank.sums.steps or rank is self.lead for rank in leaving):
            staying, self.ranks = list(self.ranks.values()), {}
            self.lead, self.stepped_at = staying[0], -math.inf
            self.raw_sums, self.time = Sums(), TimeAccounts(self.time.previous_ended_at)
            self.recent = RecentPeriod(self._settings.window_seconds)
            for rank in staying:
                self.join(rank, now)

    def add(self, rank: Rank, added: Sums, now: float) -> None:
        self.raw_sums = Sums._make(map(add, self.raw_sums, added))
        self.changed = True
        if rank.departure:
            self.departed.add(rank)
        elif self.departed:
            self.departed.discard(rank)
        if rank.capture and _capture_order(rank) > _capture_order(self.profiled):
            self.profiled = rank
        if added.steps:
            self.time.steps.add(rank)
            self._note_step(rank, now)

    def _note_step(self, rank: Rank, now: float) -> None:
        self.stepped_at = max(self.stepped_at, rank.heard_at - rank.activity.step_age_seconds)
        self.first_step_at = min(self.first_step_at, now)

    def review(self, name: str, now: float, *, final: bool = False) -> None:
        """Brings everything up to date. With `final`, no rank is waited for."""
        self.failing_since = self.failing_since or now
        with self._guard.around("review", name):
            self._count(now, final)
            self.reviewed_at, state = now, self.state
            if self.retired_at is None:  # A retired attempt keeps the findings that it ended with.
                self.diagnosis.review(self._snapshot(name, now, final))
            if self.state != state:  # A stall has begun or ended.
                self._measure(now)
            self.failing_since = None
        if self.failing_since is not None:
            self._publish(Measurement())

    def _count(self, now: float, final: bool) -> None:
        self.changed = False
        if not self._in_order:
            self.ranks, self._in_order = dict(sorted(self.ranks.items())), True
        ranks, interval = self.ranks.values(), self.interval_seconds
        groups = self.rank_groups = group_ranks(ranks, self.world_size, interval, now)
        self.internal_errors = max(self.internal_errors, sum(r.internal_errors for r in ranks))
        self._choose_lead()
        silent = [rank for rank in ranks if not rank.departure] if final else groups.silent
        patience = -math.inf if final else self._settings.unreachable_seconds
        state = self.state
        self.outcome = judge_attempt(
            ranks, silent, self.stepped_at - 2 - 2 * interval, patience, now
        )
        if self.state != state:
            self.ended_at = now if self.outcome else None
        settled = now - self.first_step_at > _SETTLE_SECONDS + 2 * interval
        self.time.steps.book(
            groups, self.lead, settled, 0 if self.outcome else 2 * interval + 1, now
        )
        self.time.steps.book_estimates(self.diagnosis.evidence.slow_shares)
        self._measure(now)

    def _choose_lead(self) -> None:
        self.lead = (self.rank_groups.running or self.rank_groups.stepped or [self.lead])[0]

    def _measure(self, now: float) -> None:
        groups, lead, time = self.rank_groups, self.lead, self.time
        time.update(self.ranks.values(), self.state, self.interval_seconds, now)
        # The rank that an earlier aggregator acknowledged furthest may not be back yet.
        hold = self.is_rejoining and not self.ended_at
        self.accounts.update(groups, lead, time, resumed=self._resumed, hold=hold)
        self.recent.slide(time, self.interval_seconds, now)
        whole = time.whole()
        pipeline = self._pipeline = read_pipeline(groups.stepped, lead)
        time.steps.causes.slack_by_stage = pipeline.slack_by_stage() if pipeline else {}
        has_ranks = self.ended_at or groups.running or groups.ended
        if self.is_mixed_up or not (self.is_dt_believed and has_ranks):
            return self._publish(Measurement())
        token_share = 1.0 if lead.reports_whole_batch or self.is_rejoining else groups.coverage
        known_share = None if lead.profile.tokens_unknown else token_share
        meter = Meter(groups, lead, pipeline, known_share)
        sums, timeline = whole if self.ended_at else (self.recent.sums, self.recent.timeline)
        measured = meter.measure(sums, timeline, time)
        self._publish(meter.stalled(measured, time) if self.state == STALLED else measured)

    def _publish(self, measured: Measurement) -> None:
        self.measured, self.figures = measured, measured.figures
        # Every rank's answer carries the same figures, so they are serialized once.
        headlines = self.figures.headlines()
        self.figures_message = pb.ReportResponse(figures=headlines).SerializeToString()

    def _snapshot(self, name: str, now: float, final: bool) -> AttemptSnapshot:
        settled = now - self.first_step_at > _SETTLE_SECONDS + 2 * self.interval_seconds
        return AttemptSnapshot(
            run=name,
            now=now,
            ranks=self.rank_groups,
            lead=self.lead,
            sums=self.raw_sums,
            steps=self.time.steps,
            figures=self.figures,
            period=self.measured.period,
            costs=self.measured.costs,
            outcome=self.outcome,
            name_clashes=self.name_clashes,
            settled=settled or final or self.is_over,
            is_mixed_up=self.is_mixed_up,
            causes=self.time.steps.causes,
            pipeline=self._pipeline,
            busy_ratio=self.measured.busy_ratio,
            padding_ratio=self.measured.padding_ratio,
            activity=self.measured.activity,
        )


def _capture_order(rank: Rank | None) -> tuple[int, int]:
    return (rank.capture.first_step, -rank.number) if rank and rank.capture else (0, 0)
