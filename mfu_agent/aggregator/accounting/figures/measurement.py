"""Turns an attempt's accounts into the figures that are shown for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mfu_agent.aggregator.accounting.figures.activity import Activity, read_activity, split_rest
from mfu_agent.aggregator.accounting.figures.pipeline import Pipeline
from mfu_agent.aggregator.accounting.figures.ratios import (
    MFUS,
    Figures,
    Loss,
    break_down,
    break_down_steps,
    busy_ratio,
    compute_figures,
    describe_steady,
    recomputed_share,
)
from mfu_agent.aggregator.accounting.ledger.time_accounts import TimeAccounts
from mfu_agent.aggregator.accounting.ledger.timeline import Timeline
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.rank_groups import RankGroups
from mfu_agent.aggregator.model.sums import Sums, quotient


@dataclass(frozen=True)
class Measurement:
    """With its defaults, it says that nothing is known."""

    figures: Figures = field(default_factory=Figures)
    steady: dict[str, float | None] | None = None
    period: Timeline = field(default_factory=Timeline)  # What the figures cover.
    losses: Sequence[Loss] = ()
    costs: Sequence[Loss] = ()  # The same losses, also where there is no peak to break down.
    activity: Activity = field(default_factory=Activity)
    rest_losses: Sequence[Loss] = ()  # The parts of `rest`, where activity is measured.
    busy_ratio: float = 1.0
    padding_ratio: float = 0.0

    def step_parts(self, has_ended: bool) -> dict[str, float] | None:
        """They add up to the step that is shown: an ended attempt's is its steady one."""
        steady = self.steady if has_ended and self.steady else {}
        step_seconds = steady.get("step_seconds") or self.figures.step_seconds
        parts = self.period.parts
        return parts.by_part(step_seconds) if step_seconds and parts.steps >= 1 else None


@dataclass(frozen=True)
class Meter:
    """What an attempt's figures depend on, besides the period that they cover."""

    groups: RankGroups
    lead: Rank
    pipeline: Pipeline | None
    token_share: float | None  # The part of the run whose tokens are known, or None if none are.

    def measure(self, sums: Sums, timeline: Timeline, time: TimeAccounts) -> Measurement:
        """Over the period of `sums` and `timeline`. Steady figures cover the whole attempt."""
        figures, activity = self._figures(sums, timeline), read_activity(sums, self.groups.stepped)
        padding_ratio = min(max(quotient(sums.padding_tokens, sums.tokens) or 0.0, 0.0), 1.0)
        has_mfu = figures.mfu_datasheet is not None and not figures.implausible
        in_steps = break_down_steps(sums, timeline, self._waste(padding_ratio), has_mfu)
        costs, rest, steady = break_down(in_steps, timeline, time.overdue_seconds()), [], None
        losses = costs if has_mfu or not sums.steps else []
        # A peak that the user gave is not the one that activity is a share of.
        if losses and activity.tensor_ratio is not None and not self.lead.profile.peak_given:
            needed_ratio = (1 - padding_ratio) * (1 - recomputed_share(sums))
            rest = split_rest(in_steps, figures.goodput or 0.0, activity, needed_ratio)
        if time.is_paused:
            figures = figures.without((*MFUS, "hfu", "tokens_per_second"))
        if period := time.steps.steady.period(*time.whole(), time.steps.timekeeper or self.lead):
            steady = describe_steady(period, self.token_share, self.groups.stages_balanced)
        busy = busy_ratio(timeline)
        return Measurement(
            figures.believed(), steady, timeline, losses, costs, activity, rest, busy, padding_ratio
        )

    def stalled(self, measured: Measurement, time: TimeAccounts) -> Measurement:
        """Each rate that the attempt has ever had reads 0."""
        sums, timeline = time.whole()
        figures, activity = self._figures(sums, timeline), read_activity(sums, self.groups.stepped)
        return replace(measured, figures=figures.believed().stalled(), activity=activity.stalled())

    def _figures(self, sums: Sums, timeline: Timeline) -> Figures:
        return compute_figures(sums, timeline, self.token_share, self.groups.stages_balanced)

    def _waste(self, padding_ratio: float) -> dict[str, float]:
        """Shares of the busy time. Only the part that is not idle can be spent on padding."""
        pipeline = self.pipeline
        uneven, bubble = (pipeline.imbalance_share, pipeline.bubble_share) if pipeline else (0, 0)
        padding = padding_ratio * (1 - uneven - bubble)
        return {"imbalance": uneven, "bubble": bubble, "padding": padding}
