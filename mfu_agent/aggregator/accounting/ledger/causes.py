"""Books the time that an attempt loses to waits and to uneven replicas, step by step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from operator import add, sub
from typing import NamedTuple

from mfu_agent.aggregator.accounting.ledger.critical_path import WAIT_PARTS, RankWaits, StepDelays
from mfu_agent.aggregator.accounting.ledger.reported_steps import ReportedSteps, StepTime
from mfu_agent.aggregator.accounting.ledger.slopes import OutlierFilter, Slope
from mfu_agent.aggregator.accounting.ledger.timeline import LostTime
from mfu_agent.wire import pb

MEASURED_PARTS = (*WAIT_PARTS, "imbalance", "gradient_sync")
_START_UP_STEPS = 3  # They start workers and compile, which is no finding.
_MAX_KEPT_STEPS = 8192
_FADING = 0.9  # Of what is held against each rank, at each booking that a cause delayed.
_OTHERS_WAIT_RATIO = 0.05  # Of a step. Another rank's wait that is shorter hides no FLOPs' time.


class CauseTotals(NamedTuple):
    """One cause's totals, beside the run's."""

    wall_seconds: float = 0.0
    steps: float = 0.0
    work: float = 0.0  # Tokens, or steps where those are not known.
    lost_seconds: float = 0.0  # On the critical path.
    gain_seconds: float = 0.0  # What removing this cause alone would save.
    outside_seconds: float = 0.0  # The part of `lost_seconds` that was outside steps.

    def since(self, earlier: CauseTotals) -> CauseTotals:
        return CauseTotals._make(map(sub, self, earlier))

    @property
    def share(self) -> float:
        return self.lost_seconds / self.wall_seconds if self.wall_seconds > 0 else 0.0


class _RankMeans(NamedTuple):
    waits: RankWaits
    slack_seconds: float
    flops: float


class CauseAccounts:
    def __init__(self) -> None:
        self.totals = dict.fromkeys(MEASURED_PARTS, CauseTotals())  # Without the start-up.
        self.start_up_seconds = defaultdict[str, float](float)  # What each cause took of that.
        # By cause and rank, the rank's own recent seconds. They only compare ranks.
        self.rank_seconds = {part: defaultdict[int, float](float) for part in MEASURED_PARTS}
        # The same over the whole attempt, with nothing faded.
        self.all_rank_seconds = {part: defaultdict[int, float](float) for part in MEASURED_PARTS}
        self.slack_by_stage: dict[int, float] = {}  # The share of a step that a light stage idles.
        self._steps: dict[int, StepDelays] = {}
        # Most reports have no waits and even steps. They are added up by their range of steps.
        self._unhindered: dict[range, StepDelays] = {}
        self._means: dict[int, _RankMeans] = {}  # Of each rank's last report.
        self._unlisted_step = self._booked_step = 0
        self._flops_slope, self._cpu_slope = Slope(), Slope()
        self._usual_steps = OutlierFilter()
        self._seconds_per_flop = 0.0  # As far as steps are seen to grow with their FLOPs.
        self._cpu_exposure = 0.0  # On a GPU, the share of CPU delay that is seen to lengthen steps.

    def add(self, steps: ReportedSteps) -> None:
        """Takes one rank's report, as it arrives."""
        rank, recent, count = steps.rank, steps.rank.recent_steps, steps.sums.steps
        if recent is None:
            self._means.pop(rank.number, None)
            return
        means, step_seconds = recent.mean_waits, steps.sums.step_seconds / count
        if recent.cpu:
            means = {**means, **_cpu_waits(steps, recent.cpu, means)}
        slack = self.slack_by_stage.get(rank.peer_key.pipeline_stage, 0.0) * step_seconds
        # Stages that count their own parts are no replicas to compare.
        flops = 0.0 if rank.profile.pipeline.counts_own_part else steps.sums.model_flops / count
        # Means of the global batch differ only because they cover different steps.
        mean_flops = 0.0 if rank.reports_whole_batch else flops
        self._means[rank.number] = _RankMeans(means, slack, mean_flops)
        for (name, place), seconds in means.items() if steps.last > _START_UP_STEPS else ():
            if name in WAIT_PARTS and place != pb.WAIT_PLACE_PHASE_IN_STEP:
                self._blame(name, rank.number, max(seconds - slack, 0.0) * count)
        if steps.unlisted:
            self._unlisted_step = max(self._unlisted_step, steps.last)
        numbers = steps.numbers
        if not (means or flops) or len(self._steps) + len(self._unhindered) > _MAX_KEPT_STEPS:
            return
        lists, each_flops = recent.waits, recent.flops if flops else []
        if not (means or each_flops):
            if (delays := self._unhindered.get(numbers)) is None:
                delays = self._unhindered[numbers] = StepDelays()
            return delays.include(rank.number, flops, {}, 0.0)
        for index, delays in self._open_steps(numbers):
            own = {**means, **{key: each[index] for key, each in lists.items()}} if lists else means
            delays.include(rank.number, each_flops[index] if each_flops else flops, own, slack)

    def _blame(self, part: str, number: int, seconds: float) -> None:
        self.rank_seconds[part][number] += seconds
        self.all_rank_seconds[part][number] += seconds

    def _open_steps(self, numbers: range) -> Iterator[tuple[int, StepDelays]]:
        """Those that are not booked yet, each with its index from the end."""
        for number in range(max(numbers.start, self._booked_step + 1), numbers.stop):
            if (delays := self._steps.get(number)) is None:
                delays = self._steps[number] = StepDelays(self._seconds_per_flop)
            yield number - numbers.stop, delays

    def book(
        self, steps: ReportedSteps, wall_seconds: float, exchange_seconds: float, pause_step: int
    ) -> LostTime:
        """Takes the timekeeper's steps, once all ranks have reported them.

        All ranks have spent `exchange_seconds` in the exchange of gradients. The phases of
        step `pause_step` are booked already.
        """
        while self._unhindered:
            numbers, unhindered = self._unhindered.popitem()
            for _, step in self._open_steps(numbers):
                step.merge(unhindered)
        lost: defaultdict[tuple[str, int], float] = defaultdict(float)
        gains = dict.fromkeys(MEASURED_PARTS, 0.0)
        of_means = self._delays_of_means() if steps.first <= self._unlisted_step else None
        for time in steps.times():
            delays = of_means or self._steps.get(time.number or 0)
            if delays is None:
                continue
            if delays.ranks_with_flops > 1 and (time.number or steps.first) > _START_UP_STEPS:
                self._learn_time_of_flops(delays, time)
            if not steps.first <= pause_step <= steps.last:
                for name, seconds in delays.phase_seconds.items():
                    lost[name, pb.WAIT_PLACE_PHASE_IN_STEP] += seconds * time.repeats
            step_lost = delays.lost_seconds()
            for key, seconds in step_lost.items():
                lost[key] += seconds * time.repeats
                if (time.number or steps.first) <= _START_UP_STEPS:
                    self.start_up_seconds[key[0]] += seconds * time.repeats
                if key[0] == "imbalance":
                    self._blame("imbalance", delays.heaviest_rank, seconds * time.repeats)
            for part in (*WAIT_PARTS, "imbalance") if step_lost else ():
                gains[part] += delays.gain_seconds(part) * time.repeats
        if exchange_seconds:
            lost["gradient_sync", pb.WAIT_PLACE_STEP] = gains["gradient_sync"] = exchange_seconds
        self._booked_step = steps.last
        for number in [number for number in self._steps if number <= steps.last]:
            del self._steps[number]
        if steps.rank.profile.waits.uses_gpu:
            self._discount_hidden_cpu(steps, wall_seconds, lost, gains)
        if steps.first > _START_UP_STEPS and wall_seconds > 0:
            self._add_to_totals(steps, wall_seconds, lost, gains)
        return dict(lost)

    def _delays_of_means(self) -> StepDelays:
        delays = StepDelays(self._seconds_per_flop)
        for number, means in self._means.items():
            delays.include(number, means.flops, means.waits, means.slack_seconds)
        return delays

    def _learn_time_of_flops(self, delays: StepDelays, time: StepTime) -> None:
        """Learns from the steps that the heaviest replica would hold up, if FLOPs take time."""
        waits, line = delays.heaviest_waits, self._flops_slope
        in_step = sum(own for key, own in waits.items() if key[1] == pb.WAIT_PLACE_STEP)
        in_gap = sum(own for key, own in waits.items() if key[1] == pb.WAIT_PLACE_GAP)
        unnamed_gap = time.gap_seconds - sum(time.phase_seconds.values())
        busy = max(time.seconds - in_step + min(unnamed_gap - in_gap, 0.0), 0.0)
        lead = busy * (1 - delays.mean_flops / delays.most_flops + _OTHERS_WAIT_RATIO)
        if delays.longest_wait_seconds - sum(waits.values()) > lead:
            return
        for flops, seconds in self._usual_steps.admit(delays.most_flops, busy):
            line.add(flops, seconds)
        if line.is_ready:
            slope, proportional = line.estimate(), line.mean_seconds / line.mean_quantity
            self._seconds_per_flop = proportional if slope is None else min(slope, proportional)

    def _discount_hidden_cpu(
        self,
        steps: ReportedSteps,
        wall_seconds: float,
        lost: dict[tuple[str, int], float],
        gains: dict[str, float],
    ) -> None:
        """A host that is ahead of its GPU can be delayed for free, and nothing marks when."""
        keys = [key for key in lost if key[0] == "cpu" and key[1] != pb.WAIT_PLACE_PHASE_IN_STEP]
        delay = sum(lost[key] for key in keys)
        if steps.first > _START_UP_STEPS and not (steps.is_timed and steps.mean().phase_seconds):
            others = sum(lost.values()) - delay
            count = steps.sums.steps
            self._cpu_slope.add(delay / count, (wall_seconds - others) / count)
        if (slope := self._cpu_slope.estimate()) is not None:
            self._cpu_exposure = min(slope, 1.0)
        gains["cpu"] *= self._cpu_exposure
        for key in keys:
            lost[key] *= self._cpu_exposure

    def _add_to_totals(
        self, steps: ReportedSteps, wall_seconds: float, lost: LostTime, gains: dict[str, float]
    ) -> None:
        count = steps.sums.steps
        for part, total in self.totals.items():
            in_step = lost.get((part, pb.WAIT_PLACE_STEP), 0.0)
            outside = lost.get((part, pb.WAIT_PLACE_GAP), 0.0)
            outside += lost.get((part, pb.WAIT_PLACE_PHASE), 0.0)
            work = steps.sums.timed_tokens or count
            added = CauseTotals(wall_seconds, count, work, in_step + outside, gains[part], outside)
            self.totals[part] = CauseTotals._make(map(add, total, added))
            if added.lost_seconds:
                own = self.rank_seconds[part]
                for number in own:
                    own[number] *= _FADING


def _cpu_waits(steps: ReportedSteps, cpu: pb.CpuDelay, means: RankWaits) -> RankWaits:
    """The delay is known only over the whole report, so it is spread evenly over its steps."""
    time = steps.mean() if steps.is_timed else None
    if time is None:
        return {}
    gap_seconds = max(time.gap_seconds - sum(time.phase_seconds.values()), 0.0)
    # Collections and compilations need the CPU throughout, so their times include some delay.
    delayed = cpu.delay_ratio / (cpu.delay_ratio + cpu.running_ratio or 1.0)
    waits = {}
    for place, seconds in ((pb.WAIT_PLACE_STEP, time.seconds), (pb.WAIT_PLACE_GAP, gap_seconds)):
        counted = delayed * sum(means.get((name, place), 0.0) for name in ("gc", "compile"))
        room = seconds - sum(means.get((name, place), 0.0) for name in WAIT_PARTS)
        waits["cpu", int(place)] = max(min(cpu.delay_ratio * seconds - counted, room), 0.0)
    return waits
