"""One rank's tie to its agent: the channel, the process, and all that is said but steps."""

from __future__ import annotations

import os
import sys
import time

from mfu_agent.channel.memory import Channel
from mfu_agent.trainer.inspection.placement import find_cuda_device, find_placement
from mfu_agent.trainer.recording.agent_process import AgentProcess
from mfu_agent.trainer.recording.phases import PhaseClock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.trainer.inspection.flops_rule import Plan

_FOR_THE_AGENT = ("run", "address", "owner", "labels", "peak_tflops", "attention", "said")
_KEPT_TIMINGS = 8


def describe_rank(
    options: dict[str, Any], plan: Plan, identity: dict[str, Any], cuda: dict[str, Any]
) -> dict[str, Any]:
    """The message in the channel's `plan` mailbox."""
    chosen = {name: options.get(name) for name in _FOR_THE_AGENT}
    return {**chosen, **identity, "cuda": cuda, **plan.describe()}


class Session:
    def __init__(self, options: dict[str, Any], plan: Plan) -> None:
        self.placement = find_placement()
        self.channel = Channel()
        self.phases = PhaseClock()
        self.names_phases = False
        self.dropped_steps = 0
        self._timings: list[tuple[float, float]] = []
        self._timing_count = 0
        self._cuda: dict[str, Any] = {}
        self._cuda_settled = False
        self._identity = {
            "incarnation": os.urandom(8).hex(),
            "placement": self.placement,
            "script": os.path.basename(str((getattr(sys, "argv", None) or [""])[0])),
        }
        self.publish_plan(options, plan, has_stepped=False)
        self.agent = AgentProcess(self.channel.fd)

    def publish_plan(self, options: dict[str, Any], plan: Plan, *, has_stepped: bool) -> None:
        if not self._cuda_settled:
            try:
                self._cuda = find_cuda_device()
                # Before a step, the only memory in use may be a checkpoint loaded to GPU 0.
                self._cuda_settled = has_stepped and bool(self._cuda.get("in_use"))
            except Exception:  # CUDA is in trouble. The launcher's variables name the GPU.
                self._cuda = {}
        message = describe_rank(options, plan, self._identity, self._cuda)
        if message != self.channel.plan.read():
            self.channel.plan.write(message)

    def take_over(self, old: Session) -> None:
        """Ends a session that was opened under the wrong rank, and keeps what it knew."""
        self.phases, self.names_phases = old.phases, old.names_phases
        self.dropped_steps = old.dropped_steps
        self.publish_status()
        old.end(0.0, at_exit=False)
        old.channel.close()

    def add_timings(self, timings: list[tuple[float, float]]) -> None:
        self._timing_count += len(timings)
        self._timings = (self._timings + timings)[-_KEPT_TIMINGS:]

    def publish_status(self, ending: tuple[str, str, float] | None = None) -> None:
        self.channel.status.write(
            {
                "phase": self.phases.current,
                "phase_since": self.phases.since,
                "phase_seconds": self.phases.seconds,
                "names_phases": self.names_phases,
                "dropped_steps": self.dropped_steps,
                "timings": self._timings,
                "timing_count": self._timing_count,
                "ending": ending,
            }
        )

    def end(self, deadline: float, at_exit: bool) -> None:
        """Says how the trainer ends, and lets the agent deliver that until `deadline`."""
        # An exit hook can't see the exit status, but an uncaught exception leaves `last_value`
        # behind. So do errors at an interactive prompt, which ended nothing. `shutdown` in a
        # `finally` block sees the exception on its way.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        error = uncaught if at_exit else sys.exc_info()[1]
        clean = isinstance(error, SystemExit) and not error.code
        if error is None or clean or isinstance(error, StopIteration | GeneratorExit):
            kind, detail = "exited", ""
        elif isinstance(error, KeyboardInterrupt):
            kind, detail = "signalled", "SIGINT"
        else:
            kind, detail = "exception", type(error).__name__[:100]
        self.publish_status((kind, detail, time.monotonic()))
        self.agent.keep_alive()
        self.agent.wait(deadline)
