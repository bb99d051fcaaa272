"""The agent's main loop: once a second, it takes in new steps and reports."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence

from mfu_agent import __version__
from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.gpu.backend import Gpu, GpuHint, GpuInfo
from mfu_agent.agent.gpu.sampler import Sampler
from mfu_agent.agent.host.activity import describe_activity, describe_ending, milestone
from mfu_agent.agent.host.cpu_delay import CpuDelay
from mfu_agent.agent.host.job import Job, clean
from mfu_agent.agent.host.trainer_process import Trainer
from mfu_agent.agent.job_log import JobLog
from mfu_agent.agent.observer import Observer
from mfu_agent.agent.profile import explain_absence, make_peak_model, make_profile
from mfu_agent.agent.report_schedule import ReportSchedule
from mfu_agent.agent.saved_state import SavedState
from mfu_agent.agent.uplink import Uplink
from mfu_agent.channel.memory import RING_SLOTS, Channel
from mfu_agent.channel.messages import (
    AgentPresence,
    Ending,
    RankSetup,
    RunFigures,
    StepTotals,
)
from mfu_agent.devices import Catalogue
from mfu_agent.limits import WARM_UP_STEPS
from mfu_agent.wire import pb
from mfu_agent.wire.credentials import ClientCredentials
from mfu_agent.wire.vocabulary import MAX_REASON_LENGTH

TICK_SECONDS = 1.0
DELIVERY_SECONDS = 3.0
_RECORDS_PER_SECOND = 20  # Of the steps that are too many to be read one by one.
_FIRST_SAMPLE_SECONDS = 5.0
_PATIENCE_SECONDS = 10.0
_SUMMARY_SECONDS = 1.5  # For the other ranks to end too.
_SUMMARY_RETRY_SECONDS = 0.05


class Agent:
    def __init__(
        self,
        channel: Channel,
        trainer: Trainer,
        job: Job,
        open_gpu: Callable[[GpuHint], Gpu],
        catalogue: Catalogue,
        *,
        trainer_pid: int | None = None,
        simulated: bool = False,
    ) -> None:
        self._channel, self._trainer, self._job = channel, trainer, job
        self._catalogue, self._simulated = catalogue, simulated
        self._setup = channel.setup.read()
        self._rank, self._world_size = self._setup.placement.rank, self._setup.placement.world_size
        self._sampler = Sampler(open_gpu, self._hint())
        self._observer = Observer(trainer_pid, self._sampler) if trainer_pid else None
        self._ledger = Ledger(self._world_size, trainer.started)
        self._schedule = ReportSchedule()
        self._cpu, self._cpu_read_at_step = CpuDelay(), 0
        self._profiled_setup: RankSetup | None = None
        self._profiled_gpu: GpuInfo | None = None
        self._milestone = StepTotals()
        self._signalled = False
        self._acknowledged_steps = 0
        self._finished_at: float | None = None
        self._response = pb.ReportResponse()  # The newest.
        self._state = SavedState(channel.agent_state)
        self._log = JobLog(self._setup, self._state)
        if self._state.value.ledger:
            self._ledger.restore(self._state.value.ledger)

    @property
    def has_withdrawn(self) -> bool:
        """Whether the trainer turned out not to be this rank."""
        ending = self._channel.status.read().ending
        is_launcher = self._channel.presence.read().has_withdrawn
        return is_launcher or (ending is not None and ending.kind == "withdrawn")

    def run(
        self,
        addresses: Sequence[str],
        credentials: ClientCredentials,
        log_by: Callable[[], float] | None = None,
    ) -> None:
        """Reports until the trainer ends, and then delivers that.

        With `log_by`, which tells when the job's log closes, the agent also logs where it reports
        and the aggregator's summary.
        """
        acknowledged = pb.Totals.FromString(self._state.value.acknowledged_totals)
        uplink = Uplink(addresses, credentials, self._identify, acknowledged, self._on_response)
        try:
            while not self._tick(uplink):
                if uplink.failing_since and (
                    uplink.refused or time.monotonic() - uplink.failing_since > _PATIENCE_SECONDS
                ):
                    self._log.warn_unreachable(
                        addresses[0], uplink, "Totals are kept until it does."
                    )
                elif log_by and not uplink.failing_since:
                    self._announce(addresses[0])
                self._trainer.wait(TICK_SECONDS)
            if self._deliver(addresses[0], uplink) and log_by and not self.has_withdrawn:
                self._announce(addresses[0])
                self._log_summary(uplink, log_by())
        finally:
            uplink.close()
            self._sampler.stop()

    def _deliver(self, address: str, uplink: Uplink) -> bool:
        # The trainer waits 2 s at most, and its last line of output should be ours to read.
        if uplink.flush(1.0):
            return True
        if self.has_withdrawn:
            return uplink.flush(DELIVERY_SECONDS - 1.0)
        if uplink.problem and not self._state.value.acknowledged_totals:
            self._log.warn_unreachable(address, uplink, "Nothing was reported.")
        # After a short run, rank 0's agent may still be starting the job's own aggregator.
        is_early = not (self._setup.address or self._state.value.acknowledged_totals)
        if uplink.flush(_PATIENCE_SECONDS if is_early else DELIVERY_SECONDS - 1.0):
            return True
        self._log.warn_unreachable(address, uplink, "The last steps were not reported.")
        return False

    def _announce(self, address: str) -> None:
        """A process that is alone and has not stepped may only be about to spawn the ranks."""
        if self._world_size > 1 or self._ledger.totals.steps:
            self._log.announce(self._job.run, address)

    def _log_summary(self, uplink: Uplink, log_by: float) -> None:
        """Asks again until the other ranks have ended too. An older aggregator sends none."""
        deadline = min(log_by, time.monotonic() + _SUMMARY_SECONDS)
        while self._response.summary and not self._response.summary_is_final:
            if time.monotonic() + _SUMMARY_RETRY_SECONDS >= deadline:
                break
            time.sleep(_SUMMARY_RETRY_SECONDS)
            self._tick(uplink)
            uplink.flush(deadline - time.monotonic())
        self._log.summarise(self._response.summary)

    def _tick(self, uplink: Uplink) -> bool:
        """True once the trainer has ended."""
        # The ending, the steps and their set-up are read in the reverse of the order of writing.
        status = self._channel.status.read()
        if not status.ending and self._is_launcher():
            status = status._replace(ending=Ending("withdrawn", "", time.monotonic()))
            self._channel.presence.write(AgentPresence(os.getpid(), has_withdrawn=True))
        ended = bool(status.ending or self._trainer.died)
        if self._trainer.died and not self._trainer.signalled():
            time.sleep(0.05)
        if self._observer and (status.ending.failure if status.ending else self._trainer.died):
            self._observer.prepare_for_failure()
        records = self._read_steps()
        if (
            records
            and not (ended or status.finished_at)
            and self._ledger.is_too_early(records[0], time.monotonic())
        ):
            records = []
        self._follow_setup(wait_seconds=1.0 if ended else _FIRST_SAMPLE_SECONDS)
        ledger, sampler = self._ledger, self._sampler
        now = time.monotonic()
        ledger.clocks.extend(sampler.take_samples())
        ledger.add_status(self._channel.status.read(), now)  # It names every phase of these steps.
        ledger.add_steps(records, self._peaks)
        gpu = self._read_gpu(now)
        if self._observer:
            is_over = ended or bool(status.finished_at)
            self._observer.watch(self._setup, status, ledger.last_step, is_over, now)
        reason = explain_absence(
            self._setup, sampler.info, sampler.problem(now), self._peaks, ledger
        )
        if not ledger.totals.steps:
            reason = ""
        elif self._rank == 0:
            self._log.warn_once("note", self._setup.workload.note)
            if reason not in self._setup.logged_problems:
                self._log.warn_once(f"reason {reason[:12]}", reason)
        signalled, self._signalled = self._signalled, bool(self._trainer.signalled())
        due = self._schedule.is_due(now, uplink.interval_seconds, gpu) or uplink.failing_since
        # Once the loop has finished there is nothing more to say, until it resumes or crashes.
        finished_at, self._finished_at = self._finished_at, status.finished_at
        is_news = finished_at != status.finished_at or signalled != self._signalled
        if finished_at and not is_news and not records and not status.ending:
            return ended
        if not (due or ended or is_news or finished_at):
            return False
        report = pb.ReportRequest(
            sequence=self._state.value.sequence + 1,
            profile=self._profile,
            gpu=gpu,
            activity=describe_activity(status, ledger, self._trainer, now),
            ending=describe_ending(status, ledger, self._trainer, now)
            if ended or status.finished_at
            else None,
        )
        ledger.fill(report, self._acknowledged_steps)
        if ledger.totals.steps > self._cpu_read_at_step:
            self._cpu_read_at_step = ledger.totals.steps
            if delay := self._cpu.measure(self._setup.waits.thread_id, now):
                report.recent_steps.cpu.CopyFrom(delay)
        if self._observer:
            self._observer.fill(report, status, now)
        report.profile.unavailable_reason = clean(reason, MAX_REASON_LENGTH)
        report.activity.milestone_step = self._milestone.steps
        report.activity.milestone_tokens = self._milestone.tokens
        # Saved first, so that a restarted agent never reports less than this one did.
        self._state.change(
            lambda state: state._replace(sequence=report.sequence, ledger=ledger.save())
        )
        uplink.send(report)
        return ended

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
                self._ledger.clocks.forget_before(math.inf)  # They were another GPU's.
            self._profiled_setup, self._profiled_gpu = self._setup, gpu
            self._peaks = make_peak_model(self._setup, gpu, self._catalogue)
            self._profile = make_profile(self._setup, gpu, self._peaks)
            self._ledger.add_energy(None)

    def _hint(self) -> GpuHint:
        cuda, local_rank = self._setup.cuda, self._setup.placement.local_rank
        if local_rank is None and self._world_size == 1:
            local_rank = 0
        return GpuHint(cuda.uuid, cuda.ordinal, local_rank)

    def _read_steps(self) -> list[StepTotals]:
        last, last_end = self._ledger.last_step.steps, self._ledger.last_step.ended_at
        newest = self._channel.newest_step(last)
        if newest == last:
            return []
        allowed = _RECORDS_PER_SECOND * max(round(time.monotonic() - last_end), 1)
        stride = -((last - newest) // allowed)
        wanted = {
            *range(newest, max(last, newest - RING_SLOTS // 2), -stride),
            *range(max(last + 1, newest - self._ledger.recent_steps.capacity), newest),
            *range(last + 1, min(newest, WARM_UP_STEPS + 2)),
        }
        slots = (self._channel.read_slot(step) for step in wanted)
        records = sorted({record for record in slots if record and record.steps > last})
        mark = milestone(newest)
        if mark != self._milestone.steps:
            record = self._channel.read_slot(mark)
            if record and record.steps == mark:
                self._milestone = record
        return records

    def _read_gpu(self, now: float) -> pb.GpuReading:
        reading, energy_joules = self._sampler.reading(now)
        if energy_joules is not None:
            self._ledger.add_energy(energy_joules)
        step_clock_hz, reading.step_reasons = self._ledger.recent.mean()
        if step_clock_hz is not None:
            reading.step_clock_hertz = step_clock_hz
        return reading

    def _identify(self) -> pb.Identity:
        job = self._job
        return pb.Identity(
            run=job.run,
            attempt=job.attempt,
            incarnation=self._setup.incarnation,
            rank=self._rank,
            world_size=self._world_size,
            hostname=job.hostname,
            job_id=job.job_id,
            namespace=job.namespace,
            user=job.user,
            simulated=self._simulated,
            process_age_seconds=time.monotonic() - max(self._trainer.started, self._setup.began_at),
            agent_version=__version__,
            master=job.master,
        )

    def _on_response(self, response: pb.ReportResponse, totals: pb.Totals) -> None:
        self._response = response
        self._state.change(
            lambda state: state._replace(acknowledged_totals=totals.SerializeToString())
        )
        self._acknowledged_steps = totals.steps
        fresh_seconds = math.inf if self._finished_at else 3 * response.interval_seconds + 5
        expires_at = time.monotonic() + fresh_seconds
        self._channel.figures.write(RunFigures(dict(response.figures), expires_at))
