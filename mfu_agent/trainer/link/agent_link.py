"""One rank's link to its agent: the channel, the process, and every message but the steps."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident, get_native_id
from typing import Any, Protocol

from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import (
    CudaDevice,
    Ending,
    FlightRecorder,
    RankSetup,
    TrainerStatus,
    TrainerThread,
    Trial,
    WaitNotes,
    Workload,
)
from mfu_agent.safety import guard
from mfu_agent.safety.interruptions import pass_on_interruption
from mfu_agent.settings.table import PROFILE
from mfu_agent.torch_access.cuda import spare_bytes
from mfu_agent.trainer.job.framework import Framework, surroundings
from mfu_agent.trainer.job.options import Options
from mfu_agent.trainer.job.placement import find_cuda_device, find_placement
from mfu_agent.trainer.link import flight_recorder
from mfu_agent.trainer.link.agent_process import AgentProcess
from mfu_agent.trainer.link.command import read_command
from mfu_agent.trainer.link.job_secret import share_secret
from mfu_agent.trainer.timing.capture import Capture
from mfu_agent.trainer.timing.loop_timers import LoopTimers
from mfu_agent.trainer.timing.phases import PhaseClock

_KEPT_TIMINGS = 3  # The agent reports their median.


class Inspection(Protocol):
    """What an inspection knows, beside the workload."""

    options: Options
    problems: dict[str, str]
    framework: Framework

    def models(self) -> list[Any]: ...


class AgentLink:
    """It begins with no agent, which `agent.keep_alive` starts."""

    _ended_runs = 0  # In this process.
    _previous_run_ended_at = 0.0

    def __init__(self, job: Inspection, workload: Workload, trial: Trial) -> None:
        self.placement, self.trial = find_placement(), trial
        self.channel = Channel()
        self.phases = PhaseClock()
        self.timers = LoopTimers(self.phases, has_peers=self.placement.world_size > 1)
        self._wait_notes = WaitNotes()
        self.capture = Capture(self.phases, self.publish_status)
        self.capture.ask(0 if AgentLink._ended_runs else PROFILE.read())
        self._recorder, self._spare_gpu_bytes = FlightRecorder(), 0
        self.names_phases = False
        self.dropped_steps = 0
        self.finished_at: float | None = None
        self.ending: Ending | None = None
        self._timings: list[float] = []
        self._timing_count = 0
        self.cuda, self._cuda_is_settled = CudaDevice(), False
        self._script = os.path.basename(str((getattr(sys, "argv", None) or [""])[0]))
        self._command, self._secret, self._launchers_run = read_command(), "", None
        with guard.contained("reading the launcher's run name"):
            self._launchers_run = surroundings().run_name()
            if program := surroundings().program_name():
                self._script, self._command = program, [program]
        self._incarnation = os.urandom(8).hex()
        self._earlier_runs, self._began_at = AgentLink._ended_runs, AgentLink._previous_run_ended_at
        self._earlier_agent_pid = departing_links[-1].agent.pid if departing_links else 0
        self.publish_setup(job, workload, has_stepped=False)
        self.agent: AgentProcess = AgentProcess(self.channel)

    def publish_setup(self, job: Inspection, workload: Workload, has_stepped: bool) -> None:
        if not self._cuda_is_settled:
            try:
                self.cuda = find_cuda_device()
                # Before a step, the only memory in use may be a checkpoint loaded to GPU 0.
                self._cuda_is_settled = has_stepped and self.cuda.devices_in_use > 0
            except Exception as error:  # The launcher's variables will have to name the GPU.
                pass_on_interruption(error)
                self.cuda = CudaDevice()
        if self.ending is None:
            self._wait_notes = self.timers.follow(
                self.cuda.ordinal, job.framework, job.models(), workload.layout
            )
            with guard.contained("reading the process group and the allocator"):
                self._recorder = flight_recorder.locate(self.placement.rank)
                self._spare_gpu_bytes = spare_bytes(self.cuda.ordinal)
        options = job.options
        setup = RankSetup(
            incarnation=self._incarnation,
            placement=self.placement,
            script=self._script,
            command=self._command,
            secret=self._secret,
            trial=self.trial,
            earlier_runs=self._earlier_runs,
            earlier_agent_pid=self._earlier_agent_pid,
            began_at=self._began_at,
            run=options.run or self._launchers_run,
            address=options.address,
            owner=options.owner,
            labels=options.labels or {},
            peak_tflops=options.peak_tflops,
            attention=options.attention,
            logged_problems=list(job.problems.values()),
            cuda=self.cuda,
            thread=TrainerThread(get_ident(), get_native_id()),
            recorder=self._recorder,
            workload=workload,
            waits=self._wait_notes,
        )
        if setup != self.channel.setup.read():
            self.channel.setup.write(setup)

    def share_secret(self) -> None:
        """Only a process that starts an agent may: a loader's fork shares its parent's store."""
        setup = self.channel.setup.read()
        self._secret = "" if setup.address else share_secret(self.placement.world_size)
        if self._secret != setup.secret:
            self.channel.setup.write(setup._replace(secret=self._secret))

    def replace(self, job: Inspection, workload: Workload) -> AgentLink:
        """Ends this link, which was made under the wrong rank. The new one keeps its phases."""
        self.timers.close()
        new = AgentLink(job, workload, self.trial)
        new.phases, new.names_phases = self.phases, self.names_phases
        new.timers.waits.phases = new.capture.phases = self.phases
        new.dropped_steps = self.dropped_steps
        self.end(Ending("withdrawn", "", time.monotonic()))
        return new

    def add_timing(self, seconds_per_work: float) -> None:
        self._timing_count += 1
        self._timings = [*self._timings, seconds_per_work][-_KEPT_TIMINGS:]

    def publish_status(self) -> None:
        status = TrainerStatus(
            phase=self.phases.current,
            phase_since=self.phases.since,
            phase_seconds=self.phases.seconds,
            names_phases=self.names_phases,
            dropped_steps=self.dropped_steps,
            internal_errors=guard.internal_errors,
            timer_seconds_per_work=self._timings,
            timer_samples=self._timing_count,
            finished_at=self.finished_at,
            ending=self.ending,
            capture=self.capture.state,
            spare_gpu_bytes=self._spare_gpu_bytes,
        )
        self.channel.status.write(status)

    def read_figures(self) -> dict[str, float]:
        figures, expires_at = self.channel.figures.read()
        return dict(figures) if time.monotonic() < expires_at else {}

    def end(self, ending: Ending) -> None:
        """Has the agent deliver `ending` and leave. Nothing waits for that here."""
        if self.ending is None and ending.kind != "withdrawn":
            AgentLink._ended_runs += 1
            AgentLink._previous_run_ended_at = ending.time
        with guard.contained("stopping the profiler"):
            self.capture.stop()
        self.ending = ending
        self.timers.close()
        self.publish_status()
        is_in_use = self.channel.written_steps or not self.channel.presence.read().has_withdrawn
        if self.agent.was_started and is_in_use:
            self.agent.keep_alive()
            self.agent.wake()
        if self not in departing_links:
            departing_links.append(self)


departing_links: list[AgentLink] = []  # Those that have ended, until their agents are reaped.


def reap_departed_agents() -> None:
    """A link that nothing else refers to then frees its channel."""
    departing_links[:] = [link for link in departing_links if link.agent.is_alive()]
