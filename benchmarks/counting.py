"""What counting a model costs the training thread: its hook at each step, and its recordings."""

import sys
from statistics import median
from time import thread_time

from tests.support.programs import ROOT
from tests.support.servers import Aggregator

STEPS = 40


def run(processes):
    env = {**Aggregator(processes).start().env, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1}
    output = processes.start(sys.executable, "-m", __name__, env=env).finish()
    total, recorded, hook = map(float, output.partition("RESULT")[2].split()[:3])
    yield (
        f"Observing 32 layers, in {recorded:.0f} steps (under 3.6 s)",
        f"{total:.2f} s",
        total < 3.6,
    )
    yield "The hook and the count of a padded batch, for each step", f"{hook * 1e6:.0f} µs", None


def measure():
    import torch

    import mfu_agent
    from mfu_agent.trainer.lifecycle import LIFECYCLE
    from tests.counting.loops import ids, llama, train

    def timed(work, *arguments, **keywords):
        began = thread_time()
        work(*arguments, **keywords)
        return thread_time() - began

    def batch(length):
        tokens = ids(2, length)
        mask = torch.arange(length) < torch.tensor([[length], [5]])
        return {"input_ids": tokens, "labels": tokens, "attention_mask": mask}

    # It has the operators of Llama-3-8B, and an edited layer, so no formula counts it.
    model = llama(num_hidden_layers=32)
    model.model.layers[0].mlp = torch.nn.Linear(32, 32)
    batches = [batch(10 + step % 8) for step in range(STEPS)]
    alone = median(timed(train, model, [one], report=False) for one in batches[:8])
    mfu_agent.init(model)
    extra = []
    for one in batches:
        seconds = timed(train, model, [one])
        extra += [seconds - alone] * LIFECYCLE.recorder._totals.is_slowed
    totals = LIFECYCLE.recorder._totals
    assert totals.counted_seconds > totals.seconds * 0.999

    def step_without_the_model():
        counter = LIFECYCLE.recorder.work.counter
        counter.watcher.see_call(model, (), batches[0])
        counter.watcher._nodes = nodes
        mfu_agent.report_step(None, 1e-6)

    nodes = next(iter(LIFECYCLE.recorder.work.counter._states.values())).nodes
    hook = median(timed(step_without_the_model) for _ in range(500))
    print("RESULT", sum(extra), len(extra), hook)


if __name__ == "__main__":
    measure()
