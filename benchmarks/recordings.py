"""Reads a folder of other people's step times and clock traces, and plays each one.

The folder may hold any of these files:

steps/mlperf_v5.1.json: a list of runs. `ms` has the time between log lines, and `steps` the steps
    in each. 0 steps is an evaluation.
steps/megatron_golden.json: a list of runs, with a `name`. `ms` has one value every `stride` steps,
    which is the mean of `log_interval` steps. Restarts are not marked, so a value over five times
    the median is taken as one.
steps/modded_nanogpt.json: a list of runs. `ms` has every step, and `window_grows` says whether the
    work changes.
raw/*.log: Megatron's log lines around the onset of a lasting slowdown.
clocks/h100_index.json: a list of runs, with the trace's `file`, `gpus`, `locked_gpus`,
    `step_and_train_seconds` as pairs, and `validation_step_and_seconds` as a pair or null.
A trace, and clocks/a40_*.csv: the columns `t` in seconds from the first step, and `mhzN` and `wN`
    for the clock and power of GPU N.
manifest.json: a list with each `file` and its `status`. An A40 trace whose status begins with
    `fault` has a hot GPU.
stragglers/bytedance_NAME.csv: forward times from ByteDance-Seed/StragglerAnalysis.
gpu_check_recording.json, at any depth: what `make gpu-check` recorded of one GPU.
"""

import csv
import json
import math
import re
from bisect import bisect_right
from itertools import pairwise
from statistics import median

from benchmarks.simulation.replay import Replay
from mfu_agent.wire.vocabulary import POWER_CAP

RESTART_RATIO = 5  # In a chain of jobs, a value this far over the median is a job's first.


def read_runs(folder, name):
    path = folder / name
    return json.loads(path.read_text()) if path.exists() else []


def read_trace(path):
    with path.open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def play_sampled(run):
    """Each value stands for all the steps of its stride. Returns the time of each one too."""
    values, stride = [ms / 1000 for ms in run["ms"]], run["stride"]
    usual, times = median(values), []
    replay = Replay(usual)
    for index, seconds in enumerate(values):
        if stride > 1 and seconds > RESTART_RATIO * usual:
            if index:
                replay.restart()
            replay.train(seconds * run["log_interval"], run["log_interval"])
        else:
            replay.train(seconds * stride, stride, watch=stride == 1 and seconds > 25)
        times.append(replay.now)
    return replay, list(zip(times, values, strict=True))


def play_intervals(run):
    """An interval's time beyond its usual steps is played as one pause, which is the worst case."""
    rows = [(steps, ms / 1000) for steps, ms in zip(run["steps"], run["ms"], strict=True)]
    usual = median(seconds / steps for steps, seconds in rows if steps)
    replay = Replay(usual)
    for steps, seconds in rows:
        if not steps:
            replay.pause("eval", seconds)
            continue
        if steps > 1 and seconds - steps * usual > 10:
            replay.train((steps - 1) * usual, steps - 1)
            steps, seconds = 1, seconds - (steps - 1) * usual
        replay.train(seconds, steps, watch=steps == 1 and seconds > 25)
    return replay


def play_steps(seconds):
    replay = Replay(median(seconds), names_phases=False)
    for each in seconds:
        replay.train(max(each, 1e-3))
    return replay


def play_onset(path):
    """A few logged steps around a lasting slowdown. The first and the last are held for hours."""
    times = [float(s) for s in re.findall(r"per iteration \(s\): ([\d.]+)", path.read_text())]
    before, after = round(12 * 3600 / times[0]), round(2 * 3600 / times[-1])
    return play_steps([times[0]] * before + times + [times[-1]] * after)


def play_h100(folder, run, reasons=True):
    points, pause = run["step_and_train_seconds"], run["validation_step_and_seconds"]
    steps = []
    for (first, began), (last, ended) in pairwise(points):
        seconds, shift = (ended - began) / (last - first), 0
        if pause and first >= pause[0]:
            shift = pause[1]
        steps += [(began + shift + (i + 1) * seconds, seconds) for i in range(last - first)]
    replay = Replay(median(s for _, s in steps), run["gpus"], names_phases=False)
    capped = set(range(run["gpus"])) - set(run["locked_gpus"]) if reasons else set()
    _play_clocks(replay, read_trace(folder / run["file"]), steps, 1980, capped)
    return replay


def play_a40(path):
    """Each sample is held until the next, which is far noisier than the agent's own 4 a second."""
    rows, seconds = read_trace(path), 3.1
    times = [row["t"] for row in rows]
    held = [{**rows[bisect_right(times, t) - 1], "t": t} for t in range(1, int(times[-1]))]
    steps = [(seconds * (i + 1), seconds) for i in range(int(times[-1] / seconds))]
    gpus = sum(name.startswith("mhz") for name in rows[0])
    replay = Replay(seconds, gpus, "NVIDIA A40", names_phases=False)
    for rank in replay.ranks:
        rank.gpu.power_limit_watts = rank.gpu.default_power_limit_watts = 300
    _play_clocks(replay, held, steps, 1740, set(range(gpus)), period=3)
    return replay


def play_gpu_check(recording):
    """One GPU's own steps, clocks and reasons, as `make gpu-check` saves them."""
    steps, clocks = recording["step_end_and_seconds"], recording["time_mhz_and_reasons"]
    replay = Replay(median(seconds for _, seconds in steps), 1, recording["gpu"], False)
    start = replay.now
    for second in range(math.ceil(steps[-1][0])):
        for end, seconds in steps:
            if second < end <= second + 1:
                replay.add_steps(start + end, seconds)
        taken = [(start + t, mhz * 1e6, bits) for t, mhz, bits in clocks if int(t) == second]
        replay.now = start + second + 1
        replay.review([taken])
    return replay


def _play_clocks(replay, rows, steps, top_mhz, capped, period=1):
    """The traces have no reasons. The GPUs in `capped` show a power cap under their top clock."""
    times, start, taken, done = [row["t"] for row in rows], replay.now, 0, 0
    for second in range(period, int(min(steps[-1][0], times[-1])), period):
        upto = bisect_right(times, second)
        while steps[done][0] <= second:
            replay.add_steps(start + steps[done][0], steps[done][1])
            done += 1
        samples = []
        for gpu, rank in enumerate(replay.ranks):
            rank.gpu.power_watts = rows[upto - 1][f"w{gpu}"]
            clocks = [(start + row["t"], row[f"mhz{gpu}"]) for row in rows[taken:upto]]
            reason = POWER_CAP if gpu in capped else 0
            samples.append([(t, mhz * 1e6, reason * (mhz < top_mhz)) for t, mhz in clocks])
        taken, replay.now = upto, start + second
        replay.review(samples)
