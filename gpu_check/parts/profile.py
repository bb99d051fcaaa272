"""Has `mfu-agent profile` record a small job twice, and times its steps before and after."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

import mfu_agent
from gpu_check.aggregator import running_aggregator
from gpu_check.figure import Figure, check
from gpu_check.models import SmallTrainer
from gpu_check.rig import Rig

_RUN = "gpu-check-profile"
_MOST_SLOWDOWN = 1.05


def run(rig: Rig) -> Iterator[Figure]:
    trainer = SmallTrainer(rig)

    def step() -> float:
        began = time.perf_counter()
        trainer.step()
        if not rig.is_rehearsal:  # The mock device would have the profiler look for a GPU.
            rig.torch.cuda.synchronize()
        mfu_agent.report_step(trainer.ROWS)
        return time.perf_counter() - began

    def step_seconds() -> float:
        return median(step() for _ in rig.lasting(3, least_turns=50))

    with running_aggregator() as aggregator:
        aggregator.start_run(_RUN, trainer.model)
        before = step_seconds()
        # A second capture after CUPTI has been detached is known to lose the GPU's events at times.
        for capture in ("first", "second"):
            with tempfile.TemporaryFile() as output:
                command = [sys.executable, "-m", "mfu_agent", "profile", _RUN, "--json"]
                process = subprocess.Popen(command, stdout=output)
                while process.poll() is None:
                    step()
                yield check(f"the {capture} capture is explained", process.returncode == 0)
                output.seek(0)
                ranks = json.load(output)["ranks"] if process.returncode == 0 else []
            yield check(f"the {capture} has matmuls", any(one["matmul_flops"] for one in ranks))
        ratio = step_seconds() / before
        result = aggregator.finish_run(_RUN)
    limit = f"under {_MOST_SLOWDOWN}"
    yield Figure("a step after, over one before", ratio, "", limit, ratio < _MOST_SLOWDOWN)
    yield Figure("both captures cost", result["phase_seconds"].get("profile"), "s")
