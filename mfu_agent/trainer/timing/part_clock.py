"""Splits each step into its parts, and finds the time in which the GPU idled outside the model."""

from __future__ import annotations

import struct
from _thread import get_ident
from array import array
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from mfu_agent.limits import MAX_IDLE_WINDOWS, STEP_PARTS, TIMED_PARTS_FORMAT
from mfu_agent.torch_access.cuda import GpuSpan, has_passed, mark_stream

FORWARD, BACKWARD, GRADIENT_SYNC, OPTIMIZER, OUTSIDE = range(len(STEP_PARTS))
# Stretches that get their part later: a forward pass without gradients, which ends as the model
# returns; the time after a backward pass, which goes by what follows it; and a named phase.
NO_GRADIENTS, AFTER_BACKWARD, _PHASE, _RESUMING = range(len(STEP_PARTS), len(STEP_PARTS) + 4)
_CALLS = FORWARD, NO_GRADIENTS
_MAX_MARKS = 8192  # A step with more is not timed.
_MAX_UNREAD_STEPS = 64
_LEAST_WINDOW_SECONDS = 0.003  # The agent can't place its samples of the stack more exactly.
_TIMED_PARTS = struct.Struct(TIMED_PARTS_FORMAT)

# The part that begins, the host's time, a CUDA event, and whether the GPU had by then reached the
# mark before this one. If it had not, it was never without work between the two.
_Mark = tuple[int, float, Any, bool]


