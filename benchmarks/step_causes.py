"""Causes inside and around the step, in jobs that do real arithmetic: the cause, rank and cost.

BENCH_SEED is the first seed, BENCH_FAULTY the number of trials, and BENCH_HEALTHY that of the rest.
"""

import json
import os
import random
import re
from statistics import median

from benchmarks.costs import launch
from tests.support.programs import ROOT
from tests.support.servers import Aggregator, fetch

_JOB = ROOT / "benchmarks/jobs/hindered_job.py"
_LINE = 1 + _JOB.read_text().partition("# The slow line.")[0].count("\n")
_CAUSES = ("host_code", "slow_exchange", "host_code", "late_rank", "debug_mode", "skipped_updates")
_KINDS = {"slow_exchange": "gradient_sync", "late_rank": "gradient_sync"}


def make_plan(seed, cause):
    rng = random.Random(seed)
    world = 2 if cause in _KINDS else rng.choice((1, 2))
    every = rng.choice((1, 2, 3))
    is_on_one = cause == "late_rank" or (cause == "host_code" and rng.random() < 0.6)
    return {
        "seed": seed,
        "cause": cause,
        "world": world,
        "ranks": [rng.randrange(world)] if is_on_one else list(range(world)),
        "rows": rng.choice((768, 1024, 1536)),
        "steps": 200,
        "every": every,
        "size": rng.randint(8, 25) * (every if cause == "host_code" else 1),
        "has_scaler": cause == "skipped_updates" or (cause != "debug_mode" and rng.random() < 0.3),
    }


def play(processes, aggregator, plan):
    name = f"trial-{plan['seed']}"
    env = {**aggregator.env, "MFU_AGENT_RUN": name, "MFU_AGENT_PEAK_TFLOPS": 1}
    arguments = ("-m", "mfu_agent", "run", _JOB, json.dumps(plan))
    output = launch(processes, plan["world"], arguments, env)
    aggregator.wait_for_run(name=name, state="finished")
    gain = re.search(r"gain (\S+)", output)
    return json.loads(fetch(f"{aggregator.url}/api/v1/run?name={name}")), gain and float(gain[1])


def judge(plan, run, gain):
    """Whether the cause and its ranks are named, and the error of its cost if it has one."""
    cause = plan["cause"]
    kind = _KINDS.get(cause, cause)
    item = next((item for item in run["verdict"] if item["name"] == kind), None)
    found = next((found for found in run["findings"] if found["kind"] == kind), None)
    if item is None or found is None:
        return False, None
    if cause == "skipped_updates":  # Removing it gains updates, and no time.
        return True, item["cost"] - 1 / plan["every"]
    is_named = item["ranks"] == plan["ranks"] and (kind == cause or found["reason"] == cause)
    is_named &= cause != "host_code" or f"{_JOB.name}:{_LINE}" in item["advice"]
    return is_named, None if item["label"].endswith("at most") else item["cost"] - gain


def run(processes):
    aggregator, first = Aggregator(processes).start(), int(os.environ.get("BENCH_SEED", 7000))
    faulty, healthy = (
        int(os.environ.get(f"BENCH_{n}", d)) for n, d in (("FAULTY", 42), ("HEALTHY", 100))
    )
    named, errors = 0, []
    for number in range(faulty):
        plan = make_plan(first + number, _CAUSES[number % len(_CAUSES)])
        result, gain = play(processes, aggregator, plan)
        is_named, error = judge(plan, result, gain)
        named, errors = named + is_named, errors + [abs(error or 0)] * (error is not None)
        if not is_named or abs(error or 0) > 0.05:
            said = [
                (item["label"], round(item["cost"], 3), item["ranks"]) for item in result["verdict"]
            ]
            yield f"  {plan}", f"a gain of {gain:.3f}, and {said}", None
    if faulty:
        yield "the cause and its ranks (95%)", f"{named} of {faulty}", named >= 0.95 * faulty
        close = sum(error <= 0.05 for error in errors)
        figure = (
            f"{close} of {len(errors)}, with a median error of {100 * median(errors):.1f} points"
        )
        yield "the cost within 5 points of the gain (all)", figure, close == len(errors)
    warned = 0
    for number in range(healthy):
        result, _ = play(processes, aggregator, make_plan(first + faulty + number, ""))
        found = (*result["findings"], *result["closed_findings"])
        if warnings := [one["message"] for one in found if one["severity"] != "info"]:
            warned += 1
            yield f"  {result['run']}", " ".join(warnings), None
    yield "healthy runs with a warning (none)", f"{warned} of {healthy}", not warned
