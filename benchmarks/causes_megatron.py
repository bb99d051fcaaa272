"""Follows the advice on real two-rank Megatron jobs, and compares each cost with the gain."""

import os
import re

from tests.megatron.harness import machine, wheels
from tests.megatron.training import ARGUMENTS, RUN
from tests.support.programs import ROOT
from tests.support.servers import Aggregator
from tests.support.trainers import MEASURABLE

_SCRIPT = ROOT / "benchmarks/jobs/paced_megatron.py"
_PIPELINE = "--pipeline-model-parallel-size 2 --num-layers 6 --untie-embeddings-and-output-weights"
_HEAVY_HEAD = f"{_PIPELINE} --vocab-size 1663"  # It weighs about two layers.


def run(processes):
    aggregator, jobs = Aggregator(processes).start(), machine.Machine(wheels.CURRENT)

    def train(name, flags, steps=16, fault=""):
        env = {**aggregator.env, "MFU_AGENT_RUN": name, "FAULT": fault}
        env["MFU_AGENT_PEAK_TFLOPS"] = MEASURABLE["MFU_AGENT_PEAK_TFLOPS"]
        flags = f"{ARGUMENTS} --bf16 --train-iters {steps} {flags}"
        jobs.run([*RUN, _SCRIPT, *flags.split()], processes.folder, ranks=2, env=env)
        return aggregator.wait_for_run(name=name, state="finished", coverage=1)

    try:
        healthy = train("healthy", "--num-layers 4", 30)
        yield "findings with no fault", [f["kind"] for f in healthy["findings"]] or "none", None
        for kind, fault in (("input_wait", "input=0.06"), ("gc_pauses", "gc=0.04")):
            found = train(kind, "--num-layers 4", 30, fault)
            yield _compare(kind, [0], found, healthy)
        uneven = train("uneven", _HEAVY_HEAD)
        advice = _find(uneven, "stage_imbalance").get("advice", "")
        yield "advice", advice, None
        flags = f"{_HEAVY_HEAD} {' '.join(re.findall(r'--[a-z-]+ [0-9]+', advice))}"
        even = train("even", flags)
        yield _compare("stage_imbalance", [1], uneven, even)
        # Twice the microbatches save half of the bubble's time.
        bubble = _find(even, "pipeline_bubble").get("cost", 0.0)
        gain = _gain(even, train("longer", f"{flags} --global-batch-size 16", 10))
        figure = f"half its cost is {bubble / 2:.1%}, and twice the microbatches gain {gain:.1%}"
        yield "pipeline_bubble", figure, abs(bubble / 2 - gain) <= 0.05
        yield "load", f"{os.getloadavg()[1]:.1f} over five minutes", None
    finally:
        jobs.close()


def _find(run, kind):
    return next((finding for finding in run["findings"] if finding["kind"] == kind), {})


def _gain(faulty, mended):
    return 1 - faulty["steady"]["tokens_per_second"] / mended["steady"]["tokens_per_second"]


def _compare(kind, ranks, faulty, mended):
    found, gain = _find(faulty, kind), _gain(faulty, mended)
    if not found:
        return kind, f"not named; gain {gain:.1%}", False
    figure = f"ranks {found['ranks']}, cost {found['cost']:.1%}, gain {gain:.1%}"
    return kind, figure, found["ranks"] == ranks and abs(found["cost"] - gain) <= 0.05
