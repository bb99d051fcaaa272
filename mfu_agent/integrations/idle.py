"""Says that `mfu-agent run` sees no step: while training goes on, or else as the script ends."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from time import monotonic

from mfu_agent.integrations.optimizer import STEPS
from mfu_agent.integrations.wrapping import guarded
from mfu_agent.trainer.frameworks.megatron import Megatron
from mfu_agent.trainer.guard import warn_on_rank_zero
from mfu_agent.trainer.lifecycle import LIFECYCLE

PATIENCE_SECONDS = 120.0


class IdleWatch:
    """The training process has no thread of ours, so each backward pass looks at the clock."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.clock = clock
        self._first_backward_at: float | None = None
        self._pid: int | None = None
        self._cause = ""

    def watch_exit(self) -> None:
        self._pid = os.getpid()
        atexit.register(self._at_exit)

    def leave_to_workers(self) -> None:
        """This process only starts the ranks."""
        self._pid = None

    def explain(self, cause: str) -> None:
        self._cause = cause

    def see_backward(self) -> None:
        now = self.clock()
        if self._first_backward_at is None:
            self._first_backward_at = now
        # A framework's first step may be long, and the framework will report it.
        is_awaited = LIFECYCLE.source is not None and not STEPS.is_reporting()
        is_late = now - self._first_backward_at > PATIENCE_SECONDS
        if is_late and not is_awaited and not LIFECYCLE.has_reported():
            self._warn(f"No step has been seen in {PATIENCE_SECONDS / 60:.0f} minutes of training")

    @guarded
    def _at_exit(self) -> None:
        if self._pid == os.getpid() and not LIFECYCLE.has_reported():
            self._warn("No step was reported")

    def _warn(self, opening: str) -> None:
        if self._cause:
            cause = self._cause
        elif STEPS.is_left_to_user:
            cause = "the script has a call of report_step, which it has not reached"
        elif Megatron.is_training([]):
            cause = "neither Megatron-LM's nor Megatron-Bridge's training loop finished a step"
        elif self._first_backward_at is None:
            cause = "no torch optimizer took a step, and no framework's loop finished one"
        else:
            cause = "backward passes ran, but no torch optimizer took a step"
        remedy = "Call mfu_agent.report_step at the end of each step."
        warn_on_rank_zero("idle", f"{opening}: {cause}. {remedy}")


IDLE_WATCH = IdleWatch()
