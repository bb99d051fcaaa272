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
import json, time, timeit
from prometheus_client import Counter, Histogram
import mfu_agent
{imports}

counter, histogram = Counter("tokens", "."), Histogram("seconds", ".")
clock = time.perf_counter

def after_a_phase(number):
    seconds = 0.0
    for _ in range(number):
        with mfu_agent.phase("data"):
            pass
        began = clock()
        mfu_agent.report_step(4096, 1e-7)
        seconds += clock() - began
    return seconds

timers = {{
    name: timeit.Timer(statement, globals=globals()).timeit
    for name, statement in {{
        "Counter.inc and Histogram.observe": "counter.inc(4096); histogram.observe(1e-7)",
        "report_step": "mfu_agent.report_step(4096, 1e-7)",
        "report_step with no dt": "mfu_agent.report_step(4096)",
        "report_step with flops": "mfu_agent.report_step(4096, 1e-7, flops=1e12)",
        "report_step with a dt of 10 s": "mfu_agent.report_step(4096, 10.0)",
        "an empty phase": "with mfu_agent.phase('data'): pass",
    }}.items()
}}
timers["report_step after a phase"] = after_a_phase
while not mfu_agent.latest():
    time.sleep(0.1)
    mfu_agent.report_step(4096, 0.1)
seconds = dict.fromkeys(timers, 0.0)
for _ in range(40):
    for name, timer in timers.items():
        seconds[name] += timer(5_000)
print(json.dumps({{name: total * 5 for name, total in seconds.items()}}))
"""
_TARGET_RATIO = 4


def _result(process):
    """The line of JSON among those that the job logs."""
    return json.loads(
        next(line for line in process.finish().splitlines() if line[:1] in ("[", "{"))
    )


def run(processes):
    aggregator = Aggregator(processes).start()
    env = {**aggregator.env, **MEASURABLE}
    starts = [_result(processes.python(_START, env)) for _ in range(12)][1:]
    for what, times in zip(
        ("import mfu_agent", "first report_step"), zip(*starts, strict=True), strict=True
    ):
        figure = f"median {median(times) * 1e3:.1f} ms, most {max(times) * 1e3:.1f} ms of 11"
        yield f"{what} (under 20 ms)", figure, median(times) < 0.02
    for where, imports in (("", ""), (", with Dynamo loaded", "import torch._dynamo")):
        microseconds = _result(processes.python(_CALLS.format(imports=imports), env))
        bar = microseconds["Counter.inc and Histogram.observe"]
        for name, mean in microseconds.items():
            met = mean < _TARGET_RATIO * bar if name.startswith("report_step") else None
            yield f"{name}{where}, mean of 200,000", f"{mean:.2f} µs ({mean / bar:.1f}x)", met
