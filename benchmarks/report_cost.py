"""The aggregator's CPU for each report, beside a bare grpc.aio server's for the same reports.

The two run side by side, so that both meet the same machine. BENCH_RANKS is each one's load.
"""

import os
import sys
import time

import psutil

from benchmarks.fleet import INTERVAL_SECONDS, default_install, simulate
from tests.support.processes import free_port, wait_for
from tests.support.programs import ROOT
from tests.support.servers import Aggregator, fetch

_SETTLING_SECONDS, _MEASURED_SECONDS = 25, 40
_TARGET_RATIO = 1.4


def run(processes):
    ranks, env = int(os.environ.get("BENCH_RANKS", 2048)), default_install(processes)
    budget = ranks // INTERVAL_SECONDS + 1
    aggregator = Aggregator(processes).start("--reports-per-second", budget, env=env)
    address, script = f"127.0.0.1:{free_port()}", ROOT / "benchmarks/jobs/bare_server.py"
    bare = processes.start(sys.executable, script, address, INTERVAL_SECONDS, env=env)
    bare.wait_for_output("listening")
    for target in (aggregator.address, address):
        simulate(processes, target, ranks, 2 * (_SETTLING_SECONDS + _MEASURED_SECONDS))

    def read():
        """Each server's CPU seconds and reports so far."""
        lines = bare.output.count("\n")
        os.write(bare.stdin.fileno(), b"\n")
        wait_for(lambda: bare.output.count("\n") > lines)
        text = fetch(f"{aggregator.url}/metrics")
        ours = float(text.rpartition("\nmfu_aggregator_reports_total ")[2].split()[0])
        counts = ((aggregator.process, ours), (bare, int(bare.output.split()[-1])))
        return [(sum(psutil.Process(server.pid).cpu_times()[:2]), n) for server, n in counts]

    aggregator.wait_for_run(coverage=1, seconds=120)
    time.sleep(_SETTLING_SECONDS)
    before = read()
    for _ in range(_MEASURED_SECONDS // 10):
        time.sleep(10)
        after = read()
    ours, floor = (
        (cpu - cpu_then) / (count - count_then) * 1e6
        for (cpu_then, count_then), (cpu, count) in zip(before, after, strict=True)
    )
    figure = f"{ours:.0f} µs against {floor:.0f} µs, {ours / floor:.2f} times"
    what = f"CPU for each report of {ranks:,} ranks (under {_TARGET_RATIO} times a bare server's)"
    yield what, figure, ours / floor < _TARGET_RATIO
