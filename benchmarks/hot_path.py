"""What the training process pays: the import, the first call, and each call after."""

import json
from statistics import median

from tests.support.servers import Aggregator
from tests.support.trainers import MEASURABLE

_START = """
import time
began = time.perf_counter()
import mfu_agent
imported = time.perf_counter()
mfu_agent.report_step(4096, 0.001)
print([imported - began, time.perf_counter() - imported])
"""
_CALLS = """
import collections, json, time, timeit
from prometheus_client import Counter, Histogram
import mfu_agent

counter, histogram = Counter("tokens", "."), Histogram("seconds", ".")
queue = collections.deque(maxlen=4096)
statements = {
    "report_step": "mfu_agent.report_step(4096, 1e-7)",
    "report_step with no dt": "mfu_agent.report_step(4096)",
    "Counter.inc and Histogram.observe": "counter.inc(4096); histogram.observe(1e-7)",
    "deque.append": "queue.append((4096, 1e-7))",
}
while not mfu_agent.latest():
    time.sleep(0.1)
    mfu_agent.report_step(4096, 0.1)
seconds = dict.fromkeys(statements, 0.0)
for _ in range(40):
    for name, statement in statements.items():
        seconds[name] += timeit.timeit(statement, number=50_000, globals=globals())
print(json.dumps({name: total / 2 for name, total in seconds.items()}))
"""


def run(processes):
    aggregator = Aggregator(processes).start()
    # Installed packages have their bytecode.
    env = {**aggregator.env, **MEASURABLE, "PYTHONDONTWRITEBYTECODE": None}
    starts = [json.loads(processes.python(_START, env).finish()) for _ in range(12)][1:]
    for what, times in zip(
        ("import mfu_agent", "first report_step"), zip(*starts, strict=True), strict=True
    ):
        figure = f"median {median(times) * 1e3:.1f} ms, most {max(times) * 1e3:.1f} ms of 11"
        yield f"{what} (under 20 ms)", figure, median(times) < 0.02
    microseconds = json.loads(processes.python(_CALLS, env).finish().splitlines()[-1])
    bar = microseconds["Counter.inc and Histogram.observe"]
    for name, mean in microseconds.items():
        yield (
            f"{name}, mean of 2,000,000",
            f"{mean:.2f} µs",
            mean < bar if name == "report_step" else None,
        )
