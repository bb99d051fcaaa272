"""Keeps the timers of a loop attached while a run reports, and out of forked workers."""

from __future__ import annotations

import os
import sys
from _thread import get_ident, get_native_id
from typing import Any

from mfu_agent.channel.messages import Layout, WaitNotes
from mfu_agent.limits import MAX_IDLE_WINDOWS
from mfu_agent.safety.guard import contained
from mfu_agent.trainer.job.framework import Framework
from mfu_agent.trainer.timing.call_timer import CallTimer
from mfu_agent.trainer.timing.collection_timer import CollectionTimer
from mfu_agent.trainer.timing.compile_timer import CompileTimer
from mfu_agent.trainer.timing.debug_switches import DebugSwitches
from mfu_agent.trainer.timing.part_timer import PartTimer
from mfu_agent.trainer.timing.phases import PhaseClock
from mfu_agent.trainer.timing.wait_clock import WaitClock

_START_UP_STEPS = 2  # They compile, and hold our own first look at the model.
# Ranks are compared step by step. A rank that has no peers adds up quick steps several at a time,
# which takes a fraction of the time, since the code is then in the CPU's cache.
_QUICK_STEP_SECONDS, _BATCH_SECONDS, _MOST_BATCHED_STEPS = 0.05, 0.2, 32
_SINGLE_STEPS = 64  # The first are not batched, so that a very short run has its parts too.
_WINDOW_BYTES = 16


class LoopTimers:
    def __init__(self, phases: PhaseClock, has_peers: bool) -> None:
        # As the latest step's record carries them.
        self.packed_waits = self.packed_parts = self.packed_windows = b""
        self.waits, self.parts = WaitClock(phases), PartTimer()
        self._calls, self._compiler = CallTimer(self.waits), CompileTimer(self.waits)
        self._collections: CollectionTimer | None = None
        self._switches = DebugSwitches()
        self._follows_parts, self._has_peers = False, has_peers
        # Spans of steps with no gap between them. Each has the arguments of `_settle`.
        self._unsettled: list[tuple[int, int, float, float, float, bool]] = []
        self._due_at, self._number = 0.0, 0  # The number is that of the last step added up.

    def follow(
        self, device: int | None, framework: Framework, models: list[Any], layout: Layout
    ) -> WaitNotes:
        """Is called on the training thread at each inspection, and attaches to what is new."""
        waits, parts, cuda = self.waits, self.parts, sys.modules.get("torch.cuda")
        _attached.add(self)
        problem, switches = "", []
        with contained("timing a step's parts"):
            uses_gpu = bool(getattr(cuda, "is_initialized", bool)())
            for clock in (waits, parts.clock):
                clock.thread, clock.device, clock.uses_gpu = get_ident(), device, uses_gpu
            if "torch.optim.optimizer" in sys.modules:
                self._follows_parts = True
                problem = parts.follow(models, framework, layout)
                switches = self._switches.read(parts.is_in_anomaly_mode, parts.skips.steps)
        with contained("timing the loop's waits"):
            self._collections = self._collections or CollectionTimer(waits)
            if waits.uses_gpu:
                self._collections.follow_gpu()
            self._calls.attach(framework.loader_calls)
            self._compiler.callbacks.attach()
            return WaitNotes(
                thread_id=get_native_id(),
                uses_gpu=waits.uses_gpu,
                loader_workers=waits.loader.workers,
                waits_at_epoch_start=bool(waits.loader.workers) and waits.loader.waits_at_start,
                has_persistent_workers=waits.loader.has_persistent_workers,
                input_phase=waits.input_phase,
                recompile_reason=self._compiler.reason(),
                uses_megatron=framework.takes_megatrons_flags(),
                parts_problem=problem,
                debug_switches=switches,
            )
        return WaitNotes()

    def settle(self, number: int, start: float, end: float, dt: float, is_slowed: bool) -> None:
        """Adds up the step with that number, and the gap before it."""
        steps, unsettled = 1, self._unsettled
        if unsettled:
            _, earlier_steps, earlier_start, earlier_end, earlier_dt, was_slowed = unsettled[-1]
            if earlier_end == start and was_slowed == is_slowed:
                steps, start, dt = earlier_steps + 1, earlier_start, earlier_dt + dt
                del unsettled[-1]
        unsettled.append((number, steps, start, end, dt, is_slowed))
        self.packed_parts = self.packed_windows = b""
        if end < self._due_at and number < self._number + _MOST_BATCHED_STEPS:
            return
        self._unsettled = []
        for span in unsettled:
            self._settle(*span)
        self.packed_waits = self.waits.pack()
        self.packed_parts, self.packed_windows = self.parts.clock.take_packed()
        # A record has room for only a few idle windows, so a loop that has many is not batched.
        windows, batched_steps = len(self.packed_windows) // _WINDOW_BYTES, number - self._number
        has_room = windows * _MOST_BATCHED_STEPS <= MAX_IDLE_WINDOWS * batched_steps
        is_quick = number >= _SINGLE_STEPS and dt < steps * _QUICK_STEP_SECONDS
        is_batched = is_quick and has_room and not self._has_peers
        self._due_at, self._number = end + _BATCH_SECONDS if is_batched else 0.0, number

    def close(self) -> None:
        _attached.discard(self)
        for timer in (self._calls, self._compiler.callbacks, self._collections, self.parts):
            with contained("removing a timer"):
                if timer is not None:
                    timer.close()

    def _settle(
        self, number: int, steps: int, start: float, end: float, dt: float, is_slowed: bool
    ) -> None:
        """`number` is that of the last of these steps."""
        step_seconds = (end - start) / steps
        waited = self.waits.settle(start, end, number, step_seconds) if self.waits.ended else ()
        if not self._follows_parts:
            return
        if is_slowed or number <= _START_UP_STEPS:
            return self.parts.clock.skip_step(end)
        self.waits.add_host_code(*self.parts.clock.settle(number, steps, start, end, dt, waited))


def _detach_all() -> None:
    for timers in list(_attached):
        timers.close()


_attached: set[LoopTimers] = set()
os.register_at_fork(after_in_child=_detach_all)
