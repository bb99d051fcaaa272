"""One aggregator under `mfu-agent simulate`: its cost, its scrapes, a restart, and growth.

The aggregator runs as the default install does. BENCH_RATE lowers its reports a second, for a
machine on which the simulator can't send the default number.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from tests.support.processes import MFU_AGENT, wait_for
from tests.support.servers import Aggregator, fetch

RANKS = 16_384
MANY_RUNS = (256, 2048)
INTERVAL_SECONDS = 10  # How often that many ranks report by default.
_MEASURED_SECONDS = 40


def default_install(processes):
    """The environment in which the uvloop extra can't be imported."""
    (processes.folder / "uvloop.py").write_text("raise ImportError")
    return {"PYTHONPATH": processes.folder}


def _start(processes, aggregator, *flags, share=1.0):
    rate = round(int(os.environ.get("BENCH_RATE", 1700)) * share)
    return aggregator.start("--reports-per-second", rate, *flags, env=default_install(processes))


def _timed(url):
    began = time.monotonic()
    text = fetch(url)
    return time.monotonic() - began, text


def _state(aggregator):
    time.sleep(0.5)
    runs = aggregator.runs()
    ages = [run["oldest_report_age_seconds"] or 0 for run in runs]
    return sum(run["ranks"]["running"] for run in runs), max(ages, default=0)


def _steady_cost(aggregator, ranks):
    """Cores, GB and the oldest figure's age, with a scrape every 10 s."""
    wait_for(lambda: _state(aggregator)[0] == ranks, 120)
    time.sleep(15)
    server, oldest = psutil.Process(aggregator.process.pid), 0.0
    began, used = time.monotonic(), sum(server.cpu_times()[:2])
    while (elapsed := time.monotonic() - began) < _MEASURED_SECONDS:
        fetch(f"{aggregator.url}/metrics")
        for _ in range(4):
            time.sleep(1.8)  # Out of step with the reviews, so that their worst moment is seen.
            oldest = max(oldest, _state(aggregator)[1])
    return (sum(server.cpu_times()[:2]) - used) / elapsed, server.memory_info().rss / 1e9, oldest


def _scrapes(aggregator, what, limit):
    scrapes, probes = [], []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(7):
            time.sleep(1.3)
            scrape = pool.submit(_timed, f"{aggregator.url}/metrics")
            probes.append(_timed(f"{aggregator.url}/readyz")[0])
            while not scrape.done():
                time.sleep(0.05)
                probes.append(_timed(f"{aggregator.url}/readyz")[0])
            scrapes.append(scrape.result()[0])
    series = sum(not line.startswith("#") for line in scrape.result()[1].splitlines())
    figure = f"median {median(scrapes):.2f} s, most {max(scrapes):.2f} s, {series:,} series"
    yield f"/metrics {what} (under {limit} s)", figure, median(scrapes) < limit
    yield "  slowest probe meanwhile", f"{max(probes):.2f} s", None


def simulate(processes, address, ranks, seconds, runs=1):
    flags = ("--address", address, "--ranks", ranks, "--seconds", seconds, "--json")
    return processes.start(*MFU_AGENT, "simulate", *flags, "--runs", runs)


def _judge_cost(what, cores, gb, oldest):
    figure = f"{cores:.3f} cores, {gb:.2f} GB"
    yield f"{what} (under 0.6 cores and 1.5 GB)", figure, cores < 0.6 and gb < 1.5
    yield "oldest figure (at most 15 s)", f"{oldest:.1f} s", oldest <= 15


def run(processes):
    yield from _one_run(processes)
    for runs in MANY_RUNS:
        yield from _many_runs(processes, runs)


def _many_runs(processes, runs):
    """Runs this small get every per-GPU series by default."""
    aggregator = _start(processes, Aggregator(processes))
    load = simulate(processes, aggregator.address, RANKS, 110, runs)
    yield from _judge_cost(f"{RANKS:,} ranks in {runs:,} runs", *_steady_cost(aggregator, RANKS))
    yield from _scrapes(aggregator, "with every per-GPU series", 1)
    load.finish()
    aggregator.process.end()


def _one_run(processes):
    # A tenth of the ranks at a tenth of the budget: each rank reports as often as in the large run.
    small = _start(processes, Aggregator(processes), share=0.1)
    load = simulate(processes, small.address, RANKS // 10, 70)
    small_cores, small_gb, _ = _steady_cost(small, RANKS // 10)
    yield f"{RANKS // 10:,} ranks", f"{small_cores:.3f} cores, {small_gb:.2f} GB", None
    load.finish()
    small.process.end()

    aggregator = _start(processes, Aggregator(processes))
    load = simulate(processes, aggregator.address, RANKS, 220)
    cores, gb, oldest = _steady_cost(aggregator, RANKS)
    yield from _judge_cost(f"{RANKS:,} ranks in one run", cores, gb, oldest)
    figure = f"{cores / small_cores:.1f} times the CPU, {gb / small_gb:.1f} times the memory"
    yield "10 times the ranks (linear)", figure, max(cores / small_cores, gb / small_gb) <= 10
    yield from _scrapes(aggregator, "by default", 0.25)

    aggregator.process.end()
    began = time.monotonic()
    _start(processes, aggregator, "--per-gpu-ranks", RANKS)
    wait_for(lambda: _state(aggregator)[0] == RANKS, 120)
    back = time.monotonic() - began
    yield "all ranks back after SIGKILL (within 60 s)", f"{back:.0f} s", back <= 60
    time.sleep(10)
    yield from _scrapes(aggregator, "with every per-GPU series", 1)

    outcome = json.loads(load.finish(seconds=300).splitlines()[-1])
    tokens = aggregator.wait_for_run(state="finished")["tokens"]
    yield "tokens at the end", f"{tokens:,} of {outcome['tokens']:,}", tokens == outcome["tokens"]
    aggregator.process.end()
