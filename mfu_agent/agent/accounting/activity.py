"""Books the GPU's own measure of its work, which covers wall time, against the steps.

Work in a short gap between steps belongs to the steps, since the GPU runs behind the host. A named
phase or a long gap may hold other work, such as an evaluation, so readings that overlap one are
left out.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from mfu_agent.agent.accounting.clocks import ClockLog
from mfu_agent.agent.accounting.peak_model import PeakModel, mean_peak
from mfu_agent.agent.gpu.backend import GpuActivity
from mfu_agent.channel.messages import StepTotals
from mfu_agent.limits import WAIT_PLACES
from mfu_agent.wire import pb
from mfu_agent.wire.signals import SM_ACTIVITY, TENSOR_ACTIVITY

_MAX_READINGS = 3600  # An hour's worth.
_MAX_STRETCHES = 1024
_LONG_GAP_SECONDS = 1.0
_MOST_FOREIGN_RATIO = 0.05  # Of a reading's time.


class _Stretch(NamedTuple):
    """A gap, and the steps that follow it without a break."""

    start: float
    end: float
    step_seconds: float
    idle_seconds: float  # The part of the gap in which the GPU is known to have had no work.
    has_phase: bool

    def overlap(self, start: float, end: float) -> tuple[float, float]:
        """The seconds of steps between two times, and those that may hold other work."""
        middle = max(self.end - self.step_seconds, self.start)
        in_steps = min(end, self.end) - max(start, middle)
        in_gap = min(end, middle) - max(start, self.start)
        steps = self.step_seconds * in_steps / (self.end - middle) if in_steps > 0 else 0.0
        unexplained = middle - self.start - self.idle_seconds
        if in_gap > 0 and unexplained > (0.0 if self.has_phase else _LONG_GAP_SECONDS):
            return steps, unexplained * in_gap / (middle - self.start)
        return steps, 0.0


class ActivityLog:
    def __init__(self) -> None:
        self._readings: deque[GpuActivity] = deque(maxlen=_MAX_READINGS)
        self._stretches: deque[_Stretch] = deque(maxlen=_MAX_STRETCHES)
        self._is_measured = False
        self._peak = 0.0  # The newest that is known.
        self._owed_seconds = 0.0  # Busy time that did not fit into the steps of its own reading.

    def extend(self, readings: Iterable[GpuActivity]) -> None:
        self._readings.extend(readings)
        self._is_measured = self._is_measured or bool(self._readings)

    def add_steps(self, before: StepTotals, record: StepTotals) -> None:
        """Takes the steps after `before`, if their `dt` is believable."""
        if not self._is_measured:
            return
        seconds, stretches = record.seconds - before.seconds, self._stretches
        start = before.ended_at
        if stretches and stretches[-1].end != start:
            stretches.clear()
        if stretches and record.ended_at - start <= seconds:
            # A loop that reports late or in bursts ran these steps in the gap before.
            last = stretches[-1]
            stretches[-1] = last._replace(
                end=record.ended_at, step_seconds=last.step_seconds + seconds
            )
            return
        idle = 0.0
        if record.wait_totals != before.wait_totals:
            idle = _waited_outside_steps(record) - _waited_outside_steps(before)
        has_phase = record.phase_totals != before.phase_totals
        stretches.append(_Stretch(start, record.ended_at, seconds, idle, has_phase))

    def book(self, totals: pb.Totals, clocks: ClockLog, peaks: PeakModel) -> None:
        """Adds to `totals` each reading whose steps have all ended."""
        readings, stretches = self._readings, self._stretches
        while readings and stretches and readings[0].end <= stretches[-1].end:
            start, end, signals = readings.popleft()
            while stretches[0].end <= start:
                stretches.popleft()
            step_seconds = 0.0
            foreign_seconds = max(stretches[0].start - start, 0.0)
            for stretch in stretches:
                if stretch.start >= end:
                    break
                steps, foreign = stretch.overlap(start, end)
                step_seconds, foreign_seconds = step_seconds + steps, foreign_seconds + foreign
            seconds = end - start
            if foreign_seconds > _MOST_FOREIGN_RATIO * seconds:
                continue
            self._follow_peak(clocks, peaks, start, end)
            idle_seconds = step_seconds - signals[SM_ACTIVITY] * seconds - self._owed_seconds
            self._owed_seconds = min(max(-idle_seconds, 0.0), seconds)
            totals.activity_seconds += step_seconds
            totals.activity_peak_flops += self._peak * step_seconds
            totals.tensor_active_flops += self._peak * signals[TENSOR_ACTIVITY] * seconds
            totals.sm_idle_flops += self._peak * max(idle_seconds, 0.0)

    def _follow_peak(self, clocks: ClockLog, peaks: PeakModel, start: float, end: float) -> None:
        """A GPU with no known peak is weighed by its clock, and one with no clock by time."""
        spans, device = clocks.spans(start, end), peaks.device
        if spans and device:
            self._peak = mean_peak(device, device.sixteen_bit, spans)
        elif spans:
            self._peak = sum(share * hz for share, hz, _ in spans)
        elif not self._peak:
            self._peak = (device and device.peak_flops_per_second(device.sixteen_bit)) or 1.0


def _waited_outside_steps(record: StepTotals) -> float:
    waits = array("d", record.wait_totals)
    return sum(waits) - sum(waits[WAIT_PLACES.index("step") :: len(WAIT_PLACES)])
