"""A wait, from a real training process through its agent to the verdict in the job's log."""

import pytest

from tests.support.programs import ROOT
from tests.support.trainers import MEASURABLE, Trainer

_COLLECTING = """
import gc, select

class SlowToFree:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.1)

while not select.select([0], [], [], 0)[0]:
    SlowToFree()
    gc.collect(0)
    time.sleep(0.1)
    mfu_agent.report_step(1000)
"""


def test_collections_are_named_with_no_set_up_and_end_the_log(processes, aggregator):
    trainer = Trainer(processes, {**aggregator.env, **MEASURABLE})
    trainer.tell(_COLLECTING)
    found = aggregator.wait_for_finding("gc_pauses")
    assert (found["ranks"], found["severity"], found["blame"]) == ([0], "info", "code")
    assert 0.3 < found["cost"] < 0.7
    trainer.do("pass")
    assert trainer.finish() == []
    assert "Largest losses: (1) Garbage collection pauses" in trainer.process.output


@pytest.mark.slow
def test_the_guides_slow_job_is_told_to_add_workers(processes, aggregator):
    script = ("-m", "mfu_agent", "run", ROOT / "examples/troubled.py", "slow")
    job = processes.torchrun(2, *script, env={**aggregator.env, "MFU_AGENT_PEAK_TFLOPS": 1})
    output = job.finish(seconds=240)
    run = aggregator.wait_for_run(state="finished", steps=150, tokens=150 * 2 * 8 * 128)
    (found,) = (finding for finding in run["findings"] if finding["kind"] == "input_wait")
    assert (found["ranks"], found["severity"]) == ([0, 1], "info")
    assert "The loader has 0 workers" in output.partition("Largest losses")[2]
