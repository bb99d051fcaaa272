"""What all default signals cost the training thread in a real loop, beside traceml-ai's.

BENCH_TRACEML names the `traceml` program of an environment that also has torch, transformers and
accelerate. BENCH_LOOPS picks some of the loops, and BENCH_ROUNDS is how often each is run.
"""

import json
import os
import sys
from pathlib import Path
from statistics import fmean, median

from tests.megatron.harness import machine, wheels
from tests.megatron.training import ARGUMENTS
from tests.support.nvml import Nvml, build_library
from tests.support.processes import free_port
from tests.support.programs import ROOT
from tests.support.servers import Aggregator

_SCRIPT = ROOT / "benchmarks/jobs/timed_loop.py"
_MEGATRON_SCRIPT = _SCRIPT.with_name("timed_megatron.py")
_MEGATRON_FLAGS = f"{ARGUMENTS} --bf16 --num-layers 1 --global-batch-size 2".split()
_TOOLS = {
    "tiny": ("report_step", "run", "prometheus"),
    "larger": ("report_step", "run", "prometheus"),
    "empty": ("report_step", "prometheus"),
    "trainer": ("callback",),
    "padded": ("callback",),
    "megatron": ("run",),
}
_OURS = ("report_step", "run", "callback")
_MOST_RATIO = 0.5  # Of what traceml-ai adds.


def run(processes):
    folder, aggregator = processes.folder, Aggregator(processes).start()
    nvml = Nvml(build_library(folder), folder / "nvml").add(1)
    env = {**aggregator.env, **nvml.env, "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}
    env.update(HF_HUB_OFFLINE=1, HF_HUB_DISABLE_TELEMETRY=1, OMP_NUM_THREADS=1)
    for loop in os.environ.get("BENCH_LOOPS", " ".join(_TOOLS)).split():
        tools = ["none", *_TOOLS[loop]]
        if "BENCH_TRACEML" in os.environ and loop != "megatron":  # It has no Megatron integration.
            tools.append("traceml")
        rounds = [
            _play(processes, env, loop, tools)
            for _ in range(int(os.environ.get("BENCH_ROUNDS", 3)))
        ]
        yield from _describe(loop, tools[1:], rounds)


def _play(processes, env, loop, tools):
    for path in (*processes.folder.glob("*.ready"), *processes.folder.glob("*.done")):
        path.unlink()
    started = [_start(processes, env, loop, tool, len(tools)) for tool in tools]
    for process in started:
        process.finish(seconds=300)
    return {tool: json.loads((processes.folder / f"{tool}.json").read_text()) for tool in tools}


def _start(processes, env, loop, tool, count):
    env = {**env, "MFU_AGENT_RUN": f"{loop}-{tool}"}
    if loop == "megatron":
        env.update(machine.variables(wheels.CURRENT), RANK=0, LOCAL_RANK=0, WORLD_SIZE=1)
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
        command = (sys.executable, "-m", "tests.megatron.harness.launch", _MEGATRON_SCRIPT)
        return processes.start(*command, tool, count, *_MEGATRON_FLAGS, env=env)
    command = (sys.executable, *(("-m", "mfu_agent", "run") if tool == "run" else ()), _SCRIPT)
    if tool == "traceml":
        command = (Path(os.environ["BENCH_TRACEML"]).resolve(), "run", _SCRIPT, "--args")
    return processes.start(*command, loop, tool, count, env=env)


def _describe(loop, tools, rounds):
    totals = {}
    for tool in tools:
        added = [_added(results[tool]["steps"], results["none"]["steps"]) for results in rounds]
        totals[tool] = sums = [sum(parts.values()) for parts in added]
        parts = ", ".join(f"{part} {median(one[part] for one in added):.0f}" for part in added[0])
        figure = f"{median(sums):.0f} µs a step ({min(sums):.0f} to {max(sums):.0f}): {parts}"
        slowest = median(max(map(_seconds, results[tool]["steps"])) for results in rounds)
        figure += f"; the slowest step {slowest * 1e3:.1f} ms"
        yield f"{loop} loop, {tool}", figure, None
    ours = [tool for tool in tools if tool in _OURS]
    for tool in ours if "traceml" in tools else ():
        ratio = median(a / b for a, b in zip(totals[tool], totals["traceml"], strict=True))
        what = f"{loop} loop, {tool} over traceml (at most {_MOST_RATIO})"
        yield what, f"{ratio:.2f}", ratio <= _MOST_RATIO
    losses = {results[tool]["loss"] for results in rounds for tool in ("none", *ours)}
    yield f"{loop} loop, the loss with and without", ", ".join(losses), len(losses) == 1


def _added(steps, bare_steps):
    """The mean microseconds that a tool adds to each part of a step, without the slowest step."""
    steps, bare_steps = (sorted(each, key=_seconds)[:-1] for each in (steps, bare_steps))

    def mean(steps, part):
        return fmean(step.get(part, 0.0) for step in steps) * 1e6

    parts = ("loader", "forward", "backward", "optimizer", "step", "collector")
    return {part: mean(steps, part) - mean(bare_steps, part) for part in parts}


def _seconds(step):
    return sum(step.values())
