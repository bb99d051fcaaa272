"""A wait, from a real training process through its agent to the verdict in the job's log."""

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
