"""Decides when a step is observed, and keeps that within a budget of time."""

from __future__ import annotations

import sys
from time import monotonic, thread_time
from typing import Any, NamedTuple

from mfu_agent.safety.patches import Patches
from mfu_agent.torch_access import dispatch_mode
from mfu_agent.torch_access.autograd import NO_BACKWARD, backward_task, is_profiling
from mfu_agent.torch_access.compiler import CompileCallbacks
from mfu_agent.torch_access.dispatch_patches import keep_keys_with_modes, try_at_module_calls
from mfu_agent.trainer.work.observing.operator_log import OperatorLog
from mfu_agent.trainer.work.observing.roles import Ran, settle_roles

# Observing may take this long in the first hour, and then this share of the run.
_FIRST_BUDGET_SECONDS = 3.2
_BUDGET_SHARE = _FIRST_BUDGET_SECONDS / 3600
_OPERATOR_SECONDS = 40e-6  # What watching one takes on a slow machine.
_ENOUGH_OPERATORS = 8000  # A step with more is observed in part.


class Observation(NamedTuple):
    log: OperatorLog
    products: list[Ran]
    call_count: int  # It covers this many of the step's first calls.
    is_from_start: bool  # It began with the step, and not with the step's first call.
    has_early_products: bool  # A model that has no hook, such as a teacher, ran before that call.

    def has_arrived(self) -> bool:
        return all(one.has_arrived() for ran in self.products for one in ran.lengths if one)


class Observer:
    def __init__(self, ends_with_backward: bool) -> None:
        self._ends_with_backward = ends_with_backward
        self.needs_whole_steps = False  # In a pipeline, no microbatch is done before the next.
        self.has_compiled = False  # torch.compile has been at work in this step.
        self.is_observing = False
        self.steps = 0  # Those that have ended.
        self._spent_seconds = self._last_cost_seconds = 0.0
        self._created_at = monotonic()
        self._watch: dispatch_mode.OperatorWatch | None = None
        self._log: OperatorLog | None = None
        self._is_from_start = False
        self._call_times: list[float] = []  # Of the calls that the watch has seen.
        self._patches = Patches()
        # A compiler makes autograd nodes of its own, which say nothing about the step.
        self.compiles = CompileCallbacks(self._on_compile)
        if dispatch_mode.leaves_compiled_code_alone():
            keep_keys_with_modes(self._patches)

    def can_afford(self, observations: int) -> bool:
        budget = max(_FIRST_BUDGET_SECONDS, _BUDGET_SHARE * (monotonic() - self._created_at))
        return self._spent_seconds + observations * self._last_cost_seconds <= budget

    def start(self, is_from_start: bool) -> None:
        steps = self.steps
        if not self._try_to_start(is_from_start) and is_from_start:
            try_at_module_calls(lambda: steps != self.steps or self._try_to_start(True))

    def _try_to_start(self, is_from_start: bool) -> bool:
        """False inside a backward pass or inference mode, which end by putting back what was."""
        torch = sys.modules["torch"]
        if backward_task() != NO_BACKWARD or torch.is_inference_mode_enabled():
            return False
        # Only a whole step can show that a job on an older torch compiles nothing.
        is_safe = (
            self.steps or dispatch_mode.leaves_compiled_code_alone()
        ) and not dispatch_mode.find_obstacle()
        is_free = not (self.is_observing or is_profiling())
        if is_free and is_safe and self.can_afford(1):
            log = OperatorLog()
            self._watch = dispatch_mode.OperatorWatch(log, self._ends_with_backward)
            self._log, self._is_from_start, self.is_observing = log, is_from_start, True
        return True

    def see_call(self) -> None:
        """Ends a long observation between two microbatches, which then stand for the others."""
        log, watch = self._log, self._watch
        if log is None or watch is None or watch.listener is None:
            return
        is_enough = log.operators > _ENOUGH_OPERATORS and not self.needs_whole_steps
        if watch.has_seen_backward and self._call_times and is_enough:
            return watch.stop()
        self._call_times.append(monotonic())
        watch.enter_model()

    def end_call(self) -> None:
        if self._log and self._watch and self._watch.listener:
            self._log.mark_model_end()
            self._watch.leave_model()

    def pause(self) -> None:
        if self._watch is not None:
            self._watch.pause()

    def resume(self) -> None:
        if self._watch is not None:
            self._watch.resume()

    def finish(self, began_at: float) -> Observation | None:
        """Ends the observation of a step, which had nothing that ran before `began_at`."""
        log, watch, call_times = self._log, self._watch, self._call_times
        if log is None or watch is None:
            return None
        began = thread_time()
        self.cancel()
        self._spent_seconds += (cost := log.operators * _OPERATOR_SECONDS)
        if watch.was_cut_short:
            return None
        log.drop_optimizer()
        # Beside an accelerator, what the CPU multiplies prepares the data.
        devices = {ran.device for ran in log.products} - {"meta", "cpu"} or {"cpu"}
        ran_in_step = (ran for ran in log.products if ran.time >= began_at)
        products = [ran for ran in ran_in_step if ran.device in devices and ran.product.flops]
        is_early = bool(products and call_times) and products[0].time < call_times[0]
        products = settle_roles(products, log.plain_tasks)
        self._spent_seconds += thread_time() - began
        self._last_cost_seconds = cost + thread_time() - began
        return Observation(log, products, len(call_times), self._is_from_start, is_early)

    def cancel(self) -> None:
        watch, self._watch, self._log, self._call_times = self._watch, None, None, []
        self.is_observing = False
        if watch is not None:
            watch.stop()

    def close(self) -> None:
        self.cancel()
        self.steps += 1  # A start that was put off is given up.
        self._patches.undo()
        self.compiles.close()

    def _on_compile(self, *_: Any) -> None:
        self.has_compiled = True
