"""Takes out of the steps the time for which a job was suspended, or sat at a debugger's prompt.

The trainer can't see either. The time becomes a phase, in the places that the trainer leaves free.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from mfu_agent.channel.memory import read_timed_parts
from mfu_agent.channel.messages import StepCorrection, StepTotals
from mfu_agent.limits import AGENTS_PHASES, MAX_PHASES

SUSPENDED, DEBUGGER = AGENTS_PHASES
_FIRST_PLACE = MAX_PHASES - len(AGENTS_PHASES)


class _Interruption(NamedTuple):
    name: str
    seen_at: float  # A moment inside it.
    most_seconds: float


class Interruptions:
    def __init__(self, correction: StepCorrection) -> None:
        self.correction = correction  # All that has been taken out so far.
        self._open: list[_Interruption] = []
        self._usual: deque[tuple[float, float]] = deque(maxlen=9)  # A step's dt, and its interval.
        self._last_interrupted_step = 0

    def add(self, name: str, seen_at: float, most_seconds: float) -> None:
        if not any(one.name == name == DEBUGGER for one in self._open):
            self._open.append(_Interruption(name, seen_at, most_seconds))

    def correct(self, before: StepTotals, records: Sequence[StepTotals]) -> list[StepTotals]:
        """`before` is the last step that was corrected."""
        corrected = []
        for record in records:
            own = self._apply(record)
            ended = [one for one in self._open if one.seen_at < record.ended_at]
            for one in ended:
                self._open.remove(one)
                self._take_out(one, before, own)
                own, self._last_interrupted_step = self._apply(record), record.steps
            if self._last_interrupted_step:
                parts = read_timed_parts(own)
                if parts.last_step - parts.steps < self._last_interrupted_step:
                    own = own._replace(timed_parts=b"")
            if before.steps and not ended:
                steps = own.steps - before.steps
                interval = own.ended_at - before.ended_at
                self._usual.append(((own.seconds - before.seconds) / steps, interval / steps))
            corrected.append(before := own)
        return corrected

    def _take_out(self, one: _Interruption, before: StepTotals, record: StepTotals) -> None:
        """No more than the step was late by, since the agent alone may have been held up."""
        steps, correction = record.steps - before.steps, self.correction
        usual_dt, usual_interval = (
            steps * median_low(column) for column in zip(*self._usual or [(0, 0)], strict=True)
        )
        named = sum(array("d", record.phase_totals)) - sum(array("d", before.phase_totals))
        late = record.ended_at - before.ended_at - named - usual_interval
        if (seconds := min(one.most_seconds, late)) <= 0:
            return
        in_step = min(max(record.seconds - before.seconds - usual_dt, 0.0), seconds)
        in_step = min(in_step, 0.999 * (record.seconds - before.seconds))
        waits = list(correction.wait_seconds) or [0.0] * len(array("d", record.wait_totals))
        earlier = array("d", before.wait_totals) or [0.0] * len(waits)
        for index, total in enumerate(array("d", record.wait_totals)):
            if (waited := total - earlier[index]) > seconds / 2:  # It came in this wait.
                waits[index] += min(waited, seconds)
        self.correction = StepCorrection(
            correction.seconds + in_step,
            correction.counted_seconds
            + min(in_step, record.counted_seconds - before.counted_seconds),
            {
                **correction.phase_seconds,
                one.name: correction.phase_seconds.get(one.name, 0) + seconds,
            },
            waits,
        )

    def _apply(self, record: StepTotals) -> StepTotals:
        correction = self.correction
        if not correction.phase_seconds:
            return record
        phases, waits = array("d", record.phase_totals), array("d", record.wait_totals)
        for place, name in enumerate(AGENTS_PHASES, _FIRST_PLACE):
            phases[place] = correction.phase_seconds.get(name, 0.0)
        for index, seconds in enumerate(correction.wait_seconds):
            waits[index] -= seconds
        return record._replace(
            seconds=record.seconds - correction.seconds,
            counted_seconds=record.counted_seconds - correction.counted_seconds,
            phase_totals=phases.tobytes(),
            wait_totals=waits.tobytes(),
        )

    def name_places(self, trainers_names: list[str]) -> list[str]:
        """The name of each place in `StepTotals.phase_totals`. One that is not in use has none."""
        if not self.correction.phase_seconds:
            return trainers_names
        own = [name if name in self.correction.phase_seconds else "" for name in AGENTS_PHASES]
        return [*trainers_names, *[""] * (_FIRST_PLACE - len(trainers_names)), *own]
