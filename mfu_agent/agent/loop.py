"""The agent's main loop: it ticks once a second until the trainer ends, and then delivers that."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from mfu_agent.agent.captures import CaptureWatch
from mfu_agent.agent.gpu.backend import Gpu, GpuHint
from mfu_agent.agent.host.command import describe_command, name_experiment
from mfu_agent.agent.host.job import Job
from mfu_agent.agent.host.trainer_process import WatchedProcess
from mfu_agent.agent.job_log import JobLog
from mfu_agent.agent.reporter import Reporter
from mfu_agent.agent.saved_state import SavedState
from mfu_agent.agent.uplink import Uplink
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import RunFigures
from mfu_agent.devices import Catalogue
from mfu_agent.version import __version__
from mfu_agent.wire import pb
from mfu_agent.wire.credentials import ClientCredentials

TICK_SECONDS = 1.0
DELIVERY_SECONDS = 3.0
_PATIENCE_SECONDS = 10.0
_SUMMARY_SECONDS = 1.5  # For the other ranks to end too.
_SUMMARY_RETRY_SECONDS = 0.05


class Agent:
    def __init__(
        self,
        channel: Channel,
        trainer: WatchedProcess,
        job: Job,
        open_gpu: Callable[[GpuHint], Gpu],
        catalogue: Catalogue,
        *,
        trainer_pid: int | None = None,
        simulated: bool = False,
        captures: CaptureWatch | None = None,
    ) -> None:
        self._channel, self._trainer, self._job = channel, trainer, job
        self._simulated, self._credentials = simulated, ClientCredentials()
        self._is_init = trainer_pid == 1
        self._response = pb.ReportResponse()  # The newest.
        self._state = SavedState(channel.agent_state)
        self._log = JobLog(channel.setup.read(), self._state)
        captures = captures or CaptureWatch(channel, job)
        self._reporter = Reporter(
            channel, trainer, open_gpu, catalogue, self._state, self._log, trainer_pid, captures
        )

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
        self._credentials = credentials
        uplink = Uplink(
            addresses, self._find_credentials, self._identify, acknowledged, self._on_response
        )
        try:
            while not self._reporter.tick(uplink):
                if uplink.failing_since and (
                    uplink.refused or time.monotonic() - uplink.failing_since > _PATIENCE_SECONDS
                ):
                    self._warn_unreachable(addresses[0], uplink, "No step is lost meanwhile.")
                elif log_by and not uplink.failing_since:
                    self._announce(addresses[0])
                self._trainer.wait(TICK_SECONDS)
            if self._deliver(addresses[0], uplink) and log_by and not self.has_withdrawn:
                self._announce(addresses[0])
                self._log_summary(uplink, log_by())
            if self._reporter.captures.finish(_PATIENCE_SECONDS):
                self._reporter.tick(uplink)
                uplink.flush(1.0)
        finally:
            uplink.close()
            self._reporter.close()

    def _deliver(self, address: str, uplink: Uplink) -> bool:
        # The trainer waits 2 s at most, and its last line of output should be ours to read.
        if uplink.flush(1.0):
            return True
        if self.has_withdrawn:
            return uplink.flush(DELIVERY_SECONDS - 1.0)
        if uplink.problem and not self._state.value.acknowledged_totals:
            self._warn_unreachable(address, uplink, "Nothing was reported.")
        # After a short run, rank 0's agent may still be starting the job's own aggregator.
        is_early = not (self._channel.setup.read().address or self._state.value.acknowledged_totals)
        if uplink.flush(_PATIENCE_SECONDS if is_early else DELIVERY_SECONDS - 1.0):
            return True
        self._warn_unreachable(address, uplink, "The last steps were not reported.")
        return False

    def _find_credentials(self) -> ClientCredentials:
        """The ranks agree on their own secret once they have a process group."""
        token = self._credentials.token or self._channel.setup.read().secret
        return dataclasses.replace(self._credentials, token=token)

    def _warn_unreachable(self, address: str, uplink: Uplink, outcome: str) -> None:
        """With no secret, the job's own aggregator is out of reach on purpose, and says so."""
        is_expected = self._job.one_node or self._channel.setup.read().address
        if is_expected or self._find_credentials().token:
            self._log.warn_unreachable(address, uplink, outcome)

    def _announce(self, address: str) -> None:
        """A process that is alone and has not stepped may only be about to spawn the ranks."""
        if self._channel.setup.read().placement.world_size > 1 or self._reporter.has_steps:
            self._log.announce(self._job.run, address)

    def _log_summary(self, uplink: Uplink, log_by: float) -> None:
        """Asks again until the other ranks have ended too. An older aggregator sends none."""
        deadline = min(log_by, time.monotonic() + _SUMMARY_SECONDS)
        while self._response.summary and not self._response.summary_is_final:
            if time.monotonic() + _SUMMARY_RETRY_SECONDS >= deadline:
                break
            time.sleep(_SUMMARY_RETRY_SECONDS)
            self._reporter.tick(uplink)
            uplink.flush(deadline - time.monotonic())
        self._log.summarise(self._response.summary)

    def _identify(self) -> pb.Identity:
        job, setup = self._job, self._channel.setup.read()
        return pb.Identity(
            run=job.run,
            attempt=job.attempt,
            incarnation=setup.incarnation,
            rank=setup.placement.rank,
            world_size=setup.placement.world_size,
            hostname=job.hostname,
            job_id=job.job_id,
            namespace=job.namespace,
            user=job.user,
            simulated=self._simulated,
            process_age_seconds=time.monotonic() - max(self._trainer.started, setup.began_at),
            agent_version=__version__,
            master=job.master,
            command=describe_command(setup),
            experiment=name_experiment(setup),
            resumes_experiment=setup.trial.is_resumed,
            is_init=self._is_init,
        )

    def _on_response(self, response: pb.ReportResponse, totals: pb.Totals) -> None:
        self._response = response
        self._state.change(
            lambda state: state._replace(acknowledged_totals=totals.SerializeToString())
        )
        self._reporter.acknowledged_steps = totals.steps
        fresh_seconds = (
            math.inf if self._reporter.finished_at else 3 * response.interval_seconds + 5
        )
        expires_at = time.monotonic() + fresh_seconds
        self._channel.figures.write(RunFigures(dict(response.figures), expires_at))
