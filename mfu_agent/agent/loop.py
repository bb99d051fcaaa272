"""The agent's main loop: once a second, it prices new steps and reports."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mfu_agent import __version__
from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.gpu.backend import Gpu, GpuHint
from mfu_agent.agent.gpu.sampler import Sampler
from mfu_agent.agent.host.activity import describe_activity, describe_ending, milestone
from mfu_agent.agent.host.job import Job, clean
from mfu_agent.agent.host.trainer_process import Trainer
from mfu_agent.agent.profile import explain_absence, make_profile, make_tariff
from mfu_agent.agent.report_schedule import Pacer
from mfu_agent.agent.uplink import Uplink
from mfu_agent.channel.memory import RING_SLOTS, Channel
from mfu_agent.devices import Catalogue
from mfu_agent.wire import pb
from mfu_agent.wire.credentials import ClientCredentials
from mfu_agent.wire.vocabulary import MAX_REASON_LENGTH

if TYPE_CHECKING:
    from mfu_agent.channel.memory import StepTotals

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
DELIVERY_SECONDS = 3.0
_RECORDS_PER_SECOND = 20  # Faster steps are priced in groups, which keeps the agent's cost flat.
_FIRST_SAMPLE_SECONDS = 5.0
_PATIENCE_SECONDS = 10.0


class Agent:
    def __init__(
        self,
        channel: Channel,
        trainer: Trainer,
        job: Job,
        open_gpu: Callable[[GpuHint], Gpu],
        catalogue: Catalogue,
        *,
        simulated: bool = False,
    ) -> None:
        self._channel, self._trainer, self._job = channel, trainer, job
        self._catalogue, self._simulated = catalogue, simulated
        self._plan = channel.plan.read()
        self._rank, self._world_size, _ = self._plan["placement"]
        self._sampler = Sampler(open_gpu, self._hint())
        self._ledger = Ledger(self._world_size, trainer.started)
        self._pacer = Pacer()
        self._priced_for: tuple[Any, Any] = (None, None)
        self._milestone = (0, 0.0)
        self._signalled = False
        self._saving = threading.Lock()
        # What an earlier agent of this rank left, if there was one.
        self._saved = {"sequence": 0, "acknowledged": b"", "said": [], **channel.saved.read()}
        channel.figures.read()
        if "ledger" in self._saved:
            self._ledger.restore(self._saved["ledger"])

    def run(self, addresses: Sequence[str], credentials: ClientCredentials) -> None:
        """Reports until the trainer ends, and then delivers that."""
        acknowledged = pb.Totals.FromString(self._saved["acknowledged"])
        uplink = Uplink(addresses, credentials, self._identify, acknowledged, self._on_response)
        try:
            while not self._tick(uplink):
                if uplink.failing_since and (
                    uplink.refused or time.monotonic() - uplink.failing_since > _PATIENCE_SECONDS
                ):
                    self._say_unreachable(addresses[0], uplink, "Totals are kept until it does.")
                self._trainer.wait(TICK_SECONDS)
            # The trainer waits 2 s at most, and its last line of output should be ours to read.
            if not uplink.flush(1.0):
                if uplink.problem and not self._saved["acknowledged"]:
                    self._say_unreachable(addresses[0], uplink, "Nothing was reported.")
                if not uplink.flush(DELIVERY_SECONDS - 1.0):
                    self._say_unreachable(addresses[0], uplink, "The last steps were not reported.")
        finally:
            uplink.close()
            self._sampler.stop()

    def _tick(self, uplink: Uplink) -> bool:
        """True once the trainer has ended."""
        # The ending, the steps and their plan are read in the reverse of the order of writing.
        status = self._channel.status.read()
        ended = bool(status.get("ending") or self._trainer.died)
        if self._trainer.died and not self._trainer.signalled():
            time.sleep(0.05)
        records = self._read_steps()
        if records and not ended and self._ledger.is_too_early(records[0], time.monotonic()):
            records = []
        self._follow_plan(wait_seconds=1.0 if ended else _FIRST_SAMPLE_SECONDS)
        ledger, sampler = self._ledger, self._sampler
        now = time.monotonic()
        ledger.clocks.extend(sampler.take_samples())
        ledger.add_status(status, now)
        ledger.add_steps(records, self._tariff)
        gpu = self._read_gpu(now)
        reason = explain_absence(
            self._plan, sampler.info, sampler.problem(now), self._tariff, ledger
        )
        if not ledger.totals.steps:
            reason = ""
        elif self._rank == 0:
            self._say("note", self._plan["note"])
            if reason not in (self._plan["said"] or ()):
                self._say(f"reason {reason[:12]}", reason)
        signalled, self._signalled = self._signalled, bool(self._trainer.signalled())
        due = self._pacer.is_due(now, uplink.interval_seconds, gpu)
        if not (due or ended or signalled != self._signalled or uplink.failing_since):
            return False
        report = pb.ReportRequest(
            sequence=self._saved["sequence"] + 1,
            profile=self._profile,
            totals=ledger.totals,
            gpu=gpu,
            activity=describe_activity(status, ledger, self._trainer, now),
            ending=describe_ending(status, self._trainer, now) if ended else None,
        )
        report.profile.unavailable_reason = clean(reason, MAX_REASON_LENGTH)
        report.activity.milestone_step, report.activity.milestone_tokens = self._milestone
        # Saved first, so that a restarted agent never reports less than this one did.
        self._save(sequence=report.sequence, ledger=ledger.save())
        uplink.send(report)
        return ended

    def _follow_plan(self, wait_seconds: float) -> None:
        self._plan = self._channel.plan.read()
        hint = self._hint()
        if self._sampler.follow(hint) or self._priced_for[0] is None:
            self._sampler.settled.wait(wait_seconds)
        gpu = self._sampler.info
        if self._priced_for[0] is not self._plan or self._priced_for[1] != gpu:
            if gpu and self._priced_for[1] and gpu.uuid != self._priced_for[1].uuid:
                self._ledger.clocks.forget_before(math.inf)  # They were another GPU's.
            self._priced_for = (self._plan, gpu)
            self._tariff = make_tariff(self._plan, gpu, self._catalogue)
            self._profile = make_profile(self._plan, gpu, self._tariff)
            self._ledger.add_energy(None)

    def _hint(self) -> GpuHint:
        cuda, local_rank = self._plan["cuda"], self._plan["placement"][2]
        if local_rank is None and self._world_size == 1:
            local_rank = 0
        return GpuHint(cuda.get("uuid", ""), cuda.get("index"), local_rank)

    def _read_steps(self) -> list[StepTotals]:
        last, last_end = self._ledger.cursor[0], self._ledger.cursor[6]
        newest = self._channel.newest_step(last)
        if newest == last:
            return []
        allowed = _RECORDS_PER_SECOND * max(round(time.monotonic() - last_end), 1)
        stride = -((last - newest) // allowed)
        wanted = range(newest, max(last, newest - RING_SLOTS // 2), -stride)
        slots = (self._channel.read_slot(step) for step in wanted)
        records = sorted({record for record in slots if record and record[0] > last})
        mark = milestone(newest)
        if mark != self._milestone[0]:
            record = self._channel.read_slot(mark)
            if record and record[0] == mark:
                self._milestone = (mark, record[1])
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
            incarnation=self._plan["incarnation"],
            rank=self._rank,
            world_size=self._world_size,
            hostname=job.hostname,
            job_id=job.job_id,
            namespace=job.namespace,
            user=job.user,
            simulated=self._simulated,
            process_age_seconds=time.monotonic() - self._trainer.started,
            agent_version=__version__,
        )

    def _on_response(self, response: pb.ReportResponse, totals: pb.Totals) -> None:
        self._save(acknowledged=totals.SerializeToString())
        expires = time.monotonic() + 3 * response.interval_seconds + 5
        self._channel.figures.write({"figures": dict(response.figures), "expires": expires})

    def _save(self, **changes: Any) -> None:
        with self._saving:
            self._saved = {**self._saved, **changes}
            self._channel.saved.write(self._saved)

    def _say(self, key: str, message: str) -> None:
        said = self._saved["said"]
        if message and key not in said and len(said) < 20:
            self._save(said=[*said, key])
            log.warning("%s", message)

    def _say_unreachable(self, address: str, uplink: Uplink, outcome: str) -> None:
        problem = uplink.problem or "it does not answer"
        if self._rank == 0:
            self._say(
                "uplink",
                f"The aggregator at {address} takes no reports ({problem}): check "
                f"MFU_AGENT_ADDRESS, or run `mfu-agent doctor`. {outcome}",
            )
        elif self._rank == self._world_size - 1 and not self._plan["address"]:
            waited = time.monotonic() - (uplink.failing_since or time.monotonic())
            if waited > 6 * _PATIENCE_SECONDS and not self._saved["acknowledged"]:
                self._say(
                    "uplink",
                    f"Rank 0 hosts no aggregator at {address} ({problem}): call mfu_agent.init "
                    "on rank 0 too, or set MFU_AGENT_ADDRESS.",
                )
