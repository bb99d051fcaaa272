"""Injects faults into real gloo jobs, and scores each finding's kind, ranks and cost.

A cost is compared with the gain that is measured when the same steps are played without that one
fault. BENCH_SEED is the first seed, and BENCH_FAULTY, BENCH_STARVED and BENCH_HEALTHY are the
numbers of runs.
"""

import json
import os
import random
import re
import sys
import time
from collections import Counter, defaultdict
from statistics import fmean, median

from tests.support.processes import free_port
from tests.support.programs import ROOT
from tests.support.servers import Aggregator

JOBS_AT_ONCE = 5
_KINDS = ("input_wait", "gc_pauses", "length_imbalance", "recompiling")
_LEAST_GAIN = 0.05  # A fault that hides behind another need not be named.
_HEALTHY_SECONDS, _FAULTY_SECONDS, _STARVED_SECONDS = 10, 16, 32


def plan_fault(kind, rng, work_seconds):
    moves = kind == "gc_pauses" and rng.random() < 0.5
    ranks = rng.choice([[0], [1]] if kind == "cpu_starved" else [[0], [1], [0, 1]])
    return {
        "kind": kind,
        "ranks": [0, 1] if moves or kind == "length_imbalance" else ranks,
        "moves": moves,
        "seconds": work_seconds * rng.uniform(0.12, 0.6),  # For each step, on average.
        "every": {"gc_pauses": rng.randint(1, 4), "recompiling": rng.randint(3, 6)}.get(kind, 1),
    }


def plan_trial(seed, kinds):
    rng = random.Random(seed)
    work_seconds, is_starved = rng.uniform(0.1, 0.25), "cpu_starved" in kinds
    is_late = bool(kinds) and rng.random() < 0.5
    stages = [([], _HEALTHY_SECONDS)] * is_late
    stages += [(kinds, _STARVED_SECONDS if is_starved else _FAULTY_SECONDS)]
    stages += [([other for other in kinds if other != kind], None) for kind in kinds]
    return {
        "run": f"seed-{seed}",
        "seed": seed,
        "work_seconds": work_seconds,
        "compute_ratio": 0.3 * is_starved,
        "loads_in_dt": rng.random() < 0.5,
        "gives_dt": rng.random() < 0.7,
        "faults": [plan_fault(kind, rng, work_seconds) for kind in kinds],
        "is_late": is_late,
        "stages": stages,
    }


def play(processes, aggregator, plans, jobs_at_once):
    """Each run's stages, each run's findings over time, and the machine's load."""
    env = {**aggregator.env, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    ranks = []
    for job in range(min(jobs_at_once, len(plans))):
        script = (ROOT / "benchmarks/jobs/faulty_gloo.py", json.dumps(plans[job::jobs_at_once]))
        port = free_port()
        for rank in (0, 1):
            place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port}
            ranks.append(processes.start(sys.executable, *script, env={**env, **place}))
    seen, loads = defaultdict(list), []
    while any(rank.poll() is None for rank in ranks):
        time.sleep(1)
        loads.append(os.getloadavg()[0])
        for run in aggregator.runs():
            if run["state"] == "running":
                seen[run["run"]].append((time.monotonic(), run["findings"]))
    lines = [line for rank in ranks for line in re.findall("^trial (.*)", rank.finish(), re.M)]
    return {trial["run"]: trial["stages"] for trial in map(json.loads, lines)}, seen, loads


def score_faults(plan, stages, seen):
    """For each fault: its kind, the gain, and if it was named, the delay, cost and severity."""
    faulty, *mended = stages[plan["is_late"] :]
    during = [(at, found) for at, found in seen if faulty["began"] <= at <= faulty["ended"] + 1]
    for fault, without in zip(plan["faults"], mended, strict=True):
        right = [
            (at, finding)
            for at, findings in during
            for finding in findings
            if (finding["kind"], finding["ranks"]) == (fault["kind"], fault["ranks"])
        ]
        score = {"kind": fault["kind"], "gain": 1 - faulty["speed"] / without["speed"]}
        score.update(run=plan["run"], is_late=plan["is_late"], is_paired=len(mended) > 1)
        if right and right[-1][0] == during[-1][0]:
            score.update(seconds=right[0][0] - faulty["began"], **right[-1][1])
        yield score


