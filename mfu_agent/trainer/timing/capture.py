"""Records a few steps with torch.profiler when the job's owner asks, and books what that costs."""

from __future__ import annotations

import os
import sys
from _thread import _local, get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from mfu_agent.channel.messages import CaptureState
from mfu_agent.limits import PROFILE_PHASE
from mfu_agent.safety.guard import contained
from mfu_agent.safety.interruptions import pass_on_interruption
from mfu_agent.trainer.timing.phases import PhaseClock

if TYPE_CHECKING:
    from mfu_agent.torch_access.profiler import Recording

_STEPS = 4  # The first bears the cost of starting the profiler, and is not judged.
_TOO_SHORT = "No whole step was recorded before {}: try another step."


class _AtThreadEnd:
    """In a thread's own storage, it is freed as that thread ends."""

    def __init__(self, listener: Callable[[], None]) -> None:
        self._listener = listener

    def __del__(self) -> None:
        self._listener()


class Capture:
    def __init__(self, phases: PhaseClock, publish: Callable[[], None]) -> None:
        """`publish` shows the agent the phases and the `state`."""
        self.phases, self._publish = phases, publish
        self.state = CaptureState()
        self.is_wanted = False  # From a request until its recording has stopped.
        self.slowed_steps = range(0)  # The one after the last waits for the trace's writing.
        self._request = self._first_step = self._last_step = self._thread = 0
        self._recording: Recording | None = None
        self._phase_name = PROFILE_PHASE
        self._unbooked_seconds = self._cost_seconds = 0.0

    def ask(self, first_step: int) -> None:
        if first_step not in (0, self._request) and self._recording is None:
            self._request, self.is_wanted = first_step, True

    def see_step(self, number: int) -> None:
        """The step with that number has just ended."""
        if self._recording is not None:
            self._last_step, self.slowed_steps = number, range(self._first_step, number + 2)
            self._recording.mark(f"ProfilerStep#{number}")
            if number + 1 - self._first_step >= _STEPS:
                self.stop()
        elif number + 1 >= self._request:
            self._start(number + 1)

    def take_out_cost(self, dt: float, usual_dt: float) -> float:
        """What a slowed step took beyond the one before it is a phase. Returns what is left."""
        kept = min(dt, usual_dt or dt)
        # A loop's own `dt` may leave out the time that starting and stopping took.
        seconds, self._unbooked_seconds = max(dt - kept, self._unbooked_seconds), 0.0
        self.phases.add(self._phase_name, seconds)
        self._cost_seconds += seconds
        self._publish()
        return kept

    def stop(self, reason: str = "the loop ended") -> None:
        """A process that exits while the profiler is on dies of SIGSEGV."""
        recording = self._recording
        if recording is None or get_ident() != self._thread:
            return
        self._recording, path = None, None
        steps = self._last_step + 1 - self._first_step
        with self._ending_on_error(), self._pausing():
            try:
                if steps:
                    import tempfile

                    path = os.path.join(tempfile.mkdtemp(prefix="mfu-agent-"), "trace.json")
            finally:
                recording.stop(path)
        if self.is_wanted:
            cost_seconds = self._cost_seconds + self._unbooked_seconds
            written = CaptureState(0, self._first_step, steps, path or "", "", cost_seconds)
            self._end(written if path else CaptureState(problem=_TOO_SHORT.format(reason)))

    def _start(self, first_step: int) -> None:
        import threading

        from mfu_agent.torch_access import profiler

        with self._ending_on_error():
            uses_gpu = bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
            if problem := profiler.find_obstacle(uses_gpu):
                return self._end(CaptureState(problem=problem))
            global _latest
            _latest, self._thread, self._cost_seconds = self, get_ident(), 0.0
            if get_ident() != threading.main_thread().ident:  # That one has the exit hook.
                _thread_storage.guard = _AtThreadEnd(_stop_latest)
            self._first_step, self._last_step = first_step, first_step - 1
            self.slowed_steps = range(first_step, first_step + 1)
            with self._pausing():
                self._recording = profiler.Recording(uses_gpu, self._give_way)

    def _give_way(self, *_: object, **__: object) -> None:
        with contained("stopping the profiler"):
            self.stop("the job started a profiler of its own")

    def _end(self, state: CaptureState) -> None:
        self.state, self.is_wanted = state._replace(request=self._request), False
        self._publish()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(CaptureState(problem=f"torch.profiler failed: {error!s:.200}"))
            pass_on_interruption(error)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """Writing a large trace takes many seconds, which are no stall."""
        self.phases.enter(PROFILE_PHASE, monotonic())
        self._publish()
        try:
            yield
        finally:
            if span := self.phases.leave(monotonic()):
                self._phase_name = span.name
                self._unbooked_seconds += span.host_seconds
            self._publish()


def _stop_latest(reason: str = "the loop ended") -> None:
    if _latest is not None:
        with contained("stopping the profiler"):
            _latest.stop(reason)


_latest: Capture | None = None
_thread_storage = _local()
# A loader's worker would be profiled for all its life, and its memory would grow.
os.register_at_fork(before=lambda: _stop_latest("the job forked, as a loader does at each epoch"))
