"""Keeps a rank's totals, from the trainer's steps and the GPU's clocks."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from mfu_agent.agent.accounting.activity import ActivityLog
from mfu_agent.agent.accounting.clocks import ClockLog, RecentClock, reason_shares
from mfu_agent.agent.accounting.energy import EnergyMeter
from mfu_agent.agent.accounting.interruptions import Interruptions
from mfu_agent.agent.accounting.peak_model import PeakModel, weigh_step
from mfu_agent.agent.accounting.recent_steps import RecentSteps
from mfu_agent.channel.messages import (
    Overclaim,
    SavedLedger,
    StepCorrection,
    StepTotals,
    TrainerStatus,
)
from mfu_agent.limits import WARM_UP_STEPS
from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import REASONS, STEP_BOUNDS_SECONDS

# Steps may claim this much more time than has passed, since a loop may report late or in bursts.
_TIME_TOLERANCE = 1.5
_TIME_SLACK_SECONDS = 0.5
_MAX_CREDIT_SECONDS = 10.0
_GROUP_SECONDS = 0.05  # Faster steps are weighed in groups, which keeps the agent's cost flat.
_WARM_UP_RATIO = 1.25  # An early step that takes this much longer than the next is warm-up.


class Ledger:
    def __init__(self, world_size: int, process_start: float) -> None:
        self.totals = pb.Totals(
            step_counts=[0] * len(STEP_BOUNDS_SECONDS), throttle_seconds=[0.0] * len(REASONS)
        )
        self.clocks = ClockLog()
        self.activity = ActivityLog()
        self.interruptions = Interruptions(StepCorrection())
        self.recent = RecentClock()
        self.recent_steps = RecentSteps(world_size)
        self.last_step = StepTotals(ended_at=process_start)
        self._began_at: float | None = None  # When the first step began, were all dt believable.
        self.credit_seconds = 0.0
        self.overclaim: Overclaim | None = None
        self.longest_quiet_seconds = 0.0
        self.counted = True  # The newest step had FLOPs.
        self.clocked = True  # The newest step had a clock.
        self._world_size = world_size
        self._phase_names: list[str] = []
        self._warm_up: pb.Totals | None = None
        self._seconds_per_work = 0.0  # Of the step before, during warm-up.
        self._phase_seconds_then = 0.0
        self._energy = EnergyMeter()

    def is_too_early(self, record: StepTotals, now: float) -> bool:
        """A first `dt` in milliseconds may fit into the start-up. The next steps would show it."""
        return not self.last_step.steps and now - record.ended_at < min(
            record.seconds / 200, _MAX_CREDIT_SECONDS
        )

    def add_steps(self, records: Sequence[StepTotals], peaks: PeakModel) -> None:
        """Takes in the trainer's totals. Steps between two records are weighed as one."""
        if not records:
            return
        records = self.interruptions.correct(self.last_step, records)
        self.totals.phase_seconds.update(self.interruptions.correction.phase_seconds)
        believable, since = True, self.last_step
        if not since.steps and len(records) > 1:
            # Only the first step may have filled the start-up, which can be long.
            believable, since = self._is_believable(since, records[0]), records[0]
        believable = self._is_believable(since, records[-1]) and believable
        phase_seconds = sum(self.totals.phase_seconds.values())
        if self.last_step.steps:
            quiet = (
                records[0].ended_at
                - self.last_step.ended_at
                - (phase_seconds - self._phase_seconds_then)
            )
            quiet /= records[0].steps - self.last_step.steps
            self.longest_quiet_seconds = max(self.longest_quiet_seconds, quiet)
        self._phase_seconds_then = phase_seconds
        before = self.last_step
        for record in records:
            self.recent_steps.add(before, record)
            before, is_early = record, record.steps <= WARM_UP_STEPS + 1
            is_grouped = record.ended_at - self.last_step.ended_at < _GROUP_SECONDS
            if is_grouped and not is_early and record is not records[-1]:
                continue
            if believable:
                if is_early:
                    self._follow_warm_up(record)
                self._add_timed(record, peaks)
            elif self._began_at is not None:
                self._began_at += record.ended_at - self.last_step.ended_at
            if not peaks.is_lower_bound:
                self.totals.model_flops += record.linear_flops - self.last_step.linear_flops
                self.totals.model_flops += record.score_flops - self.last_step.score_flops
            self.last_step = record
            self.totals.steps, self.totals.tokens = record.steps, record.tokens
            self.totals.padding_tokens = record.padding_tokens
            self.totals.skipped_updates = record.skipped_updates
        if not believable:
            self.recent_steps.clear()
        end = record.ended_at
        self._extend_wall_time(end)
        self.activity.book(self.totals, self.clocks, peaks)
        self.clocks.forget_before(end - 60)

    def add_status(self, status: TrainerStatus, now: float) -> None:
        self.totals.dropped_steps = status.dropped_steps
        phases = self.totals.phase_seconds
        self._phase_names.clear()
        for name, seconds in status.phase_seconds.items():
            # An open phase counts as it goes, but for its start: it may turn out to hold steps.
            if name == status.phase and now - status.phase_since > 2:
                seconds += now - status.phase_since
                self._extend_wall_time(now)
            name = name.encode(errors="replace").decode()
            phases[name] = max(phases[name], seconds)
            self._phase_names.append(name)
        self._extend_wall_time(status.phase_since)

    def add_energy(self, counter_joules: float, now: float) -> None:
        self.totals.energy_joules += self._energy.take(counter_joules, now)

    def forget_gpu(self) -> None:
        """The readings so far were another GPU's."""
        self.clocks, self.activity, self._energy = ClockLog(), ActivityLog(), EnergyMeter()

    def fill(self, report: pb.ReportRequest, acknowledged_steps: int) -> None:
        """Writes the totals into `report`, with the steps that the aggregator has yet to see."""
        report.totals.CopyFrom(self.totals)
        names = self.interruptions.name_places(self._phase_names)
        recent = self.recent_steps.describe(acknowledged_steps, self.last_step, names)
        if self._began_at is not None:
            recent.wall_seconds = max(self.last_step.ended_at - self._began_at, 0.0)
        report.recent_steps.CopyFrom(recent)
        if self._warm_up is not None:
            report.warm_up.CopyFrom(self._warm_up)

    def save(self) -> SavedLedger:
        return SavedLedger(
            totals=self.totals.SerializeToString(),
            last_step=self.last_step,
            first_step_began_at=self._began_at,
            credit_seconds=self.credit_seconds,
            longest_quiet_seconds=self.longest_quiet_seconds,
            overclaim=self.overclaim,
            correction=self.interruptions.correction,
            warm_up=self._warm_up.SerializeToString() if self._warm_up else b"",
        )

    def restore(self, saved: SavedLedger) -> None:
        self.totals.ParseFromString(saved.totals)
        self.last_step, self._began_at = saved.last_step, saved.first_step_began_at
        self.credit_seconds, self.overclaim = saved.credit_seconds, saved.overclaim
        self.interruptions = Interruptions(saved.correction)
        self.longest_quiet_seconds = saved.longest_quiet_seconds
        self._warm_up = pb.Totals.FromString(saved.warm_up) if saved.warm_up else None

    def _is_believable(self, since: StepTotals, record: StepTotals) -> bool:
        claimed, passed = record.seconds - since.seconds, max(record.ended_at - since.ended_at, 0.0)
        # Once in doubt, a loop must fit the time that passes with no help.
        slack = 0.0 if self.overclaim else _TIME_SLACK_SECONDS
        credit = self.credit_seconds + passed * _TIME_TOLERANCE - claimed
        self.overclaim = Overclaim(claimed, passed) if credit < -slack else None
        self.credit_seconds = 0.0 if self.overclaim else min(credit, _MAX_CREDIT_SECONDS)
        return self.overclaim is None

    def _follow_warm_up(self, record: StepTotals) -> None:
        """Compilation, autotuning and graph capture each make an early step much slower."""
        before = self.last_step
        work = record.tokens - before.tokens or record.steps - before.steps
        earlier, self._seconds_per_work = (
            self._seconds_per_work,
            (record.seconds - before.seconds) / work,
        )
        if before.is_slowed or earlier > self._seconds_per_work * _WARM_UP_RATIO:
            self._warm_up = pb.Totals()
            self._warm_up.CopyFrom(self.totals)

    def _add_timed(self, record: StepTotals, peaks: PeakModel) -> None:
        totals, end, steps = self.totals, record.ended_at, record.steps - self.last_step.steps
        before = self.last_step
        tokens, seconds = record.tokens - before.tokens, record.seconds - before.seconds
        counted_seconds = record.counted_seconds - before.counted_seconds
        linear = record.linear_flops - before.linear_flops
        scores = record.score_flops - before.score_flops
        if self._began_at is None:
            self._began_at = end - seconds
        totals.timed_tokens += tokens
        totals.step_seconds += seconds
        totals.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds / steps * (1 - 1e-9))] += steps

        self.activity.add_steps(before, record)
        spans = self.clocks.spans(end - seconds, end)
        shares = reason_shares(spans)
        self.recent.add(end, seconds, spans, shares)
        for bit, share in shares.items():
            totals.throttle_seconds[bit] += share * seconds

        self.counted, self.clocked = counted_seconds > 0, bool(spans)
        if self.counted:
            linear, scores = linear / self._world_size, scores / self._world_size
            for name, value in weigh_step(peaks, linear, scores, counted_seconds, spans).items():
                setattr(totals, name, getattr(totals, name) + value)

    def _extend_wall_time(self, time: float) -> None:
        if self._began_at is not None:
            self.totals.wall_seconds = max(self.totals.wall_seconds, time - self._began_at)
