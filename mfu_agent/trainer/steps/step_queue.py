"""Takes one rank's steps and phases in order, each once its values have come from the GPU."""

from __future__ import annotations

from _thread import RLock, get_ident
from collections.abc import Callable
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NamedTuple

from mfu_agent.channel.messages import Ending, Trial
from mfu_agent.safety.guard import contained, swallow, warn_once
from mfu_agent.torch_access.cuda import mark_stream
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import PackedSums
from mfu_agent.trainer.job.placement import find_placement, release_warnings
from mfu_agent.trainer.link.agent_link import AgentLink, departing_links, reap_departed_agents
from mfu_agent.trainer.steps import values
from mfu_agent.trainer.steps.inspector import JobInspector
from mfu_agent.trainer.steps.sources import OWN_CALLS, Source
from mfu_agent.trainer.steps.totals import RunningTotals
from mfu_agent.trainer.steps.values import BadValueError
from mfu_agent.trainer.timing.phases import PhaseSpan
from mfu_agent.trainer.work.chooser import FlopsChooser
from mfu_agent.trainer.work.repeats import UNCOUNTED

if TYPE_CHECKING:
    from mfu_agent.trainer.work.watching.watched_step import Documents, StepReading

INSPECTION_SECONDS = 3.0
_REAPING_SECONDS = 0.2  # Inspections are this close while an earlier run's agent is leaving.
_COPY_WAIT_SECONDS = 0.4  # The part of the wait at exit that copies from the GPU may take.
_MAX_WAITING = 1024
_UNWATCHED: tuple[None, Documents] = None, {}  # In place of a StepReading.


class _WaitingStep(NamedTuple):
    """A step whose values may still be on their way from the GPU."""

    values: list[Any]  # `tokens`, `dt`, `seq_lens` and `flops`.
    squared_lengths: float | None
    started_at: float
    ended_at: float
    reading: StepReading | None


