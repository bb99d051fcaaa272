"""Keeps which attempt of which run each rank belongs to."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable

from mfu_agent.aggregator.errors import ErrorGuard
from mfu_agent.aggregator.ingest.checks import RefusedError
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state import launches
from mfu_agent.aggregator.state.attempt import Attempt
from mfu_agent.aggregator.state.launches import PENDING_SECONDS, Relation
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.report_budget import report_interval
from mfu_agent.aggregator.state.run import MAX_RETIRED, Run
from mfu_agent.wire import pb

log = logging.getLogger(__name__)

_MAX_PENDING = 16


class Roster:
    def __init__(
        self, settings: Settings, guard: ErrorGuard, on_retirement: Callable[[Attempt], None]
    ) -> None:
        self.settings, self.guard, self._on_retirement = settings, guard, on_retirement
        self.runs: dict[str, Run] = {}
        self._members: dict[tuple[str, str], tuple[Rank, Attempt]] = {}  # By run and incarnation.

    @property
    def rank_count(self) -> int:
        return len(self._members)

    def find(self, identity: pb.Identity) -> tuple[Rank, Attempt] | None:
        return self._members.get((identity.run, identity.incarnation))

    def attempt_of(self, rank: Rank) -> Attempt | None:
        """A rank can move to another attempt. None once the rank has been forgotten."""
        member, attempt = self._members.get(rank.key, (None, None))
        return attempt if member is rank else None

    def run_of(self, attempt: Attempt) -> Run:
        named = self.runs.get(attempt.lead.identity.run)
        # An attempt that is shown as "NAME#2" can outlive the run that has its name.
        runs = itertools.chain([named] if named else [], self.runs.values())
        return next(r for r in runs if attempt in (r.current, *r.pending, *r.retired))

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
                self.remove(min(ended, key=lambda run: run.current.ended_at or 0))
            else:
                raise RefusedError("limit", problem)

    def admit(self, rank: Rank, now: float) -> None:
        """Takes a rank that is new. Raises RefusedError."""
        self._make_room(rank.identity.run)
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
            self._members[rank.key] = (rank, attempt)

    def _open_attempt(self, first: Rank, now: float) -> Attempt:
        name, attempt = first.identity.run, Attempt(first, self.settings, self.guard, now)
        budget = self.settings.reports_per_second  # A large run must not begin at one a second.
        attempt.interval_seconds = report_interval(attempt.world_size, budget)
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

    def withdraw(self, rank: Rank, attempt: Attempt, now: float) -> None:
        """Takes a rank out of its attempt. An attempt that is left with none never was."""
        run = self.run_of(attempt)
        del self._members[rank.key]
        attempt.release([rank], now)
        if not attempt.ranks:
            attempt.dropped = True
            if not run.withdraw(attempt):
                self.remove(run)

    def _begin(self, run: Run, attempt: Attempt, now: float) -> None:
        run.begin(attempt, now)
        self._on_retirement(run.retired[-1])
        if len(run.retired) > MAX_RETIRED:
            self._forget(run, run.retired[0])

    def place_pending(self, run: Run, now: float) -> None:
        """Decides what it can about the run's newer attempts."""
        for attempt in list(run.pending):
            if attempt.has_stepped:
                self._place_stepping(run, attempt, now)
            else:
                self._place_stepless(run, attempt, now)

    def _place_stepless(self, run: Run, attempt: Attempt, now: float) -> None:
        """A process that has not stepped may be a helper, so it replaces no attempt that lives."""
        interval = attempt.interval_seconds
        if all(r.departure or r.is_silent(now, interval) for r in attempt.ranks.values()):
            run.pending.remove(attempt)
            self.drop(attempt)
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
            self._members[rank.key] = (rank, older)
            if holder and not holder.sums.steps and holder.is_live(now, older.interval_seconds):
                newer.join(holder, now)
                newer.lead = holder
                self._members[holder.key] = (holder, newer)
            elif holder:
                del self._members[holder.key]
        newer.stepped_at, newer.first_step_at = -math.inf, math.inf
        if not newer.ranks:
            run.pending.remove(newer)

    def _place_stepping(self, run: Run, attempt: Attempt, now: float) -> None:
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

    def _forget(self, run: Run, attempt: Attempt) -> None:
        run.forget(attempt)
        self.drop(attempt)

    def remove(self, run: Run) -> None:
        del self.runs[run.name]
        for attempt in (run.current, *run.pending, *run.retired):
            self.drop(attempt)
        for clash in run.name_clashes:
            clash.current.name_clashes.clear()

    def drop(self, attempt: Attempt) -> None:
        attempt.dropped = True
        for rank in attempt.ranks.values():
            del self._members[rank.key]
