"""One launch of a run: its ranks, and what they add up to."""

from __future__ import annotations

import math
from operator import add

from mfu_agent.aggregator.figures import totals as tally
from mfu_agent.aggregator.figures.ratios import Figures, Loss, Timeline, break_down, compute_figures
from mfu_agent.aggregator.figures.sums import BASES, Sums, Window, read_sums
from mfu_agent.aggregator.findings import Examiner, Scene
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.endings import Verdict, judge
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.rank_groups import Census, take_census
from mfu_agent.wire import pb

ENDED = ("finished", "terminated", "failed")
_REJOIN_SECONDS = 30.0  # For the ranks to come back after an aggregator's restart.


class Attempt:
    def __init__(self, first: Rank, settings: Settings, now: float) -> None:
        self.key, self.world_size = first.identity.attempt, first.identity.world_size
        self.ranks: dict[int, Rank] = {}
        self.lead = first  # The lowest rank that steps. It times steps and phases for all.
        self.began_at = now
        self.stepped_at = -math.inf  # When the newest step ended.
        self.ended_at: float | None = None
        self.retired_at: float | None = None
        self.dropped = False  # The aggregator holds it no more.
        self.changed = False  # Since it was last counted.
        self.reviewed_at = -math.inf
        self.interval_seconds = 1.0
        self.twins: list[str] = []  # Other live runs that were given the same name.

        self.state = "running"
        self.verdict: Verdict | None = None
        self.census = Census(self.world_size)
        self.examiner = Examiner(settings)
        self.figures = Figures()
        self.figures_message = b""  # A ReportResponse with the figures, the same for all ranks.
        self.losses: list[Loss] = []
        self.recent = Sums()  # All ranks together, over the window.
        self.totals: tally.Tally = {}  # For the API: since the ranks started.
        self.counters: tally.Tally = {}  # For Prometheus: less what was acknowledged before.

        self._settings = settings
        self._sums: list[float] = list(Sums())
        self._sums_before = list(self._sums)  # What earlier aggregators acknowledged.
        self._window = Window(Sums())
        self._lead_at_step = first.offset
        self._lead_window = Window(first.offset)
        self._steps_arrived_at = now
        self._resumed = self._in_order = False
        self._departed = False

    def admits(self, identity: pb.Identity, now: float) -> bool:
        """Whether a new rank belongs here. A relaunch can repeat an attempt's key."""
        if (identity.attempt, identity.world_size) != (self.key, self.world_size):
            return False
        if identity.rank in self.ranks:
            return False
        born = now - identity.process_age_seconds
        if self.ended_at is None:
            return True
        return born < self.ended_at + (_REJOIN_SECONDS if self.state == "finished" else 0)

    def join(self, rank: Rank, now: float) -> None:
        self.ranks[rank.number] = rank
        self._in_order = False
        if rank.offset.steps:
            self._resumed = True
            self._sums_before = list(map(add, self._sums_before, read_sums(rank.offset)))
            self.stepped_at = max(self.stepped_at, now - rank.activity.step_age_seconds)

    def add(self, rank: Rank, added: Sums, now: float) -> None:
        self._sums = list(map(add, self._sums, added))
        self.changed = True
        self._departed = self._departed or rank.departure is not None
        if added.steps:
            self._steps_arrived_at = now
            self.stepped_at = max(self.stepped_at, now - rank.activity.step_age_seconds)

    def is_alive(self, now: float) -> bool:
        """Whether it could go on beside a newer attempt."""
        if self.state != "running" or self._departed:
            return False
        patience = 3 + 2 * self.interval_seconds
        return any(not r.closed_at and now - r.heard_at < patience for r in self.ranks.values())

    def count(self, now: float, *, final: bool = False) -> None:
        """Brings all but the findings up to date. With `final`, no rank is waited for."""
        self.changed = False
        if not self._in_order:
            self.ranks, self._in_order = dict(sorted(self.ranks.items())), True
        self.census = take_census(self.ranks.values(), self.world_size, self.interval_seconds, now)
        self._choose_lead()
        self._judge(now, final)
        self._tally(now)
        self._measure(now)

    def review(self, name: str, now: float, *, final: bool = False) -> None:
        self.count(now, final=final)
        self.reviewed_at = now
        scene = Scene(
            *(name, now, self.interval_seconds, self.census, self.lead, Sums._make(self._sums)),
            *(self.figures, self.verdict, self.twins),
        )
        was_stalled = self.examiner.stalled
        self.examiner.examine(scene)
        if self.examiner.stalled != was_stalled:
            self._judge(now, final)
            self._measure(now)

    def expected_ranks(self, now: float) -> int:
        """How many ranks report, or are about to."""
        return self.world_size if now - self.began_at < 2 * _REJOIN_SECONDS else len(self.ranks)

    @property
    def is_rejoining(self) -> bool:
        """Ranks that an earlier aggregator knew may still be on their way."""
        waited = self.reviewed_at - self.began_at > _REJOIN_SECONDS
        return self._resumed and len(self.ranks) < self.world_size and not waited

    def _choose_lead(self) -> None:
        census = self.census
        lead = (census.running or census.stepped or [self.lead])[0]
        if self.lead.departure and self.lead.sums.steps:
            return
        if lead is not self.lead:
            long_running = self.reviewed_at - self.began_at > self._settings.window_seconds
            self.lead = lead
            self._lead_at_step = lead.totals if long_running else lead.offset
            self._lead_window = Window(self._lead_at_step)

    def _judge(self, now: float, final: bool) -> None:
        census, ranks = self.census, self.ranks.values()
        silent = [rank for rank in ranks if not rank.departure] if final else census.silent
        last_steps = self.stepped_at - 2 - 2 * self.interval_seconds
        self.verdict = judge(ranks, set(silent), last_steps, now)
        if self.verdict is None and len(silent) == len(ranks):
            waited = now - max(rank.heard_at for rank in ranks)
            if final or waited > self._settings.unreachable_seconds:
                self.verdict = Verdict("failed")
        if self.verdict is None:
            self.state, self.ended_at = "stalled" if self.examiner.stalled else "running", None
        else:
            self.state, self.ended_at = self.verdict.state, self.ended_at or now

    def _tally(self, now: float) -> None:
        ranks, whole = self.census.stepped or [self.lead], self.lead.reports_whole_batch
        work = tally.count_work([rank.sums for rank in ranks], self.world_size, whole)
        counters = self.totals = {**work, **tally.count_time(self.lead, pb.Totals())}
        if self._resumed:
            before = tally.count_work([rank.offset for rank in ranks], self.world_size, whole)
            work = {key: value - before[key] for key, value in work.items()}
            counters = {**work, **tally.count_time(self.lead, self.lead.offset)}
        if self.is_rejoining and not self.ended_at:
            # The rank that was acknowledged furthest may not be back yet.
            counters = dict.fromkeys(counters, 0.0)
        tally.raise_to(self.counters, counters)
        sums = Sums._make(self._sums)
        for basis in BASES if self.census.stages_balanced else ("bf16",):
            used, available = sums.pair(basis)
            if available:
                self.counters["used", basis], self.counters["available", basis] = used, available

    def _measure(self, now: float) -> None:
        census, lead, sums = self.census, self.lead, Sums._make(self._sums)
        self._window.add(now, sums)
        if lead.totals.steps != self._lead_at_step.steps:
            self._lead_at_step = lead.totals
        self._lead_window.add(now, self._lead_at_step)
        # The window reaches back before the last step, as all ranks reported it.
        spread = 2 * self.interval_seconds + 1
        start = min(now - self._settings.window_seconds, self._steps_arrived_at - spread)
        self.recent = sums.since(self._window.at(start))
        then = self._lead_window.at(start)
        period, timeline = self.recent, Timeline.between(then, self._lead_at_step)
        pause_seconds = lead.totals.wall_seconds - self._lead_at_step.wall_seconds
        if self.ended_at or (self.state == "stalled" and not period.steps):
            period = Sums._make(map(add, sums, self._sums_before))
            timeline = Timeline.between(pb.Totals(), lead.totals)
        elif pause_seconds > 1.5 * timeline.wall_seconds / max(timeline.steps, 1):
            # Less may be the phases of a step in progress, whose own time is not in yet.
            timeline = Timeline.between(then, lead.totals)

        token_share: float | None = census.coverage
        if lead.profile.tokens_unknown:
            token_share = None
        elif lead.reports_whole_batch or self.is_rejoining:
            token_share = 1.0
        dt_believed = lead.last_added.step_seconds > 0 or not lead.last_added.steps
        if dt_believed and (self.ended_at or census.running or census.ended):
            self.figures = compute_figures(period, timeline, token_share, census.stages_balanced)
        else:
            self.figures = Figures()
        self.losses = []
        if self.state == "stalled":
            self.figures = self.figures.stalled()
        elif self.figures.mfu_datasheet is not None and not self.figures.implausible:
            self.losses = break_down(period, timeline, self.examiner.waiting)
        self.figures_message = pb.ReportResponse(
            figures=self.figures.headlines()
        ).SerializeToString()
