"""A real CPU training loop with and without the agent, in alternating runs."""

import os
import sys
from pathlib import Path
from statistics import fmean, stdev

from tests.support.nvml import Nvml, build_library
from tests.support.programs import ROOT
from tests.support.servers import Aggregator

ROUNDS = 10
_T_95 = 2.262  # Student's t, for 9 degrees of freedom.
_LOOP = """
import contextlib, sys, time, torch
from train_gpt import Gpt

mode, model = sys.argv[1], Gpt(2, 128, 2, 128)
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(256, (8, 128))
traced = contextlib.nullcontext
if mode == "mfu_agent":
    import mfu_agent
    mfu_agent.init({"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 2,
                    "vocab_size": 256}, seq_len=128)
if mode == "traceml":
    import traceml_ai as traceml
    traceml.init(mode="auto")
    traced = lambda: traceml.trace_step(model)
for step in range(130):
    if step == 30:
        began = time.perf_counter()
    step_began = time.perf_counter()
    with traced():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
    if mode == "mfu_agent":
        mfu_agent.report_step(ids.numel(), time.perf_counter() - step_began)
with open("seconds", "w") as file:
    file.write(str((time.perf_counter() - began) / 100))
"""


def run(processes):
    """BENCH_TRACEML names the `traceml` program of an environment that has torch."""
    folder, aggregator = processes.folder, Aggregator(processes).start()
    nvml = Nvml(build_library(folder), folder / "nvml").add(1)
    env = {**aggregator.env, **nvml.env, "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}
    (folder / "loop.py").write_text(_LOOP)
    commands = {mode: (sys.executable, "loop.py", mode) for mode in ("without", "mfu_agent")}
    if traceml := os.environ.get("BENCH_TRACEML"):
        commands["traceml"] = (Path(traceml).resolve(), "run", "loop.py", "--args", "traceml")
    seconds = {mode: [] for mode in commands}
    for round_ in range(ROUNDS):
        for mode in list(commands)[:: -1 if round_ % 2 else 1]:
            processes.start(*commands[mode], env=env).finish()
            seconds[mode].append(float((folder / "seconds").read_text()))
    base = seconds.pop("without")
    yield (
        "step without",
        f"{fmean(base) * 1e3:.1f} ms, deviation {stdev(base) / fmean(base):.1%}",
        None,
    )
    for mode, times in seconds.items():
        changes = [time / plain - 1 for time, plain in zip(times, base, strict=True)]
        noise = _T_95 * stdev(changes) / ROUNDS**0.5
        figure = f"{fmean(changes):+.1%} ± {noise:.1%} (95%, {ROUNDS} pairs)"
        yield f"step with {mode}", figure, fmean(changes) <= noise if mode == "mfu_agent" else None
