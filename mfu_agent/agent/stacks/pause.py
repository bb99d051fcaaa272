"""Looks at the trainer from outside while its step is overdue, and at no other time."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

from mfu_agent.agent.host.background import Background
from mfu_agent.agent.host.usage import FamilyUsage, read_family
from mfu_agent.agent.stacks import flight_recorder, frames, progress, py_spy
from mfu_agent.channel.messages import RankSetup, StepTotals, TrainerStatus
from mfu_agent.settings.table import STACKS
from mfu_agent.wire import pb

_OVERDUE_SECONDS, _OVERDUE_STEPS = 5.0, 3
_EXPECTED_PAUSE_SECONDS = 30.0  # Start-up and named phases are left alone for this long.
_WATCH_SECONDS = 20.0  # No work for this long, or a third of a pause, stands for the whole pause.
# Looks begin within this share of the collectives' time-out, unless that is within a usual step.
_OVERDUE_TIMEOUT_RATIO = 0.25
# torch logs a line for each dump, so one is asked for only when a stall is near: after 45 s in a
# pause that is news, else after half of the time-out. Near its end, the watchdog's dump is due.
_DUMP_SECONDS, _DUMP_TIMEOUT_RATIO, _LAST_DUMP_TIMEOUT_RATIO = 45.0, 0.5, 0.8
_STILL_SECONDS = 15.0
_BURST_SECONDS, _BURST_RATE = 2, 100
_TRIES = 3
_WORKERS_PER_LOOK = 4


def seconds_between_looks(paused_seconds: float) -> float:
    """Looks are frequent until a stall is due, and seldom in a long pause."""
    return min(max(paused_seconds / 3, 2.0), 10.0 if paused_seconds < 120 else 30.0)


class PauseWatch:
    def __init__(self, pid: int, reads_stacks: bool, read_gpu_state: Callable[[], str]) -> None:
        self._pid, self._reads_stacks, self._read_gpu_state = pid, reads_stacks, read_gpu_state
        self._last_step = StepTotals()
        self._step_intervals: deque[float] = deque(maxlen=9)
        self._longest_seconds = 0.0  # Of the pauses that the loop has got over.
        self._pause: _Looks | None = None
        self._next_look_at = -math.inf
        self._background = Background("the trainer's stack")

    @property
    def collectives(self) -> pb.Collectives | None:
        """None outside a pause."""
        return self._pause.collectives if self._pause else None

    def follow(
        self, last_step: StepTotals, setup: RankSetup, status: TrainerStatus, now: float
    ) -> pb.Pause | None:
        """Called at each tick. None unless a step is overdue, and the trainer has been seen."""
        before, self._last_step = self._last_step, last_step
        if (steps := last_step.steps - before.steps) > 0:
            seconds = last_step.ended_at - before.ended_at if before.steps else last_step.seconds
            self._step_intervals.append(seconds / steps)
            if self._pause and before.steps and status.phase_since < before.ended_at:
                self._longest_seconds = max(self._longest_seconds, seconds)
            self._pause, self._next_look_at = None, -math.inf
        is_expected = status.phase or status.phase_since > last_step.ended_at or not last_step.steps
        paused_seconds = now - last_step.ended_at
        timeout_seconds = setup.recorder.timeout_seconds or math.inf
        usual_seconds = median_low(self._step_intervals or [0.0])
        least = _EXPECTED_PAUSE_SECONDS if is_expected else _OVERDUE_SECONDS
        most = max(_OVERDUE_TIMEOUT_RATIO * timeout_seconds, 1.25 * usual_seconds)
        is_overdue = paused_seconds > min(max(least, _OVERDUE_STEPS * usual_seconds), most)
        if is_overdue and self._pause is None:
            self._pause = _Looks(self._pid, last_step.ended_at, self._reads_stacks)
        if (pause := self._pause) is None:
            return None
        if now >= self._next_look_at:
            self._next_look_at = now + min(seconds_between_looks(paused_seconds), most / 4)
            news = math.inf if is_expected else max(_DUMP_SECONDS, 1.25 * self._longest_seconds)
            dump_seconds = min(news, _DUMP_TIMEOUT_RATIO * timeout_seconds)
            self._background.start(lambda: pause.look(setup, self._read_gpu_state, dump_seconds))
        return pause.describe(now)

    def read_last_dump(self, setup: RankSetup, wait_seconds: float) -> None:
        """NCCL's watchdog leaves one just before it ends the trainer."""
        if pause := self._pause:
            Background("the last dump").start(lambda: pause.read_dump(setup, 0.0), wait_seconds)


