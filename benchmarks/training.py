"""What all default signals cost the training thread in a real loop, beside traceml-ai's."""

import json
import os
import sys
from pathlib import Path
from statistics import median

from tests.support.nvml import Nvml, build_library
from tests.support.programs import ROOT
from tests.support.servers import Aggregator

_BUDGET_MICROSECONDS = {"plain": 25, "trainer": 100, "cold": 25}
_TIMES_CHEAPER = 5


def run(processes):
    """BENCH_TRACEML names the `traceml` program of an environment that has torch."""
    folder, aggregator = processes.folder, Aggregator(processes).start()
    nvml, script = (
        Nvml(build_library(folder), folder / "nvml").add(1),
        "benchmarks/jobs/timed_loop.py",
    )
    env = {**aggregator.env, **nvml.env, "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}
    env.update(HF_HUB_OFFLINE=1, HF_HUB_DISABLE_TELEMETRY=1)
    rounds = int(os.environ.get("BENCH_ROUNDS", 3))
    for loop, budget in _BUDGET_MICROSECONDS.items():
        tools = ("none", "mfu_agent", *(() if loop == "trainer" else ("prometheus",)))
        commands = {tool: (sys.executable, ROOT / script, loop, tool) for tool in tools}
        if loop != "trainer" and (traceml := os.environ.get("BENCH_TRACEML")):
            arguments = ("run", ROOT / script, "--args", loop, "traceml")
            commands["traceml"] = (Path(traceml).resolve(), *arguments)
        results = {tool: [] for tool in commands}
        for _ in range(rounds):  # The tools run side by side, so that all meet the same machine.
            started = {tool: processes.start(*commands[tool], env=env) for tool in commands}
            for tool, process in started.items():
                process.finish(seconds=600)
                results[tool].append(json.loads((folder / f"{tool}.json").read_text()))
        base = results.pop("none")
        costs = {tool: _added(each, base) for tool, each in results.items()}
        for tool, parts in costs.items():
            total, listed = sum(parts.values()), ", ".join(f"{p} {c:.1f}" for p, c in parts.items())
            what = f"{loop} loop, {tool}, median of {rounds}"
            if tool == "mfu_agent":
                yield (
                    f"{what} (under {budget} µs)",
                    f"{total:.1f} µs a step: {listed}",
                    total < budget,
                )
            elif tool == "prometheus":
                yield f"{what}: a counter and a histogram, for scale", f"{total:.1f} µs", None
            else:
                ratio = total / sum(costs["mfu_agent"].values())
                figure = f"{total:.0f} µs a step, {ratio:.1f} times ours: {listed}"
                yield f"{what} ({_TIMES_CHEAPER} times ours)", figure, ratio >= _TIMES_CHEAPER
        losses = {result["loss"] for result in (*base, *results["mfu_agent"])}
        yield f"{loop} loop, the loss with and without", ", ".join(losses), len(losses) == 1


def _added(results, base):
    def usual(runs, part):
        return median(run["microseconds"].get(part, 0.0) for run in runs)

    return {part: usual(results, part) - usual(base, part) for part in results[0]["microseconds"]}
