"""All runs: which attempt each rank belongs to, and when each is reviewed and forgotten."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

from mfu_agent.aggregator.figures.sums import BASES, quotient
from mfu_agent.aggregator.figures.totals import Tally
from mfu_agent.aggregator.ingest.checks import RefusedError, check_identity
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.attempt import Attempt
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.run import MAX_RETIRED, Run
from mfu_agent.wire import pb

log = logging.getLogger(__name__)

_LONGEST_INTERVAL_SECONDS = 120
_MAX_PENDING = 16
_PENDING_SECONDS = 30.0
_LATE_STEP_SECONDS = 10.0
_REVIEWS_PER_INTERVAL = 5
_RUNS_REVIEWED_PER_SECOND = 400
_REFRESHED_RANKS = 1024


class Cluster:
    """Holds no lock and does no I/O: one thread drives it."""

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        only_attempt: str | None = None,
    ) -> None:
        self.settings, self.clock = settings, clock
        self.runs: dict[str, Run] = {}
        self.reports = 0
        self.refusals: Counter[str] = Counter()
        self.counters: Tally = {}  # Used and available FLOPs of the runs that count.
        self._only_attempt = only_attempt
        self._members: dict[tuple[str, str], tuple[Rank, Attempt]] = {}  # By run and incarnation.
        self._credited: dict[Attempt, Tally] = {}

    @property
    def rank_count(self) -> int:
        return len(self._members)

    def connect(self, first: pb.ReportRequest) -> tuple[Rank, Attempt]:
        """Takes a stream's first report. Raises RefusedError."""
        now, identity = self.clock(), first.identity
        check_identity(identity)
        if self._only_attempt not in (None, identity.attempt):
            raise RefusedError("other_job", "this aggregator serves another job alone")
        key = (identity.run, identity.incarnation)
        if key in self._members:
            rank, attempt = self._members[key]
            if (identity.rank, identity.world_size) != (rank.number, attempt.world_size):
                raise RefusedError("invalid", "an incarnation can't change its rank or world")
            self.receive(rank, attempt, first)
        else:
            rank = Rank(first, now)
            added = rank.take(first, now)
            assert added is not None
            self._make_room(identity.run)
            attempt = self._place(rank, now)
            attempt.join(rank, now)
            attempt.add(rank, added, now)
            self._members[key] = (rank, attempt)
            self.reports += 1
            if len(attempt.ranks) == 1:  # A large fleet must not start at a small one's pace.
                alone = math.ceil(attempt.world_size / self.settings.reports_per_second)
                attempt.interval_seconds = float(min(alone, _LONGEST_INTERVAL_SECONDS))
        rank.streams += 1
        rank.closed_at = None
        return rank, attempt

    def receive(self, rank: Rank, attempt: Attempt, report: pb.ReportRequest) -> None:
        """Raises RefusedError."""
        if attempt.dropped:
            raise RefusedError("superseded", "the aggregator no longer holds this attempt")
        now = self.clock()
        added = rank.take(report, now)
        self.reports += 1
        if added is not None:
            attempt.add(rank, added, now)

    def disconnect(self, rank: Rank) -> None:
        rank.streams -= 1
        if not rank.streams:
            rank.closed_at = self.clock()

    def review(self) -> Iterator[None]:
        """To be run through about once a second. It pauses after each run."""
        self._share_out_reports()
        for run in list(self.runs.values()):
            if self.runs.get(run.name) is run:
                try:
                    self._review_run(run, self.clock())
                except Exception:
                    # Whatever one run's reports led to, the others must go on.
                    log.exception("run %s: dropped after an internal error", run.name)
                    self._remove(run)
            yield

    def refresh(self) -> None:
        """Takes in what came since the last review, for someone who asks, if that is quick."""
        now = self.clock()
        if self.rank_count <= _REFRESHED_RANKS:
            for run in self.runs.values():
                if run.current.changed:
                    run.current.review(run.name, now)

    def ratio(self) -> float | None:
        """The MFU of all live runs together, but for simulated and implausible ones."""
        used = available = 0.0
        for run in self.runs.values():
            attempt, recent = run.current, run.current.recent
            if attempt.state == "running" and attempt.figures.mfu is not None and _counts(attempt):
                # A step that is longer than the window must not weigh more for it.
                span = recent.step_seconds / max(len(attempt.census.stepped), 1)
                weight = min(1.0, self.settings.window_seconds / max(span, 1e-9))
                used += recent.used_clock_flops * weight
                available += recent.available_clock_flops * weight
        return quotient(used, available)

    def _make_room(self, name: str) -> None:
        limits = self.settings
        while True:
            if self.rank_count >= limits.max_ranks:
                problem = f"the aggregator holds its limit of {limits.max_ranks} ranks (max-ranks)"
            elif name not in self.runs and len(self.runs) >= limits.max_runs:
                problem = f"the aggregator holds its limit of {limits.max_runs} runs (max-runs)"
            else:
                return
            holder = next((run for run in self.runs.values() if run.retired), None)
            ended = [run for run in self.runs.values() if run.current.ended_at and not run.pending]
            if holder and self.rank_count >= limits.max_ranks:
                self._fold(holder, holder.retired[0])
            elif ended:
                self._remove(min(ended, key=lambda run: run.current.ended_at or 0))
            else:
                raise RefusedError("limit", problem)

    def _place(self, rank: Rank, now: float) -> Attempt:
        identity = rank.identity
        run = self.runs.get(identity.run)
        if run is not None:
            for attempt in (*run.pending[::-1], *(twin.current for twin in run.twins), run.current):
                if not attempt.dropped and attempt.admits(identity, now):
                    return attempt
        attempt = Attempt(rank, self.settings, now)
        if run is None:
            self.runs[identity.run] = Run(identity.run, attempt)
            log.info("run %s: began, with %d ranks", identity.run, identity.world_size)
        elif not run.current.is_alive(now):
            self._begin(run, attempt, now)
        elif len(run.pending) < _MAX_PENDING:
            run.pending.append(attempt)
        else:
            raise RefusedError("limit", f"over {_MAX_PENDING} launches at once share this name")
        return attempt

    def _begin(self, run: Run, attempt: Attempt, now: float) -> None:
        run.begin(attempt, now)
        self._credit(run.retired[-1])
        if len(run.retired) > MAX_RETIRED:
            self._fold(run, run.retired[0])

    def _review_run(self, run: Run, now: float) -> None:
        run.twins = [twin for twin in run.twins if self.runs.get(twin.name) is twin]
        for attempt in list(run.pending):
            self._settle(run, attempt, now)
        for member in (run, *run.twins) if run.twins else ():
            others = (r for r in (run, *run.twins) if r is not member)
            member.current.twins = [r.name for r in others if not r.current.ended_at]
        for attempt in list(run.retired):
            retired_at = attempt.retired_at or now
            if attempt.changed:
                attempt.count(now, final=True)
            # One that steps on was only cut off. It comes back as a run of its own.
            lives = attempt.stepped_at > retired_at + _LATE_STEP_SECONDS
            if lives or now - retired_at > self.settings.retention_seconds:
                self._fold(run, attempt)
        attempt = run.current
        if attempt.ended_at and attempt.reviewed_at >= attempt.ended_at and not attempt.changed:
            last_heard = max(attempt.ended_at, attempt.stepped_at)
            if now - last_heard > self.settings.retention_seconds and not run.pending:
                self._remove(run)
        elif now - attempt.reviewed_at >= self._review_gap_seconds(attempt) - 0.5:
            attempt.review(run.name, now)
            if not attempt.ended_at:
                run.history.add(now, attempt.figures)
        run.log_state()
        if not attempt.dropped:
            self._credit(attempt)

    def _review_gap_seconds(self, attempt: Attempt) -> float:
        """A busy aggregator reviews less often, as it asks for fewer reports."""
        by_ranks = attempt.interval_seconds / _REVIEWS_PER_INTERVAL
        return min(max(by_ranks, len(self.runs) / _RUNS_REVIEWED_PER_SECOND), 4.0)

    def _settle(self, run: Run, attempt: Attempt, now: float) -> None:
        """Decides whether a newer attempt follows the current one or runs beside it."""
        if not run.current.is_alive(now):
            run.pending.remove(attempt)
            self._begin(run, attempt, now)
        elif run.current.stepped_at > attempt.began_at + 1 or (
            now - attempt.began_at > _PENDING_SECONDS + 2 * run.current.interval_seconds
        ):
            spare = next((twin for twin in run.twins if twin.current.ended_at), None)
            if spare is not None:
                self._begin(spare, attempt, now)
            elif len(self.runs) < self.settings.max_runs:
                names = (f"{run.name}#{number}" for number in itertools.count(2))
                twin = Run(next(name for name in names if name not in self.runs), attempt)
                self.runs[twin.name] = twin
                run.twins.append(twin)
            else:
                return
            run.pending.remove(attempt)

    def _credit(self, attempt: Attempt) -> None:
        before, counts = self._credited.setdefault(attempt, {}), _counts(attempt)
        for key in itertools.product(("used", "available"), BASES):
            if key in attempt.counters:
                if counts:
                    added = attempt.counters[key] - before.get(key, 0.0)
                    self.counters[key] = self.counters.get(key, 0.0) + added
                before[key] = attempt.counters[key]

    def _share_out_reports(self) -> None:
        """Small runs report each second. The larger ones share what is left equally."""
        live = [a for r in self.runs.values() for a in (r.current, *r.pending) if not a.ended_at]
        now, budget = self.clock(), float(self.settings.reports_per_second)
        for index, attempt in enumerate(sorted(live, key=lambda a: a.expected_ranks(now))):
            ranks = min(attempt.expected_ranks(now), self.settings.max_ranks)
            share = max(budget / (len(live) - index), 1e-3)
            attempt.interval_seconds = float(
                min(math.ceil(ranks / share), _LONGEST_INTERVAL_SECONDS)
            )
            budget -= ranks / attempt.interval_seconds

    def _fold(self, run: Run, attempt: Attempt) -> None:
        run.fold(attempt)
        self._drop(attempt)

    def _remove(self, run: Run) -> None:
        del self.runs[run.name]
        for attempt in (run.current, *run.pending, *run.retired):
            self._drop(attempt)
        for twin in run.twins:
            twin.current.twins.clear()

    def _drop(self, attempt: Attempt) -> None:
        attempt.dropped = True
        self._credited.pop(attempt, None)
        for rank in attempt.ranks.values():
            del self._members[rank.identity.run, rank.identity.incarnation]


def _counts(attempt: Attempt) -> bool:
    believed = attempt.figures.mfu_bf16 is not None and not attempt.figures.implausible
    return believed and not attempt.lead.identity.simulated
