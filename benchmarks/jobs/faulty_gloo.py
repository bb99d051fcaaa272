"""One rank of a real gloo job, which plays the trials given as JSON, each as a run of its own.

Work and faults sleep, so that many jobs can share a few cores. The loader, the collector, Dynamo
and the scheduler are real. Rank 0 prints each stage's start, and its work for each second.
"""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import mfu_agent

PEAK_TFLOPS, MFU = 1, 0.4
_SPINNER = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


class SlowToFree:
    def __init__(self, seconds):
        self.seconds, self.itself = seconds, self

    def __del__(self):
        time.sleep(self.seconds)


class Trial:
    def __init__(self, plan):
        self.plan, self.rank = plan, dist.get_rank()
        self.rng, self.timed_steps = random.Random(), 0
        self.step, self.size, self.faults, self.spinners = 0, 2, {}, []
        self.batches = iter(torch.utils.data.DataLoader(range(10**6), collate_fn=self.load))
        self.compiled = None
        if any(fault["kind"] == "recompiling" for fault in plan["faults"]):
            torch.compiler.reset()
            torch._dynamo.config.recompile_limit = 200
            self.compiled = torch.compile(lambda x: x * 2, backend=self.backend, dynamic=False)
            self.compiled(torch.ones(self.size))  # The first compilation imports half of torch.

    def own(self, kind):
        """The fault's seconds in this step, on this rank."""
        fault = self.faults.get(kind)
        if not fault or self.step % fault["every"]:
            return 0.0
        ranks = fault["ranks"]
        if fault["moves"]:
            ranks = [ranks[self.step // fault["every"] % len(ranks)]]
        return fault["seconds"] * fault["every"] * (self.rank in ranks)

    def load(self, _):
        time.sleep(self.own("input_wait"))

    def backend(self, graph, _):
        time.sleep(self.own("recompiling"))
        return graph

    def play_stage(self, kinds, seconds):
        """With no `seconds` it plays the last timed stage's steps again, for a fair comparison."""
        self.step = 0
        self.rng.seed(self.plan["seed"])  # The same on all ranks.
        self.faults = {f["kind"]: f for f in self.plan["faults"] if f["kind"] in kinds}
        cpus = os.sched_getaffinity(0)
        if self.own("cpu_starved"):
            os.sched_setaffinity(0, {max(cpus)})
            self.spinners = [subprocess.Popen([sys.executable, "-c", _SPINNER]) for _ in range(2)]
        began, work, is_over = time.monotonic(), 0.0, torch.zeros(1)
        while not is_over:
            is_last = (
                time.monotonic() - began > seconds if seconds else self.step + 1 == self.timed_steps
            )
            is_over[0] = self.rank == 0 and is_last
            work += self.play_step(is_over)
        ended, self.timed_steps = time.monotonic(), self.step
        for spinner in self.spinners:
            spinner.send_signal(signal.SIGKILL)
            spinner.wait()
        self.spinners = []
        os.sched_setaffinity(0, cpus)
        return {"began": began, "ended": ended, "speed": work / (ended - began)}

    def play_step(self, is_over):
        self.step += 1
        plan, began = self.plan, time.monotonic()
        next(self.batches)
        began = began if plan["loads_in_dt"] else time.monotonic()
        spread = self.faults.get("length_imbalance", {}).get("seconds", 0.0)
        offset = spread * self.rng.uniform(0.5, 1.5) * self.rng.choice((-1, 1))
        work = plan["work_seconds"] + (offset if self.rank else -offset)
        if seconds := self.own("gc_pauses"):
            SlowToFree(seconds)
            gc.collect()
        if self.compiled:
            self.size += bool(self.own("recompiling"))
            self.compiled(torch.ones(self.size))
        computed_at = time.thread_time() + plan["compute_ratio"] * work
        while time.thread_time() < computed_at:
            pass
        time.sleep(work * (1 - plan["compute_ratio"]) * self.rng.uniform(0.97, 1.03))
        dist.all_reduce(is_over)
        dt = time.monotonic() - began if plan["gives_dt"] else None
        mfu_agent.report_step(1000, dt, flops=work * MFU * PEAK_TFLOPS * 1e12)
        return plan["work_seconds"]


def main():
    dist.init_process_group("gloo")
    for plan in json.loads(sys.argv[1]):
        trial = Trial(plan)
        gc.freeze()  # A collection then costs what the fault says.
        mfu_agent.init(run=plan["run"], peak_tflops=PEAK_TFLOPS)
        stages = [trial.play_stage(*stage) for stage in plan["stages"]]
        mfu_agent.shutdown()
        if trial.rank == 0:
            print("trial", json.dumps({"run": plan["run"], "stages": stages}), flush=True)
        dist.barrier()


if __name__ == "__main__":
    main()
