"""Decides when torch's operators are recorded, and keeps that within a budget of time."""

from __future__ import annotations

import sys
from time import monotonic, thread_time
from typing import Any, NamedTuple

from mfu_agent.trainer.counting.recording import execution_trace
from mfu_agent.trainer.counting.recording.execution_trace import FIRST_CALL_MARK, ExecutionTrace
from mfu_agent.trainer.counting.recording.operators import Trace
from mfu_agent.trainer.counting.recording.products import Product, find_products

# Observing may take this long in the first hour, and then this share of the run.
_FIRST_BUDGET_SECONDS = 3.2
_BUDGET_SHARE = _FIRST_BUDGET_SECONDS / 3600
_OPERATOR_SECONDS = 30e-6  # What recording one takes on a slow machine.
_ENOUGH_BYTES = 8 << 20  # A step with more operators than this is recorded in part.


class Recording(NamedTuple):
    trace: Trace
    products: list[Product]
    call_count: int  # It covers this many of the step's first calls.
    is_from_start: bool  # It began with the step, and not with the step's first call.

    @property
    def has_early_products(self) -> bool:
        """Whether a model that has no hook, such as a teacher, ran before the first call."""
        first_call = min(self.trace.numbers.get(FIRST_CALL_MARK, [0]))
        return self.products != [] and self.products[0].operator.number < first_call


class Observer:
    def __init__(self) -> None:
        self.has_compiled = False  # torch.compile has been at work in this step.
        self.is_recording = False
        self._spent_seconds = self._last_cost_seconds = 0.0
        self._created_at = monotonic()
        self._trace: ExecutionTrace | None = None
        self._is_from_start = self._was_told_of_compiles = False
        self._part: tuple[bytes | None, int] | None = None  # A recording that has ended early.

    def can_afford(self, recordings: int) -> bool:
        budget = max(_FIRST_BUDGET_SECONDS, _BUDGET_SHARE * (monotonic() - self._created_at))
        return self._spent_seconds + recordings * self._last_cost_seconds <= budget

    def start(self, is_from_start: bool) -> None:
        if not self.is_recording and self.can_afford(1) and not execution_trace.find_obstacle():
            self._was_told_of_compiles = self.follow_compiles()
            began = thread_time()
            self._trace, self._is_from_start = ExecutionTrace.start(), is_from_start
            self._spent_seconds += thread_time() - began
            self.is_recording = self._trace is not None

    def see_call(self, earlier_calls: int) -> None:
        """Ends a long recording between two microbatches, which then stand for the others."""
        trace = self._trace
        if trace is not None and not earlier_calls:
            trace.mark(FIRST_CALL_MARK)
        elif trace is not None and trace.saw_backward() and trace.size_bytes > _ENOUGH_BYTES:
            self._trace, self._part = None, (trace.stop(), earlier_calls)

    def end_call(self) -> None:
        if self._trace is not None:
            self._trace.check()

    def pause(self) -> None:
        if self._trace is not None:
            self._trace.pause()

    def resume(self) -> None:
        if self._trace is not None:
            self._trace.resume()

    def finish(self, call_count: int) -> Recording | None:
        trace, part, self._trace, self._part = self._trace, self._part, None, None
        self.is_recording, began = False, thread_time()
        data, call_count = (trace.stop(), call_count) if trace else part or (None, 0)
        if data is None:
            return None
        read = Trace(data)
        products = find_products(read, until_last_backward=part is not None)
        self._last_cost_seconds = thread_time() - began + len(read.headers) * _OPERATOR_SECONDS
        self._spent_seconds += self._last_cost_seconds
        if not self._was_told_of_compiles and "CompiledFunction" in read.numbers:
            return None
        return Recording(read, products, call_count, self._is_from_start)

    def cancel(self) -> None:
        trace, self._trace, self._part, self.is_recording = self._trace, None, None, False
        if trace is not None:
            trace.cancel()

    def follow_compiles(self) -> bool:
        """A compiler runs products of its own, so a step that compiles is not recorded."""
        handler = _compile_callbacks()
        if handler is not None and self._on_compile not in handler.start_callbacks:
            handler.register_start_callback(self._on_compile)
        return handler is not None

    def close(self) -> None:
        self.cancel()
        handler = _compile_callbacks()
        if handler is not None and self._on_compile in handler.start_callbacks:
            handler.remove_start_callback(self._on_compile)

    def _on_compile(self, *_: Any) -> None:
        self.has_compiled = True
        self.cancel()


def _compile_callbacks() -> Any:
    return getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
