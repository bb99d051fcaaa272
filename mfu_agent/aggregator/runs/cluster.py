"""All runs of one aggregator: takes their reports, and reviews and forgets each in time."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator

from mfu_agent.aggregator.model.checks import RefusedError, check_identity
from mfu_agent.aggregator.model.errors import ErrorGuard
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.sums import quotient
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.aggregator.runs.report_budget import share_out_reports
from mfu_agent.aggregator.runs.roster import Roster
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.records.run_states import RUNNING
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wire import pb

_LATE_STEP_SECONDS = 10.0
_REVIEWS_PER_INTERVAL = 3
_RUNS_REVIEWED_PER_SECOND = 400
_REFRESHED_RANKS = 1024


class Cluster:
    """A cluster has no lock and does no I/O, so only one thread may use it."""

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        only_job: tuple[str, str] | None = None,
    ) -> None:
        """`only_job` is the run's name and the attempt's key, in a job's own aggregator."""
        self.settings, self.clock = settings, clock
        self.reports = 0
        self.refusals: Counter[str] = Counter()
        self.guard = ErrorGuard()
        self.flops: dict[tuple[str, str], float] = {}  # As in RunTotals, over the real runs.
        self._only_job = only_job
        self.ends_with_job = only_job is not None
        self._roster = Roster(settings, self.guard, on_retirement=self._credit)
        self.runs = self._roster.runs
        self.attempt_of, self.run_of = self._roster.attempt_of, self._roster.run_of
        self.rename = self._roster.rename

    @property
    def rank_count(self) -> int:
        return self._roster.rank_count

    def connect(self, first: pb.ReportRequest) -> Rank:
        """Takes a stream's first report. Raises RefusedError."""
        now, identity = self.clock(), first.identity
        check_identity(identity)
        if self._only_job not in (None, (identity.run, identity.attempt)):
            raise RefusedError("other_job", "this aggregator serves another job alone")
        if known := self._roster.find(identity):
            rank, attempt = known
            if (identity.rank, identity.world_size) != (rank.number, attempt.world_size):
                raise RefusedError("invalid", "a process can't change its rank or world size")
            self.receive(rank, first)
        else:
            rank = Rank(first, now)
            rank.take(first, now)
            if not rank.is_withdrawn:
                self._roster.admit(rank, now)
            self.reports += 1
        rank.streams += 1
        rank.closed_at = None
        return rank

    def receive(self, rank: Rank, report: pb.ReportRequest) -> None:
        """Raises RefusedError."""
        attempt = self.attempt_of(rank)
        if attempt is None:
            raise RefusedError("superseded", "the aggregator no longer holds this attempt")
        now = self.clock()
        added = rank.take(report, now)
        self.reports += 1
        if rank.is_withdrawn:
            self._roster.withdraw(rank, attempt, now)
        elif added is not None:
            attempt.add(rank, added, now)

    def disconnect(self, rank: Rank) -> None:
        rank.streams -= 1
        if not rank.streams:
            rank.closed_at = self.clock()

    def review(self) -> Iterator[None]:
        """Reviews every run, and yields after each one. Iterate over it about once a second."""
        groups = list(self._roster.namesakes.values())
        attempts = (attempt for group in groups for attempt in group.open_attempts())
        share_out_reports(attempts, self.settings, self.clock())
        for group in groups:
            with self.guard.around("review", group.name):
                self._roster.place_pending(group, self.clock())
        for run in list(self.runs.values()):
            if self.runs.get(run.name) is run:
                with self.guard.around("review", run.name):
                    self._review_run(run, self.clock())
            yield

    def refresh(self) -> None:
        """Reviews the runs that have new reports at once, unless the cluster is large."""
        now = self.clock()
        if self.rank_count <= _REFRESHED_RANKS:
            for run in self.runs.values():
                if run.current.changed:
                    run.current.review(run.name, now)

    def ratio(self) -> float | None:
        """The MFU of all live runs together, without simulated and implausible ones."""
        used = available = 0.0
        for run in self.runs.values():
            attempt, recent = run.current, run.current.recent.sums
            if attempt.state == RUNNING and attempt.figures.mfu is not None and _is_real(attempt):
                # A step that is longer than the window must not weigh more for it.
                span = recent.step_seconds / max(len(attempt.rank_groups.stepped), 1)
                weight = min(1.0, self.settings.window_seconds / max(span, 1e-9))
                used += recent.used_clock_flops * weight
                available += recent.available_clock_flops * weight
        return quotient(used, available)

    def _review_run(self, run: Run, now: float) -> None:
        for attempt in list(run.retired):
            retired_at = attempt.retired_at or now
            if attempt.changed:
                attempt.review(run.name, now, final=True)
            # An attempt that still steps was only cut off. It reconnects as a run of its own.
            lives = attempt.stepped_at > retired_at + _LATE_STEP_SECONDS
            if lives or now - retired_at > self.settings.retention_seconds:
                run.forget(attempt, will_return=lives)
                self._roster.drop(attempt)
        attempt = run.current
        if attempt.failing_since and now - attempt.failing_since > self.settings.retention_seconds:
            self._roster.remove(run)  # It could never end otherwise. Its live agents connect again.
        elif attempt.ended_at and attempt.is_over and not attempt.changed:
            last_heard = max(attempt.ended_at, attempt.stepped_at)
            if now - last_heard > self.settings.retention_seconds:
                self._roster.remove(run)
        elif now - attempt.reviewed_at >= self._review_gap_seconds(attempt) - 0.5:
            attempt.review(run.name, now)
            if not attempt.ended_at and not attempt.is_joining:
                run.extend_history(now)
        run.log_state()
        if not attempt.dropped:
            self._credit(attempt)

    def _review_gap_seconds(self, attempt: Attempt) -> float:
        """A busy aggregator reviews less often, as it asks for fewer reports."""
        by_ranks = attempt.interval_seconds / _REVIEWS_PER_INTERVAL
        return min(max(by_ranks, len(self.runs) / _RUNS_REVIEWED_PER_SECOND), 4.0)

    def _credit(self, attempt: Attempt) -> None:
        """Adds the growth of the attempt's FLOPs to the cluster's counters."""
        before, flops = attempt.credited_flops, attempt.accounts.counters.flops
        for key, value in flops.items():
            growth = max(value - before.get(key, 0.0), 0.0)  # Ranks can move to another attempt.
            before[key] = max(value, before.get(key, 0.0))
            if _is_real(attempt) and key[1] != "at_least":
                self.flops[key] = self.flops.get(key, 0.0) + growth


def _is_real(attempt: Attempt) -> bool:
    """Whether the attempt's FLOPs count for the cluster: it is plausible and not simulated."""
    believed = attempt.figures.mfu_bf16 is not None and not attempt.figures.implausible
    return believed and not attempt.lead.identity.simulated
