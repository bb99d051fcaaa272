"""Checks the steps that a report lists one by one, and copies them out of the slow protobuf."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter, sub
from typing import NamedTuple

from mfu_agent.aggregator.model.checks import RefusedError, check_names, check_numbers
from mfu_agent.limits import MAX_PHASES, MAX_RECENT_STEPS, STEP_PARTS
from mfu_agent.wire import pb

WaitKey = tuple[str, int]  # A cause or a phase, and a WaitPlace.
_read_parts = attrgetter("steps", "seconds", *(f"{part}_seconds" for part in STEP_PARTS[:-1]))


class PartSums(NamedTuple):
    """As the protocol's StepParts."""

    steps: float = 0.0
    seconds: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    gradient_sync: float = 0.0
    optimizer: float = 0.0

    def since(self, earlier: PartSums) -> PartSums:
        return PartSums._make(map(sub, self, earlier))

    def mean(self, part: str) -> float:
        seconds: float = getattr(self, part)
        return seconds / self.steps if self.steps > 0 else 0.0

    def by_part(self, step_seconds: float | None = None) -> dict[str, float]:
        """The seconds of each part in a mean step, or in a step of the length given."""
        seconds = [max(self.mean(part), 0.0) for part in STEP_PARTS[:-1]]
        seconds.append(max(self.mean("seconds") - sum(seconds), 0.0))
        scale = step_seconds / sum(seconds) if step_seconds and any(seconds) else 1.0
        return {part: own * scale for part, own in zip(STEP_PARTS, seconds, strict=True)}


class ListedSteps(NamedTuple):
    """As the protocol's RecentSteps. Each list that is not empty has a value for every step."""

    seconds: list[float]
    gap_seconds: list[float]
    flops: list[float]
    wall_seconds: float
    phase_totals: Mapping[str, float]
    phase_gaps: Mapping[str, list[float]]
    mean_waits: Mapping[WaitKey, float]
    waits: Mapping[WaitKey, list[float]]
    cpu: pb.CpuDelay | None
    slowed_steps: list[int]  # Unlike the other lists, this one holds the steps' numbers.
    parts: PartSums | None
    gradient_syncs: list[tuple[int, float]]  # With the steps' numbers.


def read_listed_steps(recent: pb.RecentSteps) -> ListedSteps:
    """Raises RefusedError."""
    seconds, gaps, flops = recent.step_seconds[:], recent.gap_seconds[:], recent.flops[:]
    phases, waits, wall_seconds = recent.phases[:], recent.waits[:], recent.wall_seconds
    count, numbers = len(seconds), [wall_seconds, *seconds, *map(abs, gaps), *flops]
    is_sound = count == len(gaps) == (len(flops) or count) <= MAX_RECENT_STEPS
    is_sound &= max(len(phases), len(waits)) <= MAX_PHASES
    phase_totals, phase_gaps, mean_waits, each_wait = {}, {}, {}, {}
    if is_sound and (phases or waits):
        phase_totals = {phase.name: phase.total_seconds for phase in phases}
        phase_gaps = {phase.name: phase.gap_seconds[:] for phase in phases if phase.gap_seconds}
        mean_waits = {(wait.name, int(wait.place)): wait.mean_seconds for wait in waits}
        each_wait = {
            (wait.name, int(wait.place)): wait.seconds[:] for wait in waits if wait.seconds
        }
        check_names([*phase_totals, *(name for name, _ in mean_waits)])
        numbers += [*phase_totals.values(), *mean_waits.values()]
        for values in (*phase_gaps.values(), *each_wait.values()):
            is_sound &= len(values) == count
            numbers += values
    if not is_sound:
        raise RefusedError("invalid", "the lists of recent steps are too long, or uneven")
    if cpu := recent.cpu if recent.HasField("cpu") else None:
        numbers += [cpu.delay_ratio, cpu.running_ratio, cpu.quota_cpus]
    parts, syncs = None, []
    if (timed := recent.parts).steps:
        parts, syncs = PartSums(*_read_parts(timed)), list(timed.gradient_syncs.items())
        del syncs[MAX_RECENT_STEPS:]
        numbers += [*parts, *[seconds for _, seconds in syncs]]
    check_numbers(numbers, "a recent step's time is negative or not finite")
    others = phase_totals, phase_gaps, mean_waits, each_wait, cpu, recent.slowed_steps[:count]
    return ListedSteps(seconds, gaps, flops, wall_seconds, *others, parts, syncs)
