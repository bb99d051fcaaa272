"""A simulated training job under real agents, for the demo."""

from __future__ import annotations

import os
import random
import threading
import time

from mfu_agent.agent.host.job import Job
from mfu_agent.agent.host.trainer_process import Death
from mfu_agent.agent.loop import Agent
from mfu_agent.channel.memory import Channel
from mfu_agent.devices import load_catalogue
from mfu_agent.simulation import workload
from mfu_agent.simulation.gpu import SimulatedGpu
from mfu_agent.wire.credentials import ClientCredentials

RUN = "demo-simulated"
RANKS = 8
HOT_RANK = 5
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
    """Each step takes as long as its slowest GPU needs."""

    def __init__(self, address: str, overheat_after_seconds: float) -> None:
        self._gpus = [SimulatedGpu(rank) for rank in range(RANKS)]
        self._channels = [Channel() for _ in self._gpus]
        self._stopping, self._ended = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._train, args=(overheat_after_seconds,))]
        catalogue, attempt = load_catalogue(), os.urandom(8).hex()
        for rank, (gpu, channel) in enumerate(zip(self._gpus, self._channels, strict=True)):
            channel.setup.write(workload.setup(rank, RANKS))
            host = f"sim-node{rank // _GPUS_PER_HOST}"
            job = Job(RUN, attempt, host, "", "", "demo", False, "", ())
            agent = Agent(channel, _Trainer(self._ended), job, gpu.open, catalogue, simulated=True)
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

    def _train(self, overheat_after_seconds: float) -> None:
        began = last = time.monotonic()
        steps, rng = 0, random.Random(0)
        while True:
            self._gpus[HOT_RANK].hot = last - began >= overheat_after_seconds
            slowest = min(gpu.clock_hz for gpu in self._gpus)
            if self._stopping.wait(
                workload.step_seconds(_TOKENS, slowest) * rng.uniform(0.99, 1.01)
            ):
                break
            steps, last = steps + 1, time.monotonic()
            for channel in self._channels:
                channel.write_step(
                    workload.totals(steps, steps * _TOKENS * RANKS, last - began, last)
                )
        self._ended.set()
