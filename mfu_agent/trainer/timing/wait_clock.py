"""Adds up the training thread's waits, as far as they left the GPU with nothing to do."""

from __future__ import annotations

import struct
from _thread import get_ident
from collections import deque
from time import monotonic
from typing import Any

from mfu_agent.limits import WAIT_CAUSES, WAIT_PLACES
from mfu_agent.torch_access.cuda import GpuSpan, has_passed, mark_stream
from mfu_agent.torch_access.targets import count_workers
from mfu_agent.trainer.timing.phases import PhaseClock

INPUT, GC, COMPILE, _HOST = range(len(WAIT_CAUSES))
_IN_STEP, _IN_GAP, _IN_PHASE = range(len(WAIT_PLACES))
_PLACES = len(WAIT_PLACES)
_COUNT = len(WAIT_CAUSES) * _PLACES
_TOTALS = struct.Struct(f"={_COUNT}d")
_MAX_WAITS = 8192  # Between two steps. Older ones are forgotten.
# Waits for input are kept back until together they reach this much, so that a loop with a quick
# loader has nothing to add up at most steps.
_LEAST_STEP_RATIO, _LEAST_SECONDS = 0.01, 0.002


class LoaderNotes:
    """What the loop's loader is like, and whether its waits come as its epochs begin."""

    def __init__(self) -> None:
        self.latest_id = 0  # Of the loader or the iterator that was last given to `see`.
        self.workers: int | None = None
        self.has_persistent_workers = False
        self.calls = 2  # In this epoch. The first may have begun before this was attached.
        self._at_start, self._later = [0.0, 0.0], [0.0, 0.0]  # In the last epoch and in this one.

    def see(self, called: Any, is_timed: bool) -> None:
        """Reads a loader or its iterator. A timed call of a loader begins an epoch."""
        has_persistent_workers = vars(called).get("persistent_workers")
        if has_persistent_workers is None:
            self.latest_id, workers = id(called), count_workers(called)
            self.workers = self.workers if workers is None else workers
        elif is_timed:
            self.has_persistent_workers, self.calls = bool(has_persistent_workers), 0
            self._at_start, self._later = [self._at_start[1], 0.0], [self._later[1], 0.0]
            self.latest_id = 0

    def add(self, seconds: float) -> None:
        """An epoch's first two calls make its iterator, and take its first batch."""
        (self._at_start if self.calls <= 2 else self._later)[1] += seconds

    @property
    def waits_at_start(self) -> bool:
        return sum(self._at_start) > sum(self._later)


class WaitClock:
    """Only the training thread's waits count, so only that thread calls these methods."""

    def __init__(self, phases: PhaseClock) -> None:
        self.phases = phases
        self.thread = get_ident()
        self.device: int | None = None
        self.uses_gpu = False
        self.open_cause: int | None = None
        self.loader = LoaderNotes()
        self.input_phase = ""  # The loop's own name for its wait for input.
        # Each is (cause, start, end, phase, the cause that it interrupted, marks, thread). A wait
        # that began with work queued has marks, and the GPU was idle only between them.
        self.ended: deque[tuple[Any, ...]] = deque(maxlen=_MAX_WAITS)
        self.collection_marks: dict[float, GpuSpan | None] = {}  # By the collection's start.
        self._seconds = [0.0] * _COUNT
        self._began_at = self._kept_seconds = self._least_seconds = 0.0
        self._start_event: Any = None

    def begin(self, cause: int, args: tuple[Any, ...] = ()) -> bool:
        """False if this wait is another thread's, or part of a wait that is being timed."""
        is_timed = self.open_cause is None and get_ident() == self.thread
        if cause == INPUT and self.phases.current in ("", self.input_phase):
            if id(args[0]) != self.loader.latest_id:
                self.loader.see(args[0], is_timed)
            if is_timed:
                self.loader.calls += 1
        if not is_timed:
            return False
        self._start_event = mark_stream(self.device, only_if_busy=True) if self.uses_gpu else None
        self._began_at, self.open_cause = monotonic(), cause
        return True

    def end(self) -> None:
        cause, self.open_cause, marks = self.open_cause, None, None
        now, start_event = monotonic(), self._start_event
        if start_event is not None:
            if not has_passed(start_event):
                return  # The GPU is still at work, so the wait was free.
            marks = GpuSpan(start_event, mark_stream(self.device))
        began_at, phase = self._began_at, self.phases.current
        if cause == INPUT and phase in ("", self.input_phase):
            self.loader.add(now - began_at)
        if cause == INPUT and marks is None and now - began_at < self._least_seconds:
            self._kept_seconds += now - began_at
            if self._kept_seconds < self._least_seconds:
                return
            began_at, self._kept_seconds = now - self._kept_seconds, 0.0
        self.ended.append((cause, began_at, now, phase, None, marks, self.thread))

    def settle(
        self, step_began_at: float, step_ended_at: float, steps: int, step_seconds: float
    ) -> list[Any]:
        """Adds the waits that have ended to the totals, as step number `steps` ends.

        The two times may span several steps. Returns the end and the length of each wait.
        """
        least = _LEAST_STEP_RATIO * step_seconds
        self._least_seconds = least if least < _LEAST_SECONDS else _LEAST_SECONDS
        ended, totals = self.ended, [*self._seconds]
        was_interrupted, counted = False, []
        # A step whose values came late from the GPU is written after later waits have ended.
        while ended and ended[0][2] <= step_ended_at:
            cause, start, end, phase, interrupted, marks, thread = ended.popleft()
            if thread != self.thread or interrupted == COMPILE:
                continue
            # Waits in a phase that most steps lack, such as an evaluation, are that phase's.
            if phase and self.phases.entries[phase] * 2 <= max(steps, 2):
                continue
            seconds = end - start
            if cause == GC and self.uses_gpu:
                if start not in self.collection_marks:
                    continue  # Nothing tells whether the GPU had work during this one.
                marks = self.collection_marks.pop(start)
            if marks is not None:
                if marks.end is None or not marks.has_ended():
                    continue  # Earlier work still runs, so the GPU never waited.
                seconds = min(marks.seconds(seconds), seconds)
            place, in_step = _IN_GAP, end - step_began_at
            if phase:
                self.input_phase = phase if cause == INPUT else self.input_phase
                place, in_step = _IN_PHASE, 0.0
            # With cold caches, `min` and `max` would take several microseconds each.
            in_step = seconds if in_step > seconds else in_step if in_step > 0.0 else 0.0
            totals[cause * _PLACES + _IN_STEP] += in_step
            totals[cause * _PLACES + place] += seconds - in_step
            if interrupted is not None:
                totals[interrupted * _PLACES + _IN_STEP] -= in_step
                totals[interrupted * _PLACES + place] -= seconds - in_step
                was_interrupted = True
            else:
                counted.append((end, seconds))
        if self.collection_marks and not self.ended:
            self.collection_marks.clear()
        # The wait that was interrupted may have been free, and a total never falls.
        self._seconds = list(map(max, totals, self._seconds)) if was_interrupted else totals
        return counted

    def add_host_code(self, in_step: float, in_gap: float) -> None:
        """The seconds for which the GPU waited for code that is none of the other causes."""
        totals = self._seconds
        totals[_HOST * _PLACES + _IN_STEP] += in_step
        totals[_HOST * _PLACES + _IN_GAP] += in_gap

    def pack(self) -> bytes:
        """The totals, as each step's record carries them."""
        return _TOTALS.pack(*self._seconds)