class _Looks:
    """What the looks since one step have shown."""

    def __init__(self, pid: int, began_at: float, reads_stacks: bool) -> None:
        self._pid = pid
        self._denial = "" if reads_stacks else f"{STACKS} turns them off"
        self._began_at = self._moved_at = self._worked_at = began_at
        self._first_look_at = math.inf
        self._work = ""
        self._looks: list[progress.Look] = []
        self._found: tuple[py_spy.ThreadStack, pb.Stack] | None = None  # By the last look.
        self._seen: tuple[pb.Pause, float] | None = None  # With the time of the look.
        self._native_waits = frames.NativeWaits()
        self._workers: deque[int] = deque()  # In the order in which they will be read.
        self.collectives = pb.Collectives()
        self._dump_read_at, self._requests = -math.inf, 0

    def describe(self, now: float) -> pb.Pause | None:
        if self._seen is None:
            return None
        pause, (seen, seen_at) = pb.Pause(), self._seen
        pause.CopyFrom(seen)
        pause.unmoved_seconds += max(now - seen_at, 0.0)
        return pause

    def look(
        self, setup: RankSetup, read_gpu_state: Callable[[], str], dump_seconds: float
    ) -> None:
        found, stack = self._read_stack(setup.thread.ident)
        usage = read_family(self._pid, setup.thread.native_id)
        before = self._looks[-1] if self._looks else None
        if not found and self._found and before and usage.thread == before.usage.thread:
            found, stack = self._found  # A thread that has not run is where it was.
        self._found = (found, stack) if found else None
        raw, holds_gil = (found.frames, found.holds_gil) if found else ([], False)
        gpu_state = read_gpu_state()
        may_wait = gpu_state == "working" or (setup.waits.uses_gpu and not gpu_state)
        if may_wait and found and not holds_gil and self._stands_still(found.ident):
            gpu_state = "waiting"
        now = time.monotonic()
        look = progress.Look(now, usage, raw, holds_gil, stack.collective, gpu_state)
        looks = self._looks = [*self._looks, look][-progress.KEPT_LOOKS :]
        state = "stopped" if usage.process.state == "T" else ""
        if before is None:
            self._first_look_at = now
            self._moved_at = max(self._began_at, now - _OVERDUE_SECONDS)
        else:
            if work := progress.find_work(looks):
                self._work, self._worked_at = work, now
            if not state and progress.is_spinning(looks):
                state = "spinning"
            elif progress.has_moved(looks):
                self._moved_at = now
            if before.usage.thread.state == usage.thread.state == "D":
                state = "disk"
        if frames.is_at_prompt(raw):
            state = "debugger"
        is_watched = now - self._first_look_at > min(_WATCH_SECONDS, (now - self._began_at) / 3)
        pause = pb.Pause(
            stack=stack,
            worker_stack=self._read_worker(usage) if frames.is_in_loader(raw) else None,
            unmoved_seconds=now - self._moved_at,
            idle_seconds=now - self._worked_at if is_watched else 0.0,
            work=self._work,
            state=state,
            gpu_state=gpu_state,
            blocked_workers=sum(each.state in ("T", "D") for each in usage.descendants.values()),
            timeout_seconds=setup.recorder.timeout_seconds,
        )
        self._seen = pause, now
        self._follow_recorder(setup, dump_seconds, can_answer=not state or state == "disk")

    def read_dump(self, setup: RankSetup, newer_than: float) -> None:
        since, now = max(self._began_at, newer_than), time.monotonic()
        if dump := flight_recorder.read_newer(setup.recorder, since):
            self.collectives, self._dump_read_at = flight_recorder.pack(dump), now

    def _follow_recorder(self, setup: RankSetup, dump_seconds: float, can_answer: bool) -> None:
        """A dump holds only while its rank stays still. torch needs the GIL to write one."""
        still_since, now = max(self._moved_at, self._worked_at), time.monotonic()
        if still_since > self._dump_read_at:
            self.collectives = pb.Collectives()
        self.read_dump(setup, self._dump_read_at)
        if self.collectives.groups or not can_answer:
            return
        still_seconds, timeout_seconds = now - still_since, setup.recorder.timeout_seconds
        is_due = now - self._began_at > dump_seconds * 2**self._requests
        is_still = still_seconds > min(_STILL_SECONDS, dump_seconds / 2)
        is_in_time = still_seconds < _LAST_DUMP_TIMEOUT_RATIO * (timeout_seconds or math.inf)
        if is_due and is_still and is_in_time:
            self._requests += 1
            dump, now = flight_recorder.ask_for_dump(setup.recorder), time.monotonic()
            usage = read_family(self._pid, setup.thread.native_id)  # Writing it was no work.
            self._looks[-1] = self._looks[-1]._replace(time=now, usage=usage)
            if dump and dump.queued_at > flight_recorder.to_unix(still_since + 1):
                self._moved_at = now  # It goes through one collective after another at that line.
            elif dump:
                self.collectives, self._dump_read_at = flight_recorder.pack(dump), now

    def _stands_still(self, ident: int) -> bool:
        """A host that feeds its GPU is seen at many lines, and one that waits for it at one."""
        try:
            stays = py_spy.sample_thread(self._pid, ident, _BURST_SECONDS, _BURST_RATE)
        except py_spy.StackError:
            return False
        return len({stay.frames for stay in stays}) == 1

    def _read_stack(self, ident: int) -> tuple[py_spy.ThreadStack | None, pb.Stack]:
        problem = self._denial
        for _ in range(0 if problem else _TRIES):
            try:
                threads = [each for each in py_spy.read_threads(self._pid) if each.frames]
            except py_spy.StackDeniedError as error:
                problem = self._denial = str(error)
                break
            except py_spy.StackError as error:
                problem = str(error)
                continue
            if threads:
                found = max(threads, key=lambda each: (each.ident == ident, each.is_main))
                found = frames.follow_into_backward(found, threads)
                stack = frames.make_stack(found.frames)
                is_runtime = stack.frames[0].origin == pb.FRAME_ORIGIN_RUNTIME
                may_wait = not is_runtime or stack.frames[0].file.startswith("torch/")
                if may_wait and not stack.collective and not found.holds_gil:
                    is_waiting = self._native_waits.is_waiting(found.frames[0])
                    stack.collective = "wait" if is_waiting else ""
                return found, stack
            problem = "no thread runs Python"
        return None, pb.Stack(problem=problem)

    def _read_worker(self, usage: FamilyUsage) -> pb.Stack | None:
        """Workers are read a few at a time, and the one that is making a batch stays first."""
        workers = self._workers
        if not workers or workers[0] not in usage.descendants:
            workers = self._workers = deque(usage.descendants)
        for _ in range(min(len(workers), _WORKERS_PER_LOOK)):
            try:
                threads = py_spy.read_threads(workers[0])
            except py_spy.StackError:
                threads = []
            if busy := [each for each in threads if frames.is_making_batch(each.frames)]:
                return frames.make_stack(busy[0].frames)
            workers.rotate(-1)
        return None
