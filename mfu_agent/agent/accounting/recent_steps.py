"""Keeps the newest steps one by one, so that the aggregator can tell who waited for whom."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from mfu_agent.channel.messages import StepTotals
from mfu_agent.limits import MAX_RECENT_STEPS
from mfu_agent.wire import pb

_LEAST_STEPS = 32
_STEPS_OF_ALL_RANKS = 16_384  # What one report of each rank may cost the aggregator.


class _Step(NamedTuple):
    number: int
    seconds: float
    gap_seconds: float
    phase_seconds: dict[int, float]  # The phases' parts of the gap, by each phase's index.


class RecentSteps:
    def __init__(self, world_size: int) -> None:
        wanted = _STEPS_OF_ALL_RANKS // world_size if world_size > 1 else 0
        self.capacity = min(max(wanted, _LEAST_STEPS), MAX_RECENT_STEPS)
        self._steps: deque[_Step] = deque(maxlen=self.capacity)

    def add(self, before: StepTotals, record: StepTotals) -> None:
        if record.steps != before.steps + 1:
            return self._steps.clear()
        seconds = record.seconds - before.seconds
        gap = record.ended_at - before.ended_at - seconds if before.steps else 0.0
        phases: dict[int, float] = {}
        if gap > 0 and record.phase_totals != before.phase_totals:
            then = dict(enumerate(array("d", before.phase_totals)))
            for index, total in enumerate(array("d", record.phase_totals)):
                phases[index] = total - then.get(index, 0.0)
            # A phase inside `dt` is part of the step.
            scale = min(gap / (sum(phases.values()) or gap), 1.0)
            phases = {index: part * scale for index, part in phases.items() if part > 0}
        self._steps.append(_Step(record.steps, seconds, gap, phases))

    def clear(self) -> None:
        self._steps.clear()

    def describe(self, after: int, newest: StepTotals, names: Sequence[str]) -> pb.RecentSteps:
        """The steps after number `after`. `names` are the phases', in the trainer's order."""
        steps = [step for step in self._steps if step.number > after]
        message = pb.RecentSteps(
            step_seconds=[step.seconds for step in steps],
            gap_seconds=[step.gap_seconds for step in steps],
        )
        for index, (name, total) in enumerate(
            zip(names, array("d", newest.phase_totals), strict=False)
        ):
            parts = [step.phase_seconds.get(index, 0.0) for step in steps]
            message.phases.add(
                name=name, total_seconds=total, gap_seconds=parts if any(parts) else ()
            )
        return message
