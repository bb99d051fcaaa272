"""How often a real hang's rank and line are named, and what reading stacks costs and harms."""

import hashlib
import math
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from mfu_agent.agent.stacks.py_spy import StackError, read_threads
from tests.hangs.trials import FINAL_KINDS, Launcher, plan_jobs
from tests.megatron.harness import machine, wheels
from tests.support.nvml import Nvml, build_library
from tests.support.servers import Aggregator, findings
from tests.support.trainers import MEASURABLE, Trainer

CAPTURES = int(os.environ.get("BENCH_CAPTURES", 10_000))
SEEDS = os.environ.get("BENCH_SEEDS", "201 202 203").split()  # No rule was shaped on these.
_STALL_SECONDS = "5"
_FUNCTIONS = """
def square(n): return n * n
def total(): return sum(map(square, range(100)))
def nap(): time.sleep(0.5)
"""
_HANGING = {
    "a-wait": "threading.Event().wait()",
    "an-endless-loop-that-calls-functions": "while total(): square(1)",
    "a-loop-that-polls": "while True: nap(); time.sleep(0.5)",
}
_WORKING = {
    "a-slow-save": "while True: open('saved', 'wb').write(bytes(99_999)); nap()",
    "native-arithmetic": "import zlib\nwhile True: zlib.compress(bytes(10**7)); nap()",
}
# It starts threads, recurses and collects garbage, and checks each result against the first.
_BUSY = """
import gc, hashlib, os, threading, time
os.nice(5)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def work(out): out.append(hashlib.sha256(str(fib(18)).encode()).hexdigest())
print("ready")
while not os.path.exists("stop"):
    out = []
    threads = [threading.Thread(target=work, args=(out,)) for _ in range(3)]
    [thread.start() for thread in threads], work(out), [thread.join() for thread in threads]
    assert out == [{digest!r}] * 4
    gc.collect(), time.sleep(0.003)
"""


def _name_hangs(processes, title, ranks, moments, *flags, env=()):
    """`moments` is the number of collectives in a step. A seed's two jobs run at the same time."""
    aggregator = Aggregator(processes).start("--stall-seconds", _STALL_SECONDS)
    trials = []
    for seed in SEEDS:
        launcher = Launcher(processes, aggregator, *flags, env=env)
        jobs = [
            launcher.run(f"{title}-{ranks}-{seed}-{index}", ranks, hangs, 300)
            for index, hangs in enumerate(plan_jobs(seed, ranks, moments))
        ]
        with ThreadPoolExecutor(2) as pool:
            trials += [trial for job in pool.map(list, jobs) for trial in job]
        launcher.process.end()
    aggregator.process.end()
    stuck = [trial for trial in trials if trial.hang.kind not in FINAL_KINDS]
    missed = [trial for trial in stuck if not (trial.names_rank and trial.names_line)]
    figure = f"{len(stuck) - len(missed)} of {len(stuck)}"
    figure += "".join(f"; {trial.hang} gave {trial.stall['message']!r}" for trial in missed)
    what = f"{title}, {ranks} ranks: the rank alone, and its line (95%)"
    yield what, figure, len(missed) <= 0.05 * len(stuck)
    # Gloo has no dump to ask for, so only a majority of stacks tells which collective is wrong.
    named = Counter(
        "alone" if t.names_rank else "among others" if t.hang.culprit in t.stall["ranks"]
        else "ANOTHER RANK" if t.stall["ranks"] else "nobody"
        for t in trials
        if t.hang.kind in FINAL_KINDS
    )  # fmt: skip
    yield "  a skipped or wrong collective", ", ".join(f"{n} {k}" for k, n in named.items()), None


def gloo(processes):
    for ranks in (2, 4):
        yield from _name_hangs(processes, "gloo", ranks, 2)


def megatron(processes):
    nvml = Nvml(build_library(processes.folder), processes.folder / "nvml").add(4)
    env = {**machine.variables(wheels.CURRENT), **nvml.env}
    for ranks in (2, 4):
        yield from _name_hangs(processes, "Megatron", ranks, 6 + ranks // 2, "--megatron", env=env)


def deadlines(processes):
    """Loops with no phases, under the default thresholds. All pause at once."""
    aggregator = Aggregator(processes).start()
    for name, code in {**_HANGING, **_WORKING}.items():
        trainer = Trainer(processes, {**aggregator.env, **MEASURABLE, "MFU_AGENT_RUN": name})
        trainer.tell(f"{_FUNCTIONS}steps(30, dt=0.2)\n{code}")
    for name in (*_HANGING, *_WORKING):
        aggregator.wait_for_run(name=name, steps=30)
    paged, deadline = {}, time.monotonic() + 100
    while time.monotonic() < deadline:
        time.sleep(1)
        for run in aggregator.runs():
            for stall in findings(run, "stalled"):
                paged.setdefault(run["run"], float(stall["message"].split()[3]))
    for name in _HANGING:
        seconds = paged.get(name, math.inf)
        yield f"{name}: stalled (within 90 s)", f"after {seconds:.0f} s", seconds <= 90
    for name in _WORKING:
        yield f"{name}: no page in 100 s", "paged" if name in paged else "none", name not in paged
    processes.end_all()


def captures(processes):
    busy = processes.python(_BUSY.format(digest=hashlib.sha256(b"2584").hexdigest()))
    busy.wait_for_output("ready")

    def capture(_):
        try:
            return bool(read_threads(busy.pid))
        except StackError:
            return False

    before = os.times()
    with ThreadPoolExecutor(2) as pool:
        read = sum(pool.map(capture, range(CAPTURES)))
    cpu_seconds = sum(os.times()[:4]) - sum(before[:4])
    (processes.folder / "stop").touch()
    is_unharmed = busy.wait(60) == 0
    figure = f"{'unharmed' if is_unharmed else 'HARMED'}; {read:,} gave stacks"
    yield f"{CAPTURES:,} captures of a busy process", figure, is_unharmed
    yield "CPU for a capture", f"{cpu_seconds / CAPTURES * 1e3:.0f} ms", None


def run(processes):
    for part in (gloo, megatron, deadlines, captures):
        yield from part(processes)
