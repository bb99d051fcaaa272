"""The agent's memory and CPU, over a million steps and at a usual pace."""

import time

from tests.support.nvml import GPM, Nvml, build_library
from tests.support.servers import Aggregator
from tests.support.trainers import Trainer

# Its steps last 0.1 ms, in bursts, so that a million take about two minutes.
_FAST = (
    "for _ in range(2500):\n time.sleep(0.01)\n for _ in range(100): mfu_agent.report_step(1, 1e-4)"
)


def _cpu_seconds(agent):
    """/proc/PID/stat counts in ticks, which would miss short wake-ups."""
    total = 0
    for thread in agent.threads():
        with open(f"/proc/{agent.pid}/task/{thread.id}/schedstat") as file:
            total += int(file.read().split()[0])
    return total / 1e9


def _watch(trainer, code):
    agent = trainer.agent()
    began, used = time.monotonic(), _cpu_seconds(agent)
    trainer.do(code)
    return (_cpu_seconds(agent) - used) / (time.monotonic() - began), agent.memory_info().rss / 1e6


def run(processes):
    aggregator = Aggregator(processes).start()
    nvml = Nvml(build_library(processes.folder), processes.folder / "nvml").add(1, **GPM)
    trainer = Trainer(processes, {**aggregator.env, **nvml.env, "MFU_AGENT_FLOPS_PER_TOKEN": 2e10})
    trainer.do("steps(100)")
    core, megabytes = _watch(trainer, "steps(80, dt=0.5)")
    figure = f"{core:.2%} of a core, {megabytes:.1f} MB"
    yield "0.5 s steps (under 0.5% and 50 MB)", figure, core < 0.005 and megabytes < 50
    for quarter in range(1, 5):
        core, megabytes = _watch(trainer, _FAST)
        figure = f"{core:.2%} of a core, {megabytes:.1f} MB"
        yield f"after {quarter * 250_000:,} fast steps", figure, core < 0.005 and megabytes < 50
    trainer.finish()
    aggregator.wait_for_run(state="finished", steps=1_000_180)
