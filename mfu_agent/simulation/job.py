"""Simulated training jobs under real agents, for the demo."""

from __future__ import annotations

import math
import os
import random
import threading
import time

from mfu_agent.agent.host.job import Job
from mfu_agent.agent.host.trainer_process import Death
from mfu_agent.agent.loop import Agent
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import WaitNotes
from mfu_agent.devices import load_catalogue
from mfu_agent.simulation import workload
from mfu_agent.simulation.capture import SimulatedCapture
from mfu_agent.simulation.gpu import SimulatedGpu
from mfu_agent.wire.credentials import ClientCredentials

RUN = "demo-simulated"
RANKS = 8
BOUND_RUN = "demo-lower-bound"
_UNCOUNTED = "the kernel of a simulated FusedExperts layer is not counted"
HOT_RANK, SLOW_LOADER_RANK = 5, 2
_LOADER_SECONDS = 0.15
_GPUS_PER_HOST = 4
_TOKENS = 4096  # For each rank and step.


class _Trainer:
    """Stands where an agent expects its trainer's process."""

    died: Death | None = None

    def __init__(self, ended: threading.Event) -> None:
        self.started, self._ended = time.monotonic(), ended

    def wait(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            self.died = Death(time.monotonic(), 0)

    def signalled(self) -> None:
        return None

    def is_stopped(self) -> bool:
        return False

    def has_reporting_child(self) -> bool:
        return False


class SimulatedJob:
    """Each step takes as long as its slowest GPU needs, once every rank has its batch."""

    def __init__(
        self,
        address: str,
        run: str,
        overheat_at: float = math.inf,
        slow_loader_at: float = math.inf,
    ) -> None:
        """The faults begin after so many seconds. BOUND_RUN has one GPU, and only a bound."""
        self._gpus = [SimulatedGpu(rank) for rank in range(1 if run == BOUND_RUN else RANKS)]
        self._channels = [Channel() for _ in self._gpus]
        self._stopping, self._ended = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._train, args=(overheat_at, slow_loader_at))]
        catalogue, attempt = load_catalogue(), os.urandom(8).hex()
        for rank, (gpu, channel) in enumerate(zip(self._gpus, self._channels, strict=True)):
            setup = workload.setup(rank, len(self._gpus))
            counted = setup.workload._replace(uncounted=_UNCOUNTED if run == BOUND_RUN else "")
            channel.setup.write(setup._replace(waits=WaitNotes(loader_workers=2), workload=counted))
            host = f"sim-node{rank // _GPUS_PER_HOST}"
            job = Job(run, attempt, host, "", "", "demo", False, "", ())
            captures = SimulatedCapture(channel, job) if (run, rank) == (RUN, 0) else None
            agent = Agent(
                channel,
                _Trainer(self._ended),
                job,
                gpu.open,
                catalogue,
                simulated=True,
                captures=captures,
            )
            self._threads.append(
                threading.Thread(target=agent.run, args=([address], ClientCredentials()))
            )
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def finish(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(5)

    def _train(self, overheat_at: float, slow_loader_at: float) -> None:
        began = last = time.monotonic()
        steps, loading_seconds, rng = 0, 0.0, random.Random(0)
        while True:
            if last - began >= overheat_at:
                self._gpus[HOT_RANK].hot = True
            wait_seconds = _LOADER_SECONDS if last - began >= slow_loader_at else 0.0
            slowest = min(gpu.clock_hz for gpu in self._gpus)
            work_seconds = workload.step_seconds(_TOKENS, slowest) * rng.uniform(0.99, 1.01)
            own_seconds = {gpu: workload.step_seconds(_TOKENS, gpu.clock_hz) for gpu in self._gpus}
            for gpu in self._gpus:
                gpu.busy_ratio = own_seconds[gpu] / (wait_seconds + work_seconds)
            if self._stopping.wait(wait_seconds + work_seconds):
                break
            steps, last = steps + 1, time.monotonic()
            loading_seconds += wait_seconds
            for rank, (gpu, channel) in enumerate(zip(self._gpus, self._channels, strict=True)):
                # One rank waits between its steps, and the others wait for it inside theirs.
                is_loading = rank == SLOW_LOADER_RANK
                seconds = last - began - (loading_seconds if is_loading else 0.0)
                totals = workload.totals(steps, steps * _TOKENS * len(self._gpus), seconds, last)
                waits = workload.wait_totals("input", "gap", loading_seconds if is_loading else 0.0)
                waited = 0.0 if is_loading else wait_seconds
                own = min(own_seconds[gpu], work_seconds)
                parts = workload.timed_parts(steps, waited, own, work_seconds)
                channel.write_step(totals._replace(wait_totals=waits, timed_parts=parts))
        self._ended.set()
