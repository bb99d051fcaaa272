"""Keeps a rank's totals, from the trainer's steps and the GPU's clocks."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mfu_agent.agent.accounting.clocks import ClockLog, RecentClock, reason_shares
from mfu_agent.agent.accounting.peak_model import Tariff, price
from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import REASONS, STEP_BOUNDS_SECONDS

if TYPE_CHECKING:
    from mfu_agent.channel.memory import StepTotals

# Steps may claim this much more time than has passed, since a loop may report late or in bursts.
_TIME_TOLERANCE = 1.5
_TIME_SLACK_SECONDS = 0.5
_MAX_CREDIT_SECONDS = 10.0
_SAVED = ("cursor", "origin", "credit_seconds", "longest_quiet_seconds", "overclaim")


class Ledger:
    def __init__(self, world_size: int, process_start: float) -> None:
        self.totals = pb.Totals(
            step_counts=[0] * len(STEP_BOUNDS_SECONDS), throttle_seconds=[0.0] * len(REASONS)
        )
        self.clocks = ClockLog()
        self.recent = RecentClock()
        self.cursor: StepTotals = (0, 0.0, 0.0, 0.0, 0.0, 0.0, process_start)  # The last step in.
        self.origin: float | None = None  # When the first step began, were all dt believable.
        self.credit_seconds = 0.0
        self.overclaim: tuple[float, float] | None = None  # Seconds claimed, seconds passed.
        self.longest_quiet_seconds = 0.0
        self.counted = True  # The newest step had FLOPs.
        self.clocked = True  # The newest step had a clock.
        self._world_size = world_size
        self._phase_seconds_then = 0.0
        self._energy_joules: float | None = None

    def is_too_early(self, record: StepTotals, now: float) -> bool:
        """A first `dt` in milliseconds may fit into the start-up. The next steps would show it."""
        return not self.cursor[0] and now - record[6] < min(record[2] / 200, _MAX_CREDIT_SECONDS)

    def add_steps(self, records: Sequence[StepTotals], tariff: Tariff) -> None:
        """Takes in the trainer's totals. Steps between two records are priced as one."""
        if not records:
            return
        believable, since = True, self.cursor
        if not since[0] and len(records) > 1:
            # Only the first step may have filled the start-up, which can be long.
            believable, since = self._believe(since, records[0]), records[0]
        believable = self._believe(since, records[-1]) and believable
        phase_seconds = sum(self.totals.phase_seconds.values())
        if self.cursor[0]:
            quiet = records[0][6] - self.cursor[6] - (phase_seconds - self._phase_seconds_then)
            quiet /= records[0][0] - self.cursor[0]
            self.longest_quiet_seconds = max(self.longest_quiet_seconds, quiet)
        self._phase_seconds_then = phase_seconds
        for record in records:
            if believable:
                self._time(record, tariff)
            elif self.origin is not None:
                self.origin += record[6] - self.cursor[6]
            self.cursor = record
        steps, tokens, _, _, linear, scores, end = self.cursor
        self.totals.steps, self.totals.tokens = steps, tokens
        self.totals.model_flops = linear + scores
        self._reach(end)
        self.clocks.forget_before(end - 60)

    def add_status(self, status: Mapping[str, Any], now: float) -> None:
        self.totals.dropped_steps = status.get("dropped_steps", 0)
        phases = self.totals.phase_seconds
        for name, seconds in status.get("phase_seconds", {}).items():
            # An open phase counts as it goes, but for its start: it may turn out to hold steps.
            if name == status["phase"] and now - status["phase_since"] > 2:
                seconds += now - status["phase_since"]
                self._reach(now)
            name = name.encode(errors="replace").decode()
            phases[name] = max(phases[name], seconds)
        self._reach(status.get("phase_since", 0.0))

    def add_energy(self, counter_joules: float | None) -> None:
        """Takes NVML's counter, which starts again when the driver does. None breaks the run."""
        if counter_joules is not None and self._energy_joules is not None:
            self.totals.energy_joules += max(counter_joules - self._energy_joules, 0.0)
        self._energy_joules = counter_joules

    def save(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED}
        return {**state, "totals": self.totals.SerializeToString()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.totals.ParseFromString(state["totals"])
        for name in _SAVED:
            setattr(self, name, state[name])

    def _believe(self, since: StepTotals, record: StepTotals) -> bool:
        claimed, passed = record[2] - since[2], max(record[6] - since[6], 0.0)
        # Once in doubt, a loop must fit the time that passes with no help.
        slack = 0.0 if self.overclaim else _TIME_SLACK_SECONDS
        credit = self.credit_seconds + passed * _TIME_TOLERANCE - claimed
        self.overclaim = (claimed, passed) if credit < -slack else None
        self.credit_seconds = 0.0 if self.overclaim else min(credit, _MAX_CREDIT_SECONDS)
        return self.overclaim is None

    def _time(self, record: StepTotals, tariff: Tariff) -> None:
        totals, end, steps = self.totals, record[6], record[0] - self.cursor[0]
        tokens, seconds, counted_seconds, linear, scores = (
            record[i] - self.cursor[i] for i in range(1, 6)
        )
        if self.origin is None:
            self.origin = end - seconds
        totals.timed_tokens += tokens
        totals.step_seconds += seconds
        totals.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds / steps * (1 - 1e-9))] += steps

        spans = self.clocks.spans(end - seconds, end)
        shares = reason_shares(spans)
        self.recent.add(end, seconds, spans, shares)
        for bit, share in shares.items():
            totals.throttle_seconds[bit] += share * seconds

        self.counted, self.clocked = counted_seconds > 0, bool(spans)
        if self.counted:
            linear, scores = linear / self._world_size, scores / self._world_size
            for name, value in price(tariff, linear, scores, counted_seconds, spans).items():
                setattr(totals, name, getattr(totals, name) + value)

    def _reach(self, time: float) -> None:
        if self.origin is not None:
            self.totals.wall_seconds = max(self.totals.wall_seconds, time - self.origin)
