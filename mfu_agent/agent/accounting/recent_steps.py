"""Keeps the newest steps one by one, so that the aggregator can tell who waited for whom."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import product, zip_longest
from typing import NamedTuple

from mfu_agent.channel.memory import read_timed_parts
from mfu_agent.channel.messages import StepTotals, TimedParts
from mfu_agent.limits import MAX_RECENT_STEPS, WAIT_CAUSES, WAIT_PLACES
from mfu_agent.wire import pb

_LEAST_STEPS = 32
_STEPS_OF_ALL_RANKS = 16_384  # What one report of each rank may cost the aggregator.
_LEAST_WAIT_RATIO = 0.002  # Of a report's time. Shorter waits are not worth the aggregator's work.
_MOST_WAITS, _MOST_TIMED = 12, 1024
_WAITS = [
    (cause, f"WAIT_PLACE_{place.upper()}") for cause, place in product(WAIT_CAUSES, WAIT_PLACES)
]


class _Step(NamedTuple):
    number: int
    seconds: float
    gap_seconds: float
    phase_seconds: dict[int, float]  # The phases' parts of the gap, by each phase's index.
    before: StepTotals
    after: StepTotals


class RecentSteps:
    def __init__(self, world_size: int) -> None:
        wanted = _STEPS_OF_ALL_RANKS // world_size if world_size > 1 else 0
        self.capacity = min(max(wanted, _LEAST_STEPS), MAX_RECENT_STEPS)
        self._steps: deque[_Step] = deque(maxlen=self.capacity)
        self._described = StepTotals()  # The newest step of the report before.
        # Each with the step whose record brought it. They are sent until that is acknowledged.
        self._timed: deque[tuple[int, TimedParts]] = deque(maxlen=_MOST_TIMED)

    def add(self, before: StepTotals, record: StepTotals) -> None:
        if (parts := read_timed_parts(record)).steps:
            self._timed.append((record.steps, parts))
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
        self._steps.append(_Step(record.steps, seconds, gap, phases, before, record))

    def clear(self) -> None:
        self._steps.clear()
        self._timed.clear()

    def describe(self, after: int, newest: StepTotals, names: Sequence[str]) -> pb.RecentSteps:
        """The steps after number `after`. `names` are the phases', in the trainer's order."""
        steps = [step for step in self._steps if step.number > after]
        message = pb.RecentSteps(
            step_seconds=[step.seconds for step in steps],
            gap_seconds=[step.gap_seconds for step in steps],
            slowed_steps=[step.number for step in steps if step.after.is_slowed],
        )
        for index, (name, total) in enumerate(
            zip(names, array("d", newest.phase_totals), strict=False)
        ):
            parts = [step.phase_seconds.get(index, 0.0) for step in steps]
            if name:
                gaps = parts if any(parts) else ()
                message.phases.add(name=name, total_seconds=total, gap_seconds=gaps)
        flops = [_flops(step.after) - _flops(step.before) for step in steps]
        if flops and (newest.replica_excess_flops or max(flops) - min(flops) > 1e-6 * max(flops)):
            message.flops[:] = [max(value, 0.0) for value in flops]
        before, self._described = self._described, newest
        if newest.steps > before.steps:
            message.waits.extend(_describe_waits(steps, before, newest, names))
        if timed := [parts for number, parts in self._timed if number > after]:
            message.parts.CopyFrom(_describe_parts(timed, self.capacity))
        return message


def _describe_parts(timed: Sequence[TimedParts], most_listed: int) -> pb.StepParts:
    whole = TimedParts._make(map(sum, zip(*timed, strict=True)))
    listed = timed[-most_listed:] if whole.gradient_sync else ()
    return pb.StepParts(
        steps=whole.steps,
        seconds=whole.seconds,
        forward_seconds=whole.forward,
        backward_seconds=whole.backward,
        gradient_sync_seconds=whole.gradient_sync,
        optimizer_seconds=whole.optimizer,
        gradient_syncs={one.last_step: one.gradient_sync / one.steps for one in listed},
    )


def _describe_waits(
    steps: Sequence[_Step], before: StepTotals, newest: StepTotals, names: Sequence[str]
) -> list[pb.RecentWait]:
    """The longest waits since the step `before`, and phases that `dt` covers."""
    keys = [*_WAITS, *((name, "WAIT_PLACE_PHASE_IN_STEP") for name in names)]
    least_seconds = _LEAST_WAIT_RATIO * (newest.seconds - before.seconds)
    whole = _waited(before, newest)[: len(keys)]
    found = [index for index, seconds in enumerate(whole) if seconds > least_seconds]
    rows = [_waited(step.before, step.after) for step in steps] if found else []
    return [
        pb.RecentWait(
            name=keys[index][0],
            place=keys[index][1],
            seconds=[row[index] if index < len(row) else 0.0 for row in rows],
            mean_seconds=whole[index] / (newest.steps - before.steps),
        )
        for index in sorted(found, key=whole.__getitem__)[-_MOST_WAITS:]
    ]


def _waited(before: StepTotals, after: StepTotals) -> list[float]:
    """The seconds of each of `_WAITS`, and then those of each phase that the gaps can't hold."""
    waits = _growth(before.wait_totals, after.wait_totals) or [0.0] * len(_WAITS)
    if before.phase_totals == after.phase_totals or not before.steps:
        return waits
    phases = _growth(before.phase_totals, after.phase_totals)
    gap_seconds = max(after.ended_at - before.ended_at - (after.seconds - before.seconds), 0.0)
    inside_ratio = max(1 - gap_seconds / (sum(phases) or 1.0), 0.0)
    return waits + [seconds * inside_ratio for seconds in phases]


def _growth(before: bytes, after: bytes) -> list[float]:
    pairs = zip_longest(array("d", before), array("d", after), fillvalue=0.0)
    return [max(now - then, 0.0) for then, now in pairs]


def _flops(totals: StepTotals) -> float:
    return totals.linear_flops + totals.score_flops + totals.replica_excess_flops