class PartClock:
    """Only the training thread calls its methods, or autograd's while that one waits for it."""

    def __init__(self) -> None:
        self.thread = get_ident()
        self.device: int | None = None
        self.uses_gpu = False
        self.part = OUTSIDE
        self.exchanges_after_backward = False  # No wrapper exchanges gradients during the pass.
        self.pipeline_stage: int | None = None
        self.misses_forward = False  # The latest backward pass followed no call of the model.
        self._timed: list[tuple[float, ...]] = []  # Each has the fields of a TimedParts.
        self._windows: deque[float] = deque(maxlen=2 * MAX_IDLE_WINDOWS)
        self._marks: deque[_Mark] = deque([(OUTSIDE, monotonic(), None, True)], _MAX_MARKS)
        self._part_before_phase = OUTSIDE
        self._previous_step_ended_at = 0.0
        # Steps whose events the GPU has yet to reach: the last number, the count, `dt`, the spans.
        self._unread: deque[tuple[int, int, float, list[Any]]] = deque(maxlen=_MAX_UNREAD_STEPS)

    def enter(self, part: int) -> None:
        if part == self.part or self.part == _PHASE:
            return
        mark = self._mark_gpu(part) if self.uses_gpu else (part, monotonic(), None, True)
        self.part = part
        self._marks.append(mark)

    def follow_phases(self, is_in_phase: bool) -> None:
        if is_in_phase and self.part != _PHASE:
            self._part_before_phase = self.part
            self.enter(_PHASE)
        elif not is_in_phase and self.part == _PHASE:
            self.part = _RESUMING
            self.enter(self._part_before_phase)

    def skip_step(self, ended_at: float) -> None:
        """For a step that is not like the others."""
        marks = self._marks
        while len(marks) > 1 and marks[1][1] <= ended_at:
            marks.popleft()
        self._previous_step_ended_at = ended_at

    def settle(
        self,
        number: int,
        steps: int,
        began_at: float,
        ended_at: float,
        dt: float,
        waits: Sequence[tuple[float, float]],
    ) -> tuple[float, float]:
        """Takes the stretches that ended in these steps, or in the gap before the first.

        Returns the seconds for which the GPU waited for the host's own code, inside steps and
        between them. `waits` has, in order, the end and length of each wait with another cause.
        """
        marks, seconds, on_gpu = self._marks, [0.0] * OUTSIDE, []
        if len(marks) == _MAX_MARKS:
            self.skip_step(ended_at)
        idle: list[tuple[float, float, float]] = []
        forwards = backwards = 0
        while len(marks) > 1 and marks[1][1] <= ended_at:
            part, start, start_event, _ = marks.popleft()
            following, end, end_event, has_caught_up = marks[0]
            if part == BACKWARD:
                backwards += 1
            elif part in _CALLS:
                part, forwards = FORWARD, forwards + 1
            elif part > OUTSIDE or (part == OUTSIDE and following == BACKWARD):
                part = self._resolve(part, following, has_forward=forwards > 0)
            if part < OUTSIDE and end >= began_at:
                if end_event is None:
                    seconds[part] += end - start
                else:
                    on_gpu.append((part, end - start, GpuSpan(start_event, end_event)))
            elif part == OUTSIDE and has_caught_up and not self.pipeline_stage:
                length = end - start
                if end_event is not None:
                    length = _idle_seconds(length, start_event, end_event)
                idle.append((start, end, length))
        previous_end, self._previous_step_ended_at = self._previous_step_ended_at, ended_at
        self.misses_forward = not forwards if backwards else self.misses_forward
        # Most steps must have both passes, and a `dt` that holds no backward one is not a step's.
        is_timed = min(forwards, backwards) > steps / 2 and bool(on_gpu or seconds[BACKWARD])
        if is_timed and not on_gpu:
            self._timed.append((number, steps, dt, *seconds))
        elif is_timed:
            self._unread.append((number, steps, dt, on_gpu))
        return self._charge(idle, waits, previous_end, began_at) if is_timed else (0.0, 0.0)

    def take_packed(self) -> tuple[bytes, bytes]:
        """The parts and the idle windows since the last call, as a step's record carries them."""
        if self._unread:
            self._read_passed_steps()
        parts = windows = b""
        if self._timed:
            (numbers, *amounts), self._timed = zip(*self._timed, strict=True), []
            parts = _TIMED_PARTS.pack(numbers[-1], *map(sum, amounts))
        if self._windows:
            windows = array("d", self._windows).tobytes()
            self._windows.clear()
        return parts, windows

    def _mark_gpu(self, part: int) -> _Mark:
        earlier = self._marks[-1][2] if self.part in (OUTSIDE, AFTER_BACKWARD) else None
        has_caught_up = not earlier or has_passed(earlier)
        event = mark_stream(self.device)
        return part, monotonic(), event, has_caught_up

    def _resolve(self, part: int, following: int, has_forward: bool) -> int:
        if part == _PHASE:
            return _PHASE
        if following == BACKWARD:
            return FORWARD
        if part == AFTER_BACKWARD and following == OPTIMIZER and self.exchanges_after_backward:
            return GRADIENT_SYNC
        # Between its passes, a pipeline's stage waits for its neighbours.
        is_between_passes = self.pipeline_stage is not None and part == AFTER_BACKWARD
        return BACKWARD if is_between_passes and has_forward else OUTSIDE

    def _read_passed_steps(self) -> None:
        """A host that runs ahead of its GPU reads a step's parts some steps later."""
        unread = self._unread
        while unread:
            number, steps, dt, spans = unread[0]
            *_, last_span = spans[-1]
            if not last_span.has_ended():
                return
            unread.popleft()
            if all(span.has_ended() for _, _, span in spans):  # They may be on several streams.
                seconds = [0.0] * OUTSIDE
                for part, host_seconds, span in spans:
                    seconds[part] += span.seconds(host_seconds)
                self._timed.append((number, steps, dt, *seconds))

    def _charge(
        self,
        idle: list[tuple[float, float, float]],
        waits: Sequence[tuple[float, float]],
        gap_began_at: float,
        gap_ended_at: float,
    ) -> tuple[float, float]:
        """The GPU finishes what is queued first, so it idles at the end of a stretch."""
        in_step, in_gap, place = 0.0, 0.0, 0
        for start, end, seconds in idle:
            own = seconds
            while place < len(waits) and waits[place][0] <= end:
                wait_end, waited = waits[place]
                own -= waited if wait_end > start else 0.0
                place += 1
            if own <= 0.0:
                continue
            if own > _LEAST_WINDOW_SECONDS:
                self._windows += end - seconds, end
            in_step += own
            if end - seconds < gap_ended_at:
                overlap = min(end, gap_ended_at) - max(end - seconds, gap_began_at)
                between = own * max(overlap, 0.0) / seconds
                in_step, in_gap = in_step - between, in_gap + between
        return in_step, in_gap


def _idle_seconds(host_seconds: float, start_event: Any, end_event: Any) -> float:
    """The host's time in `loss.item()` is no part of it: the GPU has not reached the start then."""
    span = GpuSpan(start_event, end_event)
    if start_event is None or not span.has_ended():
        return 0.0
    return min(span.seconds(host_seconds), host_seconds)