class StepQueue:
    """Its methods may raise, so the caller guards them."""

    def __init__(
        self,
        inspector: JobInspector,
        source: Source | None,
        before_agent: Callable[[], None],
        trial: Trial,
    ) -> None:
        self._before_agent = before_agent
        self.destination = inspector.options.destination
        self._lock = RLock()
        self._totals = RunningTotals()
        self._waiting: list[_WaitingStep | PhaseSpan] = []  # In the order that they happened.
        self._clock_started_at: float | None = None  # For a step that comes without a `dt`.
        self._phase_seconds_at_start = self._latest_dt = 0.0
        # The first step of a source that the user's own call may yet displace. It is held back.
        self._first_step: _WaitingStep | None = None
        self._phase_seconds_after_cell: float | None = None  # If a cell ended the last loop.
        self._training_thread: int | None = None
        self.inspector, self._source, self._inspection_due = inspector, source, 0.0
        self.work: FlopsChooser = inspector.work
        self._workload = inspector.inspect(find_placement().world_size, None)
        self.link = AgentLink(inspector, self._workload, trial)
        self._is_idle = True  # No step has been reported yet, or the loop has finished.
        self.set_source(source)

    def add(
        self,
        tokens: Any,
        dt: Any,
        seq_lens: Any,
        flops: Any,
        squared_lengths: float | None,
        called_at: float,
        reading: StepReading | None = None,
    ) -> None:
        """`dt` ends at `called_at`. `reading` is given for a step that has been ended already."""
        with self._lock:
            if self.link.ending:
                return
            now, is_first = monotonic(), self._is_idle and not self.has_steps()
            if self._is_idle:
                self._begin_steps(now - dt if type(dt) is float else now)
            if self._first_step:
                self.confirm_first_step()
            phases = self.link.phases
            self.link.timers.parts.end_step()
            if phases.current:
                phases.disown()
                self.link.timers.parts.clock.follow_phases(False)
                self.link.publish_status()
            started_at, self._clock_started_at = self._clock_started_at, now
            work = self.work
            reading = reading or work.end_step(called_at, dt)
            if started_at is None:
                started_at, self._phase_seconds_at_start = now, phases.total_seconds
                if dt is None:
                    return
            if tokens is None and (work.counter or self._source):
                tokens = work.size_of(reading)
            if is_first and self._source and self._source.precedence < OWN_CALLS:
                self._first_step = _WaitingStep([tokens, dt], None, started_at, now, reading)
                self._totals.is_holding = True
            outline, documents = reading or _UNWATCHED
            is_ready = outline is None or outline.has_arrived(documents)
            if is_ready and not self._waiting and values.are_ready(tokens, dt, seq_lens, flops):
                self._write(tokens, dt, seq_lens, flops, squared_lengths, started_at, now, reading)
            else:
                given = [tokens, dt, seq_lens, flops]
                self._enqueue(_WaitingStep(given, squared_lengths, started_at, now, reading))
            if self.link.capture.is_wanted:
                with contained("profiling steps"):
                    work.cancel_observation()
                    self.link.capture.see_step(self._totals.steps + self._count_waiting_steps())
            work.begin_step()

    def confirm_first_step(self) -> None:
        """The next step has begun, and the user has not reported the first."""
        if self._first_step:
            self._first_step = None
            self._totals.release(self.link)

    def take_over(self, tokens: Any, dt: Any, seq_lens: Any, flops: Any, called_at: float) -> None:
        """Takes the user's first call, which stands for the steps that the source has seen."""
        with self._lock:
            first, self._first_step = self._first_step, None
            reading = first.reading if first else self.work.end_step(called_at, dt)
            if first:
                self._waiting = [one for one in self._waiting if isinstance(one, PhaseSpan)]
                self._totals = RunningTotals()
                dt = first.values[1] or first.ended_at - first.started_at if dt is None else dt
            elif self.has_steps():
                dt = None  # They have been counted, so this call only starts the clock.
            self.inspector.found_model = WeakModules(self._source and self._source.find_model())
            self.set_source(None)
            self.add(tokens, dt, seq_lens, flops, None, called_at, reading)

    def compare_replica(self, batch: PackedSums, own: PackedSums) -> None:
        """Notes this replica's part of the global batch that is about to be reported."""
        with self._lock:
            replicas = self.link.placement.world_size // self._workload.layout.model_parallel_size
            whole, part = (
                self.work.rule.count_step(sums.tokens, None, sums.squared_lengths, None)
                for sums in (batch, own)
            )
            if whole and part:
                self._totals.replica_excess_flops += sum(part) * replicas - sum(whole)

    def start_agent(self) -> None:
        with self._lock:
            # `init` may have run before torch.distributed's, or in a process that is no rank.
            if not self._totals.steps and find_placement() != self.link.placement:
                self.link = self.link.replace(self.inspector, self._workload)
            self._before_agent()
            self.link.share_secret()
            self.link.publish_status()
            self.link.agent.keep_alive()

    def finish_loop(self, is_cell: bool) -> None:
        """The loop has returned, so the lack of steps is no stall. A later step resumes the run."""
        with self._lock:
            self.work.cancel_observation()
            self.link.capture.stop()
            if self._source is not None:  # What has run since the last step is no part of the next.
                self.work.end_step(monotonic(), None)
            self.confirm_first_step()
            self._write_arrived()
            if not is_cell:  # The next cell may go on with the same loop.
                self.link.timers.parts.release_models()
            if self.link.finished_at is None:
                self._is_idle, self._clock_started_at = True, None
                self.link.finished_at = monotonic()
                self._phase_seconds_after_cell = self.link.phases.total_seconds if is_cell else None
                self.link.publish_status()
                self.link.agent.wake()

    def has_steps(self) -> bool:
        return bool(self._totals.steps) or self._count_waiting_steps() > 0

    def inspect_soon(self) -> None:
        self._inspection_due = 0.0

    def follow_job(self) -> None:
        self.inspect_soon()
        self.inspector.watch(find_placement().world_size, self._source)

    def replace_inspector(self, inspector: JobInspector) -> None:
        with self._lock:
            self.inspector.close()
            # The old rule stands until an inspection succeeds.
            inspector.work.rule, inspector.work.token_scale = self.work.rule, self.work.token_scale
            self.inspector, self.work = inspector, inspector.work
            self.follow_job()

    def set_source(self, source: Source | None) -> None:
        with self._lock:
            self._source = source
            self.follow_job()
            self._clock_started_at = monotonic() if source else None
            self._phase_seconds_at_start = self.link.phases.total_seconds
            # An integration names all pauses. Nobody names those that follow it, as a last save.
            self.link.names_phases = source is not None
            self.link.finished_at = None
            self.link.publish_status()

    def enter_phase(self, name: Any) -> bool:
        """False for another thread's work, such as a background save: steps go on beside it."""
        with self._lock:
            if self._training_thread not in (None, get_ident()):
                return False
            self.link.names_phases = True
            self.work.pause()
            self._close_span(self.link.phases.enter(name, monotonic(), self._mark_gpu()))
            return True

    def leave_phase(self) -> None:
        with self._lock:
            self.work.resume()
            self._close_span(self.link.phases.leave(monotonic(), self._mark_gpu()))

    def close(self, ending: Ending, wait: bool) -> None:
        """The inspector stays open, for the next run may go on with it."""
        began = monotonic()
        with self._lock:
            try:
                self.confirm_first_step()
                self._write_arrived()
                while wait and self._waiting and monotonic() < began + _COPY_WAIT_SECONDS:
                    sleep(0.005)
                    self._write_arrived()
            finally:
                self.link.dropped_steps += self._count_waiting_steps()
                self.link.end(ending)

    def _begin_steps(self, began_at: float) -> None:
        phases, finished_at = self.link.phases, self.link.finished_at
        if self._phase_seconds_after_cell is not None and finished_at and self.has_steps():
            named = phases.total_seconds - self._phase_seconds_after_cell
            phases.enter("between_cells", min(finished_at + named, began_at))
            if span := phases.leave(began_at):
                phases.add(span.name, span.host_seconds)
        self._is_idle, self.link.finished_at = False, None
        with contained("starting the agent"):
            self.start_agent()

    def _mark_gpu(self) -> Any:
        """A phase's time begins only once the GPU is free, and lasts until it is free again."""
        if len(self._waiting) < _MAX_WAITING:
            with contained("marking a phase on the GPU"):
                return mark_stream(self.link.cuda.ordinal)
        return None

    def _close_span(self, span: PhaseSpan | None) -> None:
        self.link.timers.parts.clock.follow_phases(bool(self.link.phases.current))
        if span is not None and len(self._waiting) < 2 * _MAX_WAITING:
            self._waiting.append(span)
        self._write_arrived()
        self.link.publish_status()

    def _count_waiting_steps(self) -> int:
        return sum(isinstance(waiting, _WaitingStep) for waiting in self._waiting)

    def _enqueue(self, step: _WaitingStep) -> None:
        try:
            if len(self._waiting) >= _MAX_WAITING:
                raise BadValueError("pending", "its CUDA tensors never became ready")
            step.values[:] = map(values.capture, ("tokens", "dt", "seq_lens", "flops"), step.values)
            self._waiting.append(step)
        except Exception as error:
            self._drop(error, is_oldest=not self._waiting)
        self._write_arrived()

    def _write_arrived(self) -> None:
        while self._waiting:
            first = self._waiting.pop(0)  # One that fails must not hold up those behind it.
            if isinstance(first, PhaseSpan):
                seconds = first.host_seconds
                with contained("timing a phase on the GPU"):
                    if not first.on_gpu.has_ended():
                        return self._waiting.insert(0, first)
                    seconds = first.on_gpu.seconds(seconds)
                self.link.phases.add(first.name, seconds, first.host_seconds)
                continue
            try:
                outline, documents = first.reading or _UNWATCHED
                is_ready = outline is None or outline.has_arrived(documents)
                if not (is_ready and values.has_arrived(first.values)):
                    return self._waiting.insert(0, first)
                tokens, dt, lengths, flops = values.read_step(*first.values)
            except Exception as error:
                self._drop(error, is_oldest=True)
            else:
                squares, start, end = first.squared_lengths, first.started_at, first.ended_at
                self._write(tokens, dt, lengths, flops, squares, start, end, first.reading)

    def _write(
        self,
        tokens: float,
        dt: float | None,
        lengths: list[int] | None,
        flops: float | None,
        squares: float | None,
        start: float,
        end: float,
        reading: StepReading | None,
    ) -> None:
        """Every step takes this path, and is written whatever fails on it."""
        link, work = self.link, self.work
        phase_seconds = link.phases.total_seconds
        is_given = dt is not None
        if dt is None:
            dt = end - start - (phase_seconds - self._phase_seconds_at_start)
            dt = dt if dt > 0.0 else 1e-9
        else:
            start = end - dt
        if link.phases.queued:
            # A `dt` that is given may be timed on the GPU, and lack that work.
            dt -= link.phases.claim(dt - (self._latest_dt or dt), is_last_chance=is_given)
        outline, _ = reading or _UNWATCHED
        is_slowed, number = outline is not None and outline.is_slowed, self._totals.steps + 1
        if number in link.capture.slowed_steps:
            dt, is_slowed = link.capture.take_out_cost(dt, self._latest_dt), True
        self._phase_seconds_at_start, self._latest_dt = link.phases.total_seconds, dt
        try:
            if work.reread_if_frozen() or end >= self._inspection_due:
                with contained("reading the job's set-up"):
                    self._inspect(tokens)
        finally:  # A signal handler's exception passes through, and must not cost the step.
            count = UNCOUNTED
            try:
                count = work.count(tokens, dt, lengths, squares, flops, reading)
                if work.has_changed:
                    self._publish_setup()
            except Exception as error:
                swallow(error, "counting a step's FLOPs")
            try:
                link.timers.settle(number, start, end, dt, is_slowed)
            except Exception as error:
                swallow(error, "adding up a step's waits")
            self._totals.add_step(link, tokens * work.token_scale, dt, count, end, is_slowed)

    def _publish_setup(self) -> None:
        with contained("describing the job to the agent"):
            workload = self.work.describe(self._workload)
            self.link.publish_setup(self.inspector, workload, has_stepped=True)

    def _drop(self, error: Exception, is_oldest: bool) -> None:
        if is_oldest:  # The phases so far were this step's, and are not the next one's.
            self._phase_seconds_at_start = self.link.phases.total_seconds
        if isinstance(error, BadValueError):
            key, message = error.args
            warn_once(key, f"report_step dropped a step: {message}. More like it are only counted.")
        else:
            swallow(error, "reading a step's values")
        self.link.dropped_steps += 1
        self.link.publish_status()

    def _inspect(self, tokens: float) -> None:
        inspector, self._training_thread = self.inspector, get_ident()
        self._inspection_due = monotonic() + (
            _REAPING_SECONDS if departing_links else INSPECTION_SECONDS
        )
        with contained("updating the agent"):
            self.start_agent()
            self.link.capture.ask(self.link.channel.capture_request.read().first_step)
            release_warnings()
            reap_departed_agents()
        world_size = self.link.placement.world_size
        self._workload = inspector.inspect(world_size, tokens, self._source)
        if inspector.is_unsettled:
            self.inspect_soon()
        self._publish_setup()
        with contained("timing a module"):
            if timing := inspector.take_timing():
                self.link.add_timing(timing.seconds / timing.work)
        self.link.publish_status()
