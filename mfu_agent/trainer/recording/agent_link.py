"""One rank's link to its agent: the channel, the process, and every message but the steps."""

from __future__ import annotations

import os
import sys
import time

from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import CudaDevice, Ending, RankSetup, TrainerStatus, Workload
from mfu_agent.trainer import guard
from mfu_agent.trainer.inspection.inspector import JobInspector
from mfu_agent.trainer.inspection.placement import find_cuda_device, find_placement
from mfu_agent.trainer.recording.agent_process import AgentProcess
from mfu_agent.trainer.recording.phases import PhaseClock

_KEPT_TIMINGS = 3  # The agent reports their median.


class AgentLink:
    def __init__(self, inspector: JobInspector, workload: Workload) -> None:
        self.placement = find_placement()
        self.channel = Channel()
        self.phases = PhaseClock()
        self.names_phases = False
        self.dropped_steps = 0
        self._timings: list[float] = []
        self._timing_count = 0
        self._cuda, self._cuda_is_settled = CudaDevice(), False
        self._incarnation = os.urandom(8).hex()
        self._script = os.path.basename(str((getattr(sys, "argv", None) or [""])[0]))
        self.publish_setup(inspector, workload, has_stepped=False)
        self.agent = AgentProcess(self.channel.fd)

    def publish_setup(self, inspector: JobInspector, workload: Workload, has_stepped: bool) -> None:
        if not self._cuda_is_settled:
            try:
                self._cuda = find_cuda_device()
                # Before a step, the only memory in use may be a checkpoint loaded to GPU 0.
                self._cuda_is_settled = has_stepped and self._cuda.devices_in_use > 0
            except Exception:  # CUDA is in trouble. The launcher's variables name the GPU.
                self._cuda = CudaDevice()
        options = inspector.options
        setup = RankSetup(
            incarnation=self._incarnation,
            placement=self.placement,
            script=self._script,
            run=options.run,
            address=options.address,
            owner=options.owner,
            labels=options.labels or {},
            peak_tflops=options.peak_tflops,
            attention=options.attention,
            logged_problems=list(inspector.problems.values()),
            cuda=self._cuda,
            workload=workload,
        )
        if setup != self.channel.setup.read():
            self.channel.setup.write(setup)

    def replace(self, inspector: JobInspector, workload: Workload) -> AgentLink:
        """Ends this link, which was made under the wrong rank. The new one keeps its phases."""
        new = AgentLink(inspector, workload)
        new.phases, new.names_phases = self.phases, self.names_phases
        new.dropped_steps = self.dropped_steps
        self.end(0.0, at_exit=False)
        self.channel.close()
        return new

    def add_timing(self, seconds_per_work: float) -> None:
        self._timing_count += 1
        self._timings = [*self._timings, seconds_per_work][-_KEPT_TIMINGS:]

    def publish_status(self, ending: Ending | None = None) -> None:
        status = TrainerStatus(
            phase=self.phases.current,
            phase_since=self.phases.since,
            phase_seconds=self.phases.seconds,
            names_phases=self.names_phases,
            dropped_steps=self.dropped_steps,
            internal_errors=guard.internal_errors,
            timer_seconds_per_work=self._timings,
            timer_samples=self._timing_count,
            ending=ending,
        )
        self.channel.status.write(status)

    def read_figures(self) -> dict[str, float]:
        figures, expires_at = self.channel.figures.read()
        return dict(figures) if time.monotonic() < expires_at else {}

    def end(self, deadline: float, at_exit: bool) -> None:
        """Says how the trainer ends, and lets the agent deliver that until `deadline`."""
        # An exit hook can't see the exit status, but an uncaught exception leaves `last_value`
        # behind. So do errors at an interactive prompt, which ended nothing. `shutdown` in a
        # `finally` block sees the exception on its way.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        error, now = uncaught if at_exit else sys.exc_info()[1], time.monotonic()
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is None or is_clean_exit or isinstance(error, StopIteration | GeneratorExit):
            self.publish_status(Ending("exited", "", now))
        elif isinstance(error, KeyboardInterrupt):
            self.publish_status(Ending("signalled", "SIGINT", now))
        else:
            self.publish_status(Ending("exception", type(error).__name__[:100], now))
        self.agent.keep_alive()
        self.agent.wait(deadline)
