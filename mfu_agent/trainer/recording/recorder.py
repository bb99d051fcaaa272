"""Keeps one rank's running totals, and writes them to the channel at each step."""

from __future__ import annotations

import _thread
from time import monotonic, sleep

from mfu_agent.channel.memory import RECORD, RING_SLOTS, add_plain_steps
from mfu_agent.trainer.guard import swallow, untraced, warn_once
from mfu_agent.trainer.inspection.placement import find_placement
from mfu_agent.trainer.inspection.flops_rule import Plan
from mfu_agent.trainer.recording import values
from mfu_agent.trainer.recording.agent_link import Session
from mfu_agent.trainer.recording.values import MAX_FLOPS, MAX_SECONDS, MAX_TOKENS, BadValueError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.trainer.inspection.inspector import Survey

SURVEY_SECONDS = 3.0
EXIT_WAIT_SECONDS = 1.9
_MAX_PENDING = 1024
_pack_into, _RECORD_BYTES = RECORD.pack_into, RECORD.size


class Reporter:
    """Its methods may raise: the API's guard is the caller's."""

    def __init__(self, options: dict[str, Any], survey: Survey) -> None:
        self.lock: Any = _thread.RLock()  # type: ignore[attr-defined,unused-ignore]
        self.session: Session
        self._steps = 0
        self._basis, self._basis_crc = b"", 0
        self._plain_tokens, self._plain_seconds = 0, 0.0
        self._last_call = 0.0  # Zero before the first.
        self._phase_seconds_then = 0.0
        self._pending: list[tuple[Any, ...]] = []  # Steps that wait for a CUDA copy, in order.
        self._source: str | None = None  # The integration that reports in the user's place.
        self._scope: str | None = None
        self._thread: int | None = None
        self._survey_due = 0.0
        self._fast_until = 0.0  # Until then, `step` has nothing to do but add.
        self._options, self._survey = options, survey
        self._plan = self._make_plan(None, find_placement()[1])
        self._open_session()

    def configure(self, options: dict[str, Any], survey: Survey) -> None:
        with self.lock:
            self._survey.close()
            self._options, self._survey = options, survey
            self._survey_due = self._fast_until = 0.0

    def step(self, tokens: Any, dt: Any) -> None:
        """The user's plain `report_step(tokens, dt)`. Each operation here shows in benchmarks."""
        lock = self.lock
        lock.acquire()  # Half the cost of `with`.
        try:
            now = monotonic()
            seconds = now - self._last_call if dt is None else dt
            if (
                now < self._fast_until
                and type(seconds) is float
                and type(tokens) is int
                and 0.0 < seconds < 1e7
                and 0 <= tokens < 1_000_000_000
            ):
                self._last_call = now
                self._steps = steps = self._steps + 1
                self._plain_tokens = tokens = self._plain_tokens + tokens
                self._plain_seconds = seconds = self._plain_seconds + seconds
                check = hash((steps, tokens, seconds, now, self._basis_crc))
                offset = steps % RING_SLOTS * _RECORD_BYTES
                _pack_into(self._ring, offset, steps, tokens, seconds, now, self._basis, check)
            else:
                untraced(Reporter.full_step)(self, tokens, dt)
        finally:
            lock.release()

    def full_step(
        self,
        tokens: Any,
        dt: Any = None,
        seq_lens: Any = None,
        flops: Any = None,
        *,
        squared_lengths: float | None = None,
        source: str | None = None,
    ) -> None:
        """Any step. It is ignored unless `source` holds the claim (None: the user's own call).

        `squared_lengths`, the sum of the squares of the documents' lengths, stands in for
        `seq_lens` where an integration sees only that.
        """
        with self.lock:
            if source != self._source:
                return
            now, phases = monotonic(), self.session.phases
            self._fast_until = 0.0
            if phases.current:
                phases.disown()
                self.session.publish_status()
            last, self._last_call = self._last_call, now
            in_phases = phases.total_seconds - self._phase_seconds_then
            self._phase_seconds_then = phases.total_seconds
            if dt is None:
                if not last:
                    return
                dt = max(now - last - in_phases, 1e-9)
            given = {"tokens": tokens, "dt": dt, "seq_lens": seq_lens, "flops": flops}
            try:
                if len(self._pending) >= _MAX_PENDING:
                    raise BadValueError("pending", "its CUDA tensors never became ready")
                captured = [values.capture(name, value) for name, value in given.items()]
                self._pending.append((captured, squared_lengths, now))
            except BadValueError as error:
                self._drop(error)
            self._drain()
            if not self._pending and source is None:
                self._fast_until = self._survey_due

    def claim(self, source: str, token_scope: str, *, names_phases: bool) -> bool:
        """Lets an integration report in place of the user and of any later integration.

        It claims before its first step begins. False if another holds the claim.
        """
        with self.lock:
            if self._source is None:
                self._source, self._scope = source, token_scope
                self._survey_due = self._fast_until = 0.0
                self.session.names_phases |= names_phases
                self.session.publish_status()
            return self._source == source

    def has_steps(self) -> bool:
        return bool(self._steps or self._pending)

    def survey_soon(self) -> None:
        """The job has changed: the next step must not be counted by the old plan."""
        with self.lock:
            self._survey_due = self._fast_until = 0.0

    def start_clock(self) -> None:
        """The next step that comes without a `dt` is timed from now."""
        with self.lock:
            self._last_call, self._fast_until = monotonic(), 0.0
            self._phase_seconds_then = self.session.phases.total_seconds

    def release(self, source: str) -> None:
        with self.lock:
            if self._source == source:
                self._source = self._scope = None
                self._survey_due = 0.0
                # What follows, such as a last save and evaluation, is named by nobody.
                self.session.names_phases = False
                self.session.publish_status()

    def enter_phase(self, name: str) -> bool:
        """False for another thread's work, such as a background save: steps go on beside it."""
        with self.lock:
            if self._thread not in (None, _thread.get_ident()):
                return False
            self._fast_until = 0.0
            self._drain()
            self.session.names_phases = True
            self.session.phases.enter(name, monotonic())
            self.session.publish_status()
            return True

    def leave_phase(self) -> None:
        with self.lock:
            self._fast_until = 0.0
            self.session.phases.leave(monotonic())
            self.session.publish_status()

    def close(self, at_exit: bool, wait: bool) -> None:
        deadline = monotonic() + EXIT_WAIT_SECONDS * wait
        with self.lock:
            self._source, self._fast_until = "closed", 0.0
            try:
                self._drain()
                while self._pending and monotonic() < deadline - 1.5:
                    sleep(0.005)
                    self._drain()
                self._survey.close()
            finally:
                self.session.dropped_steps += len(self._pending)
                self.session.end(deadline, at_exit)

    def _drain(self) -> None:
        while self._pending:
            # Taken off first, so that a step that fails can't hold up those behind it.
            step = self._pending.pop(0)
            captured, squared_lengths, end = step
            if not values.has_arrived(captured):
                self._pending.insert(0, step)
                return
            try:
                self._add(captured, squared_lengths, end)
            except BadValueError as error:
                self._drop(error)

    def _add(self, captured: list[Any], squared_lengths: float | None, end: float) -> None:
        tokens = values.read_number("tokens", captured[0], MAX_TOKENS, zero_ok=True)
        dt = values.read_number("dt", captured[1], MAX_SECONDS, zero_ok=False)
        lengths = None if captured[2] is None else values.read_lengths(captured[2])
        flops = captured[3]
        if flops is not None:
            flops = values.read_number("flops", flops, MAX_FLOPS, zero_ok=True)
        if lengths is not None and (sum(lengths) > tokens or (tokens and not lengths)):
            raise BadValueError(
                "seq_lens",
                f"seq_lens adds up to {sum(lengths)} but tokens is {tokens:.0f}: pass the "
                "length of each document of the step, not offsets",
            )
        if end >= self._survey_due:
            self._look_around(tokens)
        counted = self._plan.count(tokens, lengths, squared_lengths, flops)
        linear, scores = counted or (0.0, 0.0)
        scale, rates = self._plan.scale, self._plan.rates()
        a, b, c, d, e = add_plain_steps(self._basis, self._plain_tokens, self._plain_seconds)
        c += 0.0 if counted is None else dt
        totals = (
            self._steps + 1,
            a + tokens * scale,
            b + dt,
            c,
            d + linear * scale,
            e + scores * scale,
            end,
        )
        self._basis, self._basis_crc = self.session.channel.write_step(totals, rates)
        self._steps, self._plain_tokens, self._plain_seconds = totals[0], 0, 0.0

    def _drop(self, error: BadValueError) -> None:
        name, message = error.args
        self.session.dropped_steps += 1
        self.session.publish_status()
        warn_once(name, f"report_step dropped a step: {message}. More like it are only counted.")

    def _look_around(self, tokens: float) -> None:
        self._survey_due = monotonic() + SURVEY_SECONDS
        self._thread = _thread.get_ident()
        placement = self.session.placement if self._steps else find_placement()
        self._plan = self._make_plan(tokens, placement[1])
        if self._survey.unsettled:
            self._survey_due = 0.0
        if placement != self.session.placement:  # `init` ran before torch.distributed's.
            old = self.session
            self._open_session()
            self.session.take_over(old)
        self.session.publish_plan(self._options, self._plan, has_stepped=True)
        self.session.agent.keep_alive()
        timings = self._survey.timings()
        if timings:
            self.session.add_timings(timings)
            self.session.publish_status()

    def _make_plan(self, tokens: float | None, world_size: int) -> Plan:
        try:
            return self._survey.plan(world_size, tokens, self._scope)
        except Exception as error:
            swallow(error, "reading the job's set-up")
            plan = Plan()
            plan.scale, plan.reason = 0.0, f"mfu_agent failed to read the job: {error!r:.200}"
            return plan

    def _open_session(self) -> None:
        self.session = Session(self._options, self._plan)
        self._ring = self.session.channel.memory
