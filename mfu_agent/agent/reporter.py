"""Takes in the trainer's steps and the GPU's readings, and makes the reports that are due."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from mfu_agent.agent.accounting.interruptions import DEBUGGER, SUSPENDED
from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.captures import CaptureWatch
from mfu_agent.agent.gpu.backend import Gpu, GpuHint, GpuInfo
from mfu_agent.agent.gpu.sampler import Sampler
from mfu_agent.agent.host.activity import describe_activity, describe_ending
from mfu_agent.agent.host.cpu_delay import CpuDelay
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.host.trainer_process import WatchedProcess
from mfu_agent.agent.job_log import JobLog
from mfu_agent.agent.profile import explain_absence, make_peak_model, make_profile
from mfu_agent.agent.report_schedule import ReportSchedule
from mfu_agent.agent.saved_state import SavedState
from mfu_agent.agent.step_reader import StepReader
from mfu_agent.agent.symptoms import SymptomReader
from mfu_agent.agent.uplink import Uplink
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import AgentPresence, Ending, RankSetup, TrainerStatus
from mfu_agent.devices import Catalogue
from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import MAX_REASON_LENGTH

_FIRST_SAMPLE_SECONDS = 5.0
_FROZEN_SECONDS = 5.0  # Ticks come each second, unless the job and its agent were suspended.


class Reporter:
    def __init__(
        self,
        channel: Channel,
        trainer: WatchedProcess,
        open_gpu: Callable[[GpuHint], Gpu],
        catalogue: Catalogue,
        state: SavedState,
        log: JobLog,
        trainer_pid: int | None,
        captures: CaptureWatch,
    ) -> None:
        self.captures = captures
        self.acknowledged_steps = 0
        self.finished_at: float | None = None  # When the trainer's loop returned.
        self._channel, self._trainer, self._catalogue = channel, trainer, catalogue
        self._state, self._log = state, log
        self._setup = channel.setup.read()
        self._rank, self._world_size = self._setup.placement.rank, self._setup.placement.world_size
        self._sampler = Sampler(open_gpu, self._hint())
        self._symptoms = SymptomReader(trainer_pid, self._sampler) if trainer_pid else None
        self._ledger = Ledger(self._world_size, trainer.started)
        self._steps = StepReader(channel, self._ledger)
        self._schedule = ReportSchedule()
        self._cpu, self._cpu_read_at_step = CpuDelay(), 0
        self._profiled_setup: RankSetup | None = None
        self._profiled_gpu: GpuInfo | None = None
        self._signalled = False
        self._ticked_at, self._resumed_at = math.inf, -math.inf
        if state.value.ledger:
            self._ledger.restore(state.value.ledger)

    @property
    def has_steps(self) -> bool:
        return self._ledger.totals.steps > 0

    def close(self) -> None:
        self._sampler.stop()
        if self._symptoms:
            self._symptoms.close(self._setup)

    def tick(self, uplink: Uplink) -> bool:
        """True once the trainer has ended."""
        if (frozen_seconds := time.monotonic() - self._ticked_at) > _FROZEN_SECONDS:
            middle, self._resumed_at = self._ticked_at + frozen_seconds / 2, time.monotonic()
            self._ledger.interruptions.add(SUSPENDED, middle, frozen_seconds)
        # The ending, the steps and their set-up are read in the reverse of the order of writing.
        status = self._read_status()
        ended = bool(status.ending or self._trainer.died)
        is_over = ended or bool(status.finished_at)
        if self._trainer.died and not self._trainer.signalled():
            time.sleep(0.05)  # The signal that killed it may be on its way here too.
        if self._symptoms and (status.ending.failure if status.ending else self._trainer.died):
            self._symptoms.prepare_for_failure()
        records = self._steps.read()
        if records and not is_over and self._ledger.is_too_early(records[0], time.monotonic()):
            records = []
        self._follow_setup(wait_seconds=1.0 if ended else _FIRST_SAMPLE_SECONDS)
        ledger, sampler = self._ledger, self._sampler
        now = self._ticked_at = time.monotonic()
        ledger.clocks.extend(sampler.take_samples())
        ledger.activity.extend(sampler.take_activity())
        ledger.add_status(self._channel.status.read(), now)  # It names every phase of these steps.
        ledger.add_steps(records, self._peaks)
        gpu = self._read_gpu(now)
        has_capture = self.captures.follow(records, status.capture, is_over, now)
        if self._symptoms:
            self._symptoms.host_code.see_steps(records)
            self._symptoms.watch(self._setup, status, ledger.last_step, is_over, now)
            if self._symptoms.is_at_debugger:
                ledger.interruptions.add(DEBUGGER, ledger.last_step.ended_at, math.inf)
        signalled, self._signalled = self._signalled, bool(self._trainer.signalled())
        due = self._schedule.is_due(now, uplink.interval_seconds, gpu) or uplink.failing_since
        # Once the loop has finished there is nothing more to say, until it resumes or crashes.
        finished_at, self.finished_at = self.finished_at, status.finished_at
        is_news = finished_at != status.finished_at or signalled != self._signalled or has_capture
        if finished_at and not is_news and not records and not status.ending:
            return ended
        if due or ended or is_news or finished_at:
            uplink.send(self._make_report(status, gpu, is_over, now))
        return ended

    def _read_status(self) -> TrainerStatus:
        status = self._channel.status.read()
        if not status.ending and self._is_launcher():
            status = status._replace(ending=Ending("withdrawn", "", time.monotonic()))
            self._channel.presence.write(AgentPresence(os.getpid(), has_withdrawn=True))
        return status

    def _make_report(
        self, status: TrainerStatus, gpu: pb.GpuReading, is_over: bool, now: float
    ) -> pb.ReportRequest:
        ledger = self._ledger
        report = pb.ReportRequest(
            sequence=self._state.value.sequence + 1,
            profile=self._profile,
            gpu=gpu,
            activity=describe_activity(status, ledger, self._trainer, now),
            ending=describe_ending(status, ledger, self._trainer, now) if is_over else None,
        )
        report.activity.quiet_seconds = min(report.activity.quiet_seconds, now - self._resumed_at)
        ledger.fill(report, self.acknowledged_steps)
        if ledger.totals.steps > self._cpu_read_at_step:
            self._cpu_read_at_step = ledger.totals.steps
            if delay := self._cpu.measure(self._setup.waits.thread_id, now):
                report.recent_steps.cpu.CopyFrom(delay)
        if self._symptoms:
            self._symptoms.fill(report, self._setup, status, now)
        self.captures.fill(report.profile)
        report.profile.unavailable_reason = clean(self._explain_absence(now), MAX_REASON_LENGTH)
        report.profile.activity_problem = clean(self._sampler.activity_problem(now))
        report.activity.milestone_step = self._steps.milestone.steps
        report.activity.milestone_tokens = self._steps.milestone.tokens
        # Saved first, so that a restarted agent never reports less than this one did.
        self._state.change(
            lambda state: state._replace(sequence=report.sequence, ledger=ledger.save())
        )
        return report

    def _explain_absence(self, now: float) -> str:
        """Rank 0 also logs the reason."""
        if not self.has_steps:
            return ""
        setup, sampler = self._setup, self._sampler
        reason = explain_absence(
            setup, sampler.info, sampler.problem(now), self._peaks, self._ledger
        )
        if self._rank == 0:
            self._log.warn_once("note", setup.workload.note)
            if reason not in setup.logged_problems:
                self._log.warn_once(f"reason {reason[:12]}", reason)
        return reason

    def _is_launcher(self) -> bool:
        """Whether the trainer only starts the ranks, as the parent of `mp.spawn` does."""
        has_steps = self._ledger.last_step.steps or self._channel.newest_step(0)
        return self._world_size == 1 and not has_steps and self._trainer.has_reporting_child()

    def _follow_setup(self, wait_seconds: float) -> None:
        self._setup = self._channel.setup.read()
        hint = self._hint()
        if self._sampler.follow(hint) or self._profiled_setup is None:
            self._sampler.settled.wait(wait_seconds)
        gpu = self._sampler.info
        if self._profiled_setup is not self._setup or self._profiled_gpu != gpu:
            if gpu and self._profiled_gpu and gpu.uuid != self._profiled_gpu.uuid:
                self._ledger.forget_gpu()
            self._profiled_setup, self._profiled_gpu = self._setup, gpu
            self._peaks = make_peak_model(self._setup, gpu, self._catalogue)
            self._profile = make_profile(self._setup, gpu, self._peaks)

    def _hint(self) -> GpuHint:
        cuda, local_rank = self._setup.cuda, self._setup.placement.local_rank
        if local_rank is None and self._world_size == 1:
            local_rank = 0
        return GpuHint(cuda.uuid, cuda.ordinal, local_rank)

    def _read_gpu(self, now: float) -> pb.GpuReading:
        reading, energy_joules = self._sampler.reading(now)
        if energy_joules is not None:
            self._ledger.add_energy(energy_joules, now)
        step_clock_hz, reading.step_reasons = self._ledger.recent.mean()
        if step_clock_hz is not None:
            reading.step_clock_hertz = step_clock_hz
        return reading
