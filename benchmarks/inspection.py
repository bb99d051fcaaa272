"""What looking at a large FP8 model's precision costs the training thread."""

from tests.megatron.harness import machine, wheels
from tests.support.programs import ROOT

_TARGET_SHARE = 1e-4


def run(processes):
    jobs = machine.Machine(wheels.CURRENT)
    try:
        result = jobs.run([ROOT / "benchmarks/jobs/inspected_model.py"], processes.folder).result()
    finally:
        jobs.close()
    yield "the recipe that was seen", result["recipe"], result["recipe"] == "current"
    figure = (
        f"{result['share']:.4%}: a look takes {result['median_seconds'] * 1e3:.2f} ms, a full scan "
        f"{result['scan_seconds'] * 1e3:.1f} ms, and the first {result['first_seconds']:.2f} s"
    )
    yield f"share of the time (under {_TARGET_SHARE:.2%})", figure, result["share"] < _TARGET_SHARE
