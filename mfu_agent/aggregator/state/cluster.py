"""All runs: which attempt each rank belongs to, and when each is reviewed and forgotten."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

from mfu_agent.aggregator.errors import ErrorGuard
from mfu_agent.aggregator.figures.sums import quotient
from mfu_agent.aggregator.ingest.checks import RefusedError, check_identity
from mfu_agent.aggregator.run_states import RUNNING
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state import launches
from mfu_agent.aggregator.state.attempt import Attempt
from mfu_agent.aggregator.state.launches import PENDING_SECONDS, Relation
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.run import MAX_RETIRED, Run
from mfu_agent.wire import pb

log = logging.getLogger(__name__)

_LONGEST_INTERVAL_SECONDS = 120
_MAX_PENDING = 16
_LATE_STEP_SECONDS = 10.0
_REVIEWS_PER_INTERVAL = 5
_RUNS_REVIEWED_PER_SECOND = 400
_REFRESHED_RANKS = 1024


class Cluster:
    """A cluster has no lock and does no I/O, so only one thread may use it."""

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
        self.guard = ErrorGuard()
        self.flops: dict[tuple[str, str], float] = {}  # As in RunTotals, over the real runs.
        self._only_attempt = only_attempt
        self._members: dict[tuple[str, str], tuple[Rank, Attempt]] = {}  # By run and incarnation.

    @property
    def is_embedded(self) -> bool:
        """Whether it serves one job, and ends with that job."""
        return self._only_attempt is not None

    @property
    def rank_count(self) -> int:
        return len(self._members)

    def connect(self, first: pb.ReportRequest) -> Rank:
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
            self.receive(rank, first)
        else:
            rank = Rank(first, now)
            rank.take(first, now)
            if not rank.is_withdrawn:
                self._make_room(identity.run)
                self._admit(rank, now)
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
            run = self.run_of(attempt)
            del self._members[_key(rank)]
            self._release(run, attempt, [rank], now)
        elif added is not None:
            attempt.add(rank, added, now)

    def attempt_of(self, rank: Rank) -> Attempt | None:
        """A rank can move to another attempt. None once the rank has been forgotten."""
        member, attempt = self._members.get(_key(rank), (None, None))
        return attempt if member is rank else None

    def run_of(self, attempt: Attempt) -> Run:
        named = self.runs.get(attempt.lead.identity.run)
        # An attempt that is shown as "NAME#2" can outlive the run that has its name.
        runs = itertools.chain([named] if named else [], self.runs.values())
        return next(r for r in runs if attempt in (r.current, *r.pending, *r.retired))

    def disconnect(self, rank: Rank) -> None:
        rank.streams -= 1
        if not rank.streams:
            rank.closed_at = self.clock()

    def review(self) -> Iterator[None]:
        """Reviews every run, and yields after each one. Iterate over it about once a second."""
        self._share_out_reports()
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
                self._forget(holder, holder.retired[0])
            elif ended:
                self._remove(min(ended, key=lambda run: run.current.ended_at or 0))
            else:
                raise RefusedError("limit", problem)

    def _admit(self, rank: Rank, now: float) -> None:
        run, strangers = self.runs.get(rank.identity.run), []
        for attempt in launches.with_key(rank, run.open_attempts()) if run else ():
            if strangers := launches.find_strangers(rank, attempt, now):
                self._check_pending_limit(self.runs[rank.identity.run])
                attempt.release(strangers, now)
                self._place(strangers, now, unlike=attempt)
                break
        self._place([rank], now)

    def _place(self, ranks: list[Rank], now: float, unlike: Attempt | None = None) -> None:
        """Puts ranks of one launch into an attempt that has room for them all, or a new one."""
        first, run = ranks[0], self.runs.get(ranks[0].identity.run)
        for attempt in launches.with_key(first, run.open_attempts()) if run else ():
            if attempt is not unlike and all(map(attempt.admits, ranks)):
                break
        else:
            attempt = self._open_attempt(first, now)
        for rank in ranks:
            attempt.join(rank, now)
            self._members[_key(rank)] = (rank, attempt)

    def _open_attempt(self, first: Rank, now: float) -> Attempt:
        name, attempt = first.identity.run, Attempt(first, self.settings, self.guard, now)
        budget = self.settings.reports_per_second  # A large run must not begin at one a second.
        attempt.interval_seconds = _report_interval(attempt.world_size, budget)
        run = self.runs.get(name)
        if run is None:
            self.runs[name] = Run(name, attempt)
            log.info("run %s: began, with %d ranks", name, attempt.world_size)
        elif run.current.has_live_ranks(now):
            self._check_pending_limit(run)
            run.pending.append(attempt)
        else:
            self._begin(run, attempt, now)
        return attempt

    def _check_pending_limit(self, run: Run) -> None:
        if len(run.pending) >= _MAX_PENDING:
            raise RefusedError("limit", f"over {_MAX_PENDING} launches at once share this name")

    def _release(self, run: Run, attempt: Attempt, ranks: list[Rank], now: float) -> None:
        """Takes ranks out of an attempt. An attempt that is left with none never was."""
        attempt.release(ranks, now)
        if not attempt.ranks:
            attempt.dropped = True
            if not run.withdraw(attempt):
                self._remove(run)

    def _begin(self, run: Run, attempt: Attempt, now: float) -> None:
        run.begin(attempt, now)
        self._credit(run.retired[-1])
        if len(run.retired) > MAX_RETIRED:
            self._forget(run, run.retired[0])

    def _review_run(self, run: Run, now: float) -> None:
        run.name_clashes = [
            clash for clash in run.name_clashes if self.runs.get(clash.name) is clash
        ]
        for attempt in list(run.pending):
            if attempt.has_stepped:
                self._place_pending(run, attempt, now)
            else:
                self._place_stepless(run, attempt, now)
        for member in (run, *run.name_clashes) if run.name_clashes else ():
            others = (r for r in (run, *run.name_clashes) if r is not member)
            member.current.name_clashes = [r.name for r in others if not r.current.ended_at]
        for attempt in list(run.retired):
            retired_at = attempt.retired_at or now
            if attempt.changed:
                attempt.review(run.name, now, final=True)
            # An attempt that still steps was only cut off. It reconnects as a run of its own.
            lives = attempt.stepped_at > retired_at + _LATE_STEP_SECONDS
            if lives or now - retired_at > self.settings.retention_seconds:
                run.forget(attempt, will_return=lives)
                self._drop(attempt)
        attempt = run.current
        if attempt.failing_since and now - attempt.failing_since > self.settings.retention_seconds:
            self._remove(run)  # It could never end otherwise. Its live agents connect again.
        elif attempt.ended_at and attempt.is_over and not attempt.changed:
            last_heard = max(attempt.ended_at, attempt.stepped_at)
            if now - last_heard > self.settings.retention_seconds and not run.pending:
                self._remove(run)
        elif now - attempt.reviewed_at >= self._review_gap_seconds(attempt) - 0.5:
            attempt.review(run.name, now)
            if not attempt.ended_at and not attempt.is_joining:
                run.history.add(now, attempt.figures)
        run.log_state()
        if not attempt.dropped:
            self._credit(attempt)

    def _review_gap_seconds(self, attempt: Attempt) -> float:
        """A busy aggregator reviews less often, as it asks for fewer reports."""
        by_ranks = attempt.interval_seconds / _REVIEWS_PER_INTERVAL
        return min(max(by_ranks, len(self.runs) / _RUNS_REVIEWED_PER_SECOND), 4.0)

    def _place_stepless(self, run: Run, attempt: Attempt, now: float) -> None:
        """A process that has not stepped may be a helper, so it replaces no attempt that lives."""
        interval = attempt.interval_seconds
        if all(r.departure or r.is_silent(now, interval) for r in attempt.ranks.values()):
            run.pending.remove(attempt)
            self._drop(attempt)
            return
        patience = PENDING_SECONDS + 2 * run.current.interval_seconds
        if all(now - rank.heard_at > patience for rank in run.current.ranks.values()):
            run.pending.remove(attempt)
            self._begin(run, attempt, now)

    def _merge(self, run: Run, newer: Attempt, older: Attempt, now: float) -> None:
        """Moves the ranks that step. A live process that held such a rank's number is set aside."""
        moving = [rank for rank in newer.ranks.values() if rank.sums.steps]
        newer.release(moving, now)
        for rank in moving:
            holder = older.ranks.get(rank.number)
            older.join(rank, now)
            self._members[_key(rank)] = (rank, older)
            if holder and not holder.sums.steps and holder.is_live(now, older.interval_seconds):
                newer.join(holder, now)
                newer.lead = holder
                self._members[_key(holder)] = (holder, newer)
            elif holder:
                del self._members[_key(holder)]
        newer.stepped_at, newer.first_step_at = -math.inf, math.inf
        if not newer.ranks:
            run.pending.remove(newer)

    def _place_pending(self, run: Run, attempt: Attempt, now: float) -> None:
        """Decides whether a newer attempt is part of an older one, follows it or runs beside it."""
        for other in launches.with_key(attempt.lead, run.open_attempts()):
            if other is not attempt and launches.may_be_mixed_up(attempt, other, now):
                attempt.is_mixed_up = other.is_mixed_up = True
            if other not in run.pending:
                relation = launches.relate(attempt, other, now)
                if relation is Relation.SAME_JOB:
                    self._merge(run, attempt, other, now)
                if relation is not Relation.SEPARATE:
                    return
        current = run.current
        if not current.has_stepped and not current.ended_at and current.has_live_ranks(now):
            run.pending[run.pending.index(attempt)], run.current = current, attempt
            current.began_at = now
        elif not current.is_alive(now):
            run.pending.remove(attempt)
            self._begin(run, attempt, now)
        elif current.stepped_at > attempt.began_at + 1 or (
            now - attempt.began_at > PENDING_SECONDS + 2 * current.interval_seconds
        ):
            spare = next((clash for clash in run.name_clashes if clash.current.ended_at), None)
            if spare is not None:
                self._begin(spare, attempt, now)
            elif len(self.runs) < self.settings.max_runs:
                names = (f"{run.name}#{number}" for number in itertools.count(2))
                clash = Run(next(name for name in names if name not in self.runs), attempt)
                self.runs[clash.name] = clash
                run.name_clashes.append(clash)
            else:
                return
            run.pending.remove(attempt)

    def _credit(self, attempt: Attempt) -> None:
        """Adds the growth of the attempt's FLOPs to the cluster's counters."""
        before, flops = attempt.credited_flops, attempt.accounts.counters.flops
        for key, value in flops.items():
            growth = max(value - before.get(key, 0.0), 0.0)  # Ranks can move to another attempt.
            before[key] = max(value, before.get(key, 0.0))
            if _is_real(attempt):
                self.flops[key] = self.flops.get(key, 0.0) + growth

    def _share_out_reports(self) -> None:
        """Sets report intervals: small runs get 1 s, and larger runs share the budget left."""
        live = [a for r in self.runs.values() for a in (r.current, *r.pending) if not a.ended_at]
        now, budget = self.clock(), float(self.settings.reports_per_second)
        for index, attempt in enumerate(sorted(live, key=lambda a: a.expected_ranks(now))):
            ranks = min(attempt.expected_ranks(now), self.settings.max_ranks)
            share = max(budget / (len(live) - index), 1e-3)
            attempt.interval_seconds = _report_interval(ranks, share)
            budget -= ranks / attempt.interval_seconds

    def _forget(self, run: Run, attempt: Attempt) -> None:
        run.forget(attempt)
        self._drop(attempt)

    def _remove(self, run: Run) -> None:
        del self.runs[run.name]
        for attempt in (run.current, *run.pending, *run.retired):
            self._drop(attempt)
        for clash in run.name_clashes:
            clash.current.name_clashes.clear()

    def _drop(self, attempt: Attempt) -> None:
        attempt.dropped = True
        for rank in attempt.ranks.values():
            del self._members[_key(rank)]


def _key(rank: Rank) -> tuple[str, str]:
    return rank.identity.run, rank.identity.incarnation


def _report_interval(ranks: int, reports_per_second: float) -> float:
    return float(min(math.ceil(ranks / reports_per_second), _LONGEST_INTERVAL_SECONDS))


def _is_real(attempt: Attempt) -> bool:
    """Whether the attempt's FLOPs count for the cluster: it is plausible and not simulated."""
    believed = attempt.figures.mfu_bf16 is not None and not attempt.figures.implausible
    return believed and not attempt.lead.identity.simulated
