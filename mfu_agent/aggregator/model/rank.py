"""The newest state of one rank."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from mfu_agent.aggregator.model import symptoms
from mfu_agent.aggregator.model.checks import (
    IMPOSSIBLE_TOTAL,
    check_lists,
    check_numbers,
    check_profile,
    check_state,
    check_throttles,
)
from mfu_agent.aggregator.model.listed_steps import ListedSteps, read_listed_steps
from mfu_agent.aggregator.model.sums import Sums, read_sums
from mfu_agent.profiles.dumps.progress import Progress
from mfu_agent.wire import pb, signals
from mfu_agent.wire.vocabulary import HW_THERMAL, SW_THERMAL

_EXITED = pb.ENDING_KIND_EXITED
_THERMAL_BITS = slice(SW_THERMAL.bit_length() - 1, HW_THERMAL.bit_length())


@dataclass(frozen=True)
class Departure:
    kind: int  # An EndingKind, or VANISHED.
    detail: str
    time: float
    failure: symptoms.DeathReport = symptoms.NO_FAILURE


VANISHED = -1  # The agent died with its trainer, so no ending was reported.


class PeerKey(NamedTuple):
    pipeline_stage: int
    gpu_name: str


class Rank:
    """Times are on the aggregator's monotonic clock.

    Protobuf messages are slow to read, so the fields that every review needs are copied out.
    """

    def __init__(self, first: pb.ReportRequest, now: float) -> None:
        """Starts from what earlier aggregators acknowledged. Raises RefusedError."""
        self.identity = first.identity
        self._take_profile(pb.Profile())
        self.number, self.hostname = first.identity.rank, first.identity.hostname
        self.key = first.identity.run, first.identity.incarnation
        self.master = first.identity.master
        self.started_at, self.joined_at = now - first.identity.process_age_seconds, now
        self.offset = self.totals = first.acknowledged
        self.sums = read_sums(self.offset)
        check_numbers(self.sums, IMPOSSIBLE_TOTAL)
        check_lists(self.offset, pb.Totals())
        self.throttle_offsets = self.throttle_seconds = self.offset.throttle_seconds[:]
        self._throttles_when_cool = self.throttle_offsets
        check_throttles(self.throttle_offsets, [])
        self.activity = pb.Activity()
        self._signals: dict[str, float] | None = None
        self._take_gpu(pb.GpuReading())
        self.last_added = Sums()  # What the newest report with steps added.
        self.recent_steps: ListedSteps | None = None  # None if they can't be compared.
        self.warm_up = pb.Totals()
        self.cpu_delay = pb.CpuDelay()  # The newest that was worth reporting.
        self.sequence = -1
        self.streams = 0
        self.heard_at = now
        self.closed_at: float | None = None
        self.departure: Departure | None = None  # As of the newest report: training may resume.
        self.pause: symptoms.Pause | None = None  # While its step is overdue, or if it died so.
        self.collectives: Progress | None = None  # From a dump of its flight recorder, likewise.
        self.memory_growth: symptoms.MemoryGrowth | None = None
        self.hardware_events: tuple[symptoms.HardwareEvent, ...] = ()
        self.is_withdrawn = False  # The process has turned out not to be this rank.
        self.internal_errors = self._inherited_errors = 0
        self._inherited: pb.Totals | None = None  # From the processes that were this rank before.

    def take(self, report: pb.ReportRequest, now: float) -> Sums | None:
        """Returns what the report adds, or None if it is an old one. Raises RefusedError."""
        if report.sequence <= self.sequence:
            self.heard_at = now
            return None
        totals = report.totals
        if self._inherited is not None:
            totals = _add_totals(totals, self._inherited)
        sums = read_sums(totals)
        added = sums.since(self.sums)
        check_numbers(added, IMPOSSIBLE_TOTAL)
        check_lists(totals, self.totals)
        throttles = totals.throttle_seconds[:]
        check_throttles(throttles, self.throttle_seconds)
        check_state(report)
        has_list = added.steps and report.HasField("recent_steps")
        listed = read_listed_steps(report.recent_steps) if has_list else None
        is_warm_up_news = report.warm_up.steps > self.warm_up.steps
        if is_warm_up_news:
            check_numbers(read_sums(report.warm_up), IMPOSSIBLE_TOTAL)
        if report.HasField("profile"):
            check_profile(report.profile)
            self._take_profile(report.profile)
        self.sequence, self.heard_at, self.throttle_seconds = report.sequence, now, throttles
        self.totals, self.sums, self.activity = totals, sums, report.activity
        self._take_gpu(report.gpu)
        if not self.reasons & (SW_THERMAL | HW_THERMAL):
            self._throttles_when_cool = throttles
        if added.steps:
            self.last_added = added
            self.recent_steps = None if self.has_restarted else listed
            if listed and listed.cpu:
                self.cpu_delay = listed.cpu
        if is_warm_up_news:
            self.warm_up = report.warm_up
        self.internal_errors = self._inherited_errors + self.activity.internal_errors
        self._take_symptoms(report, now)
        self.departure = None
        if report.HasField("ending"):
            ending = report.ending
            when, failure = now - ending.age_seconds, symptoms.read_failure(ending)
            self.departure = Departure(ending.kind, ending.detail, when, failure)
            self.is_withdrawn = ending.withdrawn and not sums.steps
        return added

    def inherit(self, predecessor: Rank) -> None:
        """Continues the totals of the process that had this rank's number before."""
        self.recent_steps = None
        self._inherited, self._inherited_errors = predecessor.totals, predecessor.internal_errors
        self.totals = _add_totals(self.totals, predecessor.totals)
        self.offset = _add_totals(self.offset, predecessor.offset)
        self.sums = read_sums(self.totals)
        self.throttle_offsets = self.offset.throttle_seconds[:]
        self._throttles_when_cool = self.throttle_seconds = self.totals.throttle_seconds[:]
        self.internal_errors += self._inherited_errors

    @property
    def has_restarted(self) -> bool:
        """Whether the rank restarted alone, so that it may have missed some of its peers' steps."""
        return self._inherited is not None

    def is_live(self, now: float, interval_seconds: float) -> bool:
        """Whether the trainer goes on, as far as a fresh report can tell."""
        is_fresh = now - self.heard_at < 3 + 2 * interval_seconds
        return is_fresh and not self.closed_at and not self.departure

    def is_silent(self, now: float, interval_seconds: float) -> bool:
        """Whether the agent can't be reached, and never said that the trainer ended."""
        if self.departure is not None:
            return False
        closed = self.closed_at is not None and now - self.closed_at > 5 + interval_seconds
        return closed or now - self.heard_at > 10 + 3 * interval_seconds

    @property
    def reports_whole_batch(self) -> bool:
        profile = self.profile
        is_one_replica = profile.model_parallel_size >= self.identity.world_size
        return (profile.global_scope or is_one_replica) and not profile.pipeline.counts_own_part

    @property
    def warm_seconds(self) -> float:
        """Step time under the thermal reasons since the last report that showed neither."""
        now, then = self.throttle_seconds, self._throttles_when_cool
        return sum(now[_THERMAL_BITS]) - sum(then[_THERMAL_BITS])

    @property
    def signals(self) -> dict[str, float]:
        """The newest value of each GPU signal. Most reports are never asked for these."""
        if self._signals is None:
            self._signals = signals.unpack(self._gpu)
        return self._signals

    def signal(self, name: str) -> float:
        """The newest value of a GPU signal, or 0 if there is none."""
        return signals.read(self._gpu, name)

    def describe(self) -> str:
        parts = (f"rank {self.number}", self.hostname, self.profile.gpu_uuid)
        return ", ".join(part for part in parts if part)

    def _take_symptoms(self, report: pb.ReportRequest, now: float) -> None:
        if report.HasField("pause"):
            self.pause = symptoms.read_pause(report.pause, self.pause)
        elif self.pause and (not report.HasField("ending") or report.ending.kind == _EXITED):
            self.pause = self.collectives = None
        if self.pause and report.HasField("collectives"):
            self.collectives = symptoms.read_collectives(report.collectives)
        if report.hardware_events or self.hardware_events:
            self.hardware_events = symptoms.read_events(report.hardware_events, now)
        if report.memory_growth or self.memory_growth:
            self.memory_growth = symptoms.read_growth(report.memory_growth)

    def _take_profile(self, profile: pb.Profile) -> None:
        self.profile = profile
        self.peer_key = PeerKey(profile.pipeline_stage, profile.gpu_name)
        self.boost_hz, self._cap_hz = profile.boost_hertz, profile.tensor_cap_hertz
        self.stage_weighted = profile.stage_weighted
        self.unavailable_reason = profile.unavailable_reason
        self.activity_problem = profile.activity_problem
        self.debug_switches = profile.waits.debug_switches[:]
        self.capture = profile.capture if profile.HasField("capture") else None
        # What tells physical GPUs apart. Simulated runs repeat one another's UUIDs.
        uuid = "" if self.identity.simulated else profile.board_uuid or profile.gpu_uuid
        self.board = uuid or f"{self.identity.incarnation}/{self.identity.rank}"
        self.label_text = ""  # The rank's labels in /metrics, kept between scrapes.

    def _take_gpu(self, gpu: pb.GpuReading) -> None:
        self._gpu, self.reasons, self.gpu_lost = gpu, gpu.step_reasons, gpu.lost
        self._signals = None
        self.power_watts = self.signal("power_watts")
        self.step_clock_hz = clock = self.signal("step_clock_hertz")
        # The clock of its recent steps, as far as tensor cores gain from it. 0 if unknown.
        self.tensor_clock_hz = self._cap_hz if 0 < self._cap_hz < clock else clock
        self.boost_ratio = clock / self.boost_hz if clock and self.boost_hz else None


def _add_totals(newer: pb.Totals, older: pb.Totals) -> pb.Totals:
    """Adds each number, list and map. A count that would overflow its field stops short of that."""

    def add(first: float, second: float) -> float:
        return min(first + second, 2**63) if isinstance(first + second, int) else first + second

    total = pb.Totals()
    total.CopyFrom(newer)
    for field, old in older.ListFields():
        new = getattr(total, field.name)
        if isinstance(old, int | float):
            setattr(total, field.name, add(new, old))
        elif hasattr(old, "items"):
            for key, value in old.items():
                new[key] = add(new[key], value)
        else:
            new[:] = [add(*pair) for pair in zip_longest(new, old, fillvalue=0)]
    return total