def run(processes):
    first = int(os.environ.get("BENCH_SEED", 1000))
    counts = [
        int(os.environ.get(f"BENCH_{name}", usual))
        for name, usual in (("FAULTY", 60), ("STARVED", 6), ("HEALTHY", 100))
    ]
    seeds = iter(range(first, first + sum(counts)))
    rng, aggregator = random.Random(first), Aggregator(processes).start()
    # Every third run has two faults at once.
    faulty = [plan_trial(next(seeds), rng.sample(_KINDS, 1 + n % 3 // 2)) for n in range(counts[0])]
    starved = [plan_trial(next(seeds), ["cpu_starved"]) for _ in range(counts[1])]
    healthy = [plan_trial(next(seeds), []) for _ in range(counts[2])]
    for what, plans, jobs_at_once, describe in (
        ("faulty", faulty, JOBS_AT_ONCE, describe_faulty),
        ("starved", starved, 1, describe_faulty),
        ("healthy", healthy, 2 * JOBS_AT_ONCE, describe_healthy),
    ):
        if plans:
            stages, seen, loads = play(processes, aggregator, plans, jobs_at_once)
            about = f"{len(plans)} from seed {plans[0]['seed']}, at a load of {fmean(loads):.1f}"
            yield f"{what} runs", about, None
            yield from describe(plans, stages, seen)


def describe_faulty(plans, stages, seen):
    scores = [s for p in plans for s in score_faults(p, stages[p["run"]], seen[p["run"]])]
    due = [score for score in scores if score["gain"] >= _LEAST_GAIN]
    named = [score for score in due if "cost" in score]
    for score in due:
        if abs(score.get("cost", 9) - score["gain"]) > 0.05:
            outcome = f"cost {score['cost']:.1%}" if "cost" in score else "not named"
            paired = " beside another fault" * score["is_paired"]
            yield (
                f"{score['run']}, {score['kind']}{paired}",
                f"gain {score['gain']:.1%}, {outcome}",
                None,
            )
    figure = (
        f"{len(named)} of {len(due)} ({sum(s['is_paired'] for s in named)} of "
        f"{sum(s['is_paired'] for s in due)} beside another); {len(scores) - len(due)} more "
        f"gained under {_LEAST_GAIN:.0%}"
    )
    yield "right cause and ranks (95%)", figure, len(named) >= 0.95 * len(due) > 0
    if not named:
        return
    delays = [score["seconds"] for score in named]
    figure = f"median {median(delays):.0f} s, most {max(delays):.0f} s"
    yield "time to name (60 s)", figure, max(delays) <= 60
    errors = [abs(score["cost"] - score["gain"]) * 100 for score in named]
    close = sum(error <= 5 for error in errors)
    figure = f"{close} of {len(named)}; median error {median(errors):.1f}, most {max(errors):.1f}"
    yield "cost within 5 points of the gain", figure, close == len(named)
    agreeing = sum((score["severity"] == "warning") == score["is_late"] for score in named)
    yield "a warning if it began later, else info", f"{agreeing} of {len(named)}", None
    others = Counter(
        kind
        for plan in plans
        for kind in {f["kind"] for _, findings in seen[plan["run"]] for f in findings}
        if kind not in {fault["kind"] for fault in plan["faults"]}
    )
    yield "runs with a finding that was not injected", dict(others) or "none", None
    costs = [f["cost"] for p in plans for _, found in seen[p["run"]] for f in found if f["advice"]]
    least = min(cost for cost in costs if cost is not None)
    yield "smallest cost with advice (3%)", f"{least:.1%}", least >= 0.03


def describe_healthy(plans, stages, seen):
    found = Counter(
        pair
        for plan in plans
        for pair in {(f["kind"], f["severity"]) for _, each in seen[plan["run"]] for f in each}
    )
    watched = sum(bool(seen[plan["run"]]) for plan in plans)
    warnings = sum(count for (_, severity), count in found.items() if severity != "info")
    figure = (
        f"{warnings} in {watched} runs of {_FAULTY_SECONDS} s; findings: {dict(found) or 'none'}"
    )
    yield "warnings (none in 100)", figure, not warnings and watched >= 100
