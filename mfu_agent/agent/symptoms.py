"""Adds to reports what only the outside shows: a pause, a slow line, a leak, a fault, a death."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from mfu_agent.agent.gpu.health import HealthWatch, describe_gpu_state
from mfu_agent.agent.gpu.sampler import Sampler
from mfu_agent.agent.growth import Climb
from mfu_agent.agent.hardware_log import HardwareLog
from mfu_agent.agent.host.background import Background
from mfu_agent.agent.host.infiniband import PortWatch
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.host.memory import MemoryWatch
from mfu_agent.agent.stacks.flight_recorder import remove_own_pipe
from mfu_agent.agent.stacks.frames import make_stack
from mfu_agent.agent.stacks.host_code import HostCodeWatch
from mfu_agent.agent.stacks.pause import PauseWatch
from mfu_agent.agent.stacks.py_spy import RawFrame
from mfu_agent.channel.messages import FatalException, RankSetup, StepTotals, TrainerStatus
from mfu_agent.channel.process import is_running
from mfu_agent.settings.table import STACKS
from mfu_agent.wire import pb

log = logging.getLogger(__name__)

_PORT_SECONDS = 15.0
_STEPPING_SECONDS = 5.0
_POOL_SECONDS = 1.5  # Every other tick.
_DUMP_WAIT_SECONDS = 0.5
_HEALTH_WAIT_SECONDS = 0.4  # The sampler takes a request within one of its periods.


class SymptomReader:
    def __init__(
        self, pid: int, sampler: Sampler, proc: str = "/proc", sysfs: str = "/sys"
    ) -> None:
        self._pid, self._sampler = pid, sampler
        self._hardware = HardwareLog()
        self._health = HealthWatch(self._hardware)
        self._memory = MemoryWatch(pid, proc, f"{sysfs}/fs/cgroup")
        self._climbs: dict[str, Climb] = {}
        self._growth: list[pb.MemoryGrowth] = []
        self._pools_read_at = -math.inf
        self._ports = PortWatch(self._hardware, sysfs)
        self._port_reader, self._ports_read_at = Background("InfiniBand's counters"), -math.inf
        self._pause_watch = PauseWatch(pid, STACKS.read(), self._read_gpu_state)
        self.host_code = HostCodeWatch(pid)
        self._pause: pb.Pause | None = None
        self._has_read_last_health = False
        self._failed_parts: set[str] = set()

    @property
    def is_at_debugger(self) -> bool:
        return self._pause is not None and self._pause.state == "debugger"

    def prepare_for_failure(self) -> None:
        """The Xid behind a death is only a moment old, so the GPU is read once more."""
        if not self._has_read_last_health:
            self._has_read_last_health = True
            self._sampler.read_health_now(_HEALTH_WAIT_SECONDS)

    def close(self, setup: RankSetup) -> None:
        if not is_running(self._pid):
            remove_own_pipe(setup.recorder)

    def watch(
        self, setup: RankSetup, status: TrainerStatus, last_step: StepTotals, over: bool, now: float
    ) -> None:
        """Called at each tick. `over` says that no step is expected."""
        with self._contained("memory"):
            self._memory.read(now)
            # What grows while no step is taken, such as a checkpoint's copy, is no leak.
            is_due = now - self._pools_read_at > _POOL_SECONDS
            if is_due and last_step.steps and last_step.ended_at > self._pools_read_at and not over:
                self._follow_pools(status, now)
        with self._contained("hardware"):
            is_stepping = last_step.steps > 0 and now - last_step.ended_at < _STEPPING_SECONDS
            for uuid, health in self._sampler.take_health():
                self._health.take(uuid, health, is_stepping, now)
                self.host_code.see_gpu(health.busy_ratio if is_stepping else None)
            # The ports are the host's, so one of its ranks reads them.
            if not setup.placement.local_rank and now - self._ports_read_at > _PORT_SECONDS:
                self._ports_read_at = now
                self._port_reader.start(lambda: self._ports.read(now))
        was_paused, self._pause = self._pause is not None, None
        with self._contained("pauses"):
            if over and was_paused:
                self._pause_watch.read_last_dump(setup, _DUMP_WAIT_SECONDS)
            elif not over:
                self._pause = self._pause_watch.follow(last_step, setup, status, now)

    def fill(
        self, report: pb.ReportRequest, setup: RankSetup, status: TrainerStatus, now: float
    ) -> None:
        with self._contained("the host's code"):
            self.host_code.fill(report, setup, now)
        if self._pause is not None:
            report.pause.CopyFrom(self._pause)
        if (collectives := self._pause_watch.collectives) is not None:
            report.collectives.CopyFrom(collectives)
        report.memory_growth.extend(self._growth)
        report.hardware_events.extend(self._hardware.describe(now))
        if report.ending.kind in (pb.ENDING_KIND_EXCEPTION, pb.ENDING_KIND_KILLED):
            with self._contained("the failure"):
                failure = status.ending.failure if status.ending else None
                self._explain(report.ending, failure or FatalException(), now)

    @contextmanager
    def _contained(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Steps and tokens must go on.
            if part not in self._failed_parts:
                self._failed_parts.add(part)
                log.warning("Watching %s met an internal error: %r", part, error)

    def _follow_pools(self, status: TrainerStatus, now: float) -> None:
        gpu_bytes, gpu_limit_bytes = self._sampler.recent_memory()
        pools = self._memory.read_pools()
        pools["gpu"] = gpu_bytes - status.spare_gpu_bytes, gpu_limit_bytes
        found = (
            self._climbs.setdefault(pool, Climb(pool)).add(used, limit, now)
            for pool, (used, limit) in pools.items()
            if used > 0 and limit
        )
        self._growth, self._pools_read_at = list(filter(None, found)), now

    def _explain(self, ending: pb.Ending, failure: FatalException, now: float) -> None:
        ending.gpu_memory_bytes, ending.gpu_memory_limit_bytes = self._sampler.recent_memory()
        is_kill = ending.kind == pb.ENDING_KIND_KILLED and ending.detail in ("SIGKILL", "")
        if is_kill or failure.cause == "worker_killed":
            ending.cause = "host_oom" if self._memory.has_seen_kill(now) else ""
        else:
            ending.cause = failure.cause
        ending.message = clean(failure.message)
        if failure.frames:
            ending.stack.CopyFrom(make_stack([RawFrame(*frame) for frame in failure.frames]))
        ending.host_memory_bytes = self._memory.resident_bytes()
        ending.host_memory_limit_bytes = self._memory.limit_bytes

    def _read_gpu_state(self) -> str:
        health = self._sampler.read_health_now(_HEALTH_WAIT_SECONDS)
        return describe_gpu_state(health) if health else ""
