"""What recording a model's steps costs the training thread in an hour's run."""

import sys
from statistics import median
from time import thread_time

from tests.support.programs import ROOT
from tests.support.servers import Aggregator

_STEPS = 24
_CHECKS_AN_HOUR = 6  # A step is recorded again every ten minutes.
_BUDGET_SECONDS = 3.6


def run(processes):
    env = {**Aggregator(processes).start().env, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1}
    output = processes.start(sys.executable, "-m", __name__, env=env).finish()
    first, recordings, check = map(float, output.partition("RESULT")[2].split()[:3])
    total = first + _CHECKS_AN_HOUR * check
    yield "The first steps of 32 layers", f"{first:.2f} s for {recordings:.0f} recordings", None
    yield "A later recording", f"{check:.2f} s", None
    yield (
        f"An hour's recordings (under {_BUDGET_SECONDS} s, which is 0.1%)",
        f"{total:.2f} s, {total / 3600:.3%}",
        total < _BUDGET_SECONDS,
    )


def measure():
    import torch

    import mfu_agent
    from mfu_agent.trainer.counting import work_counter
    from mfu_agent.trainer.counting.recording import observer
    from mfu_agent.trainer.lifecycle import LIFECYCLE
    from tests.counting.loops import ids, train
    from tests.counting.transformers_models import llama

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
    batches = [batch(10 + step % 8) for step in range(_STEPS)]
    alone = median(timed(train, model, [one], report=False) for one in batches[:8])
    traces, read_trace = [], observer.Trace
    observer.Trace = lambda data: traces.append(len(data)) or read_trace(data)
    first = timed(mfu_agent.init, model)
    for one in batches:
        seconds = timed(train, model, [one])
        first += (seconds - alone) * LIFECYCLE.recorder._totals.is_slowed
    totals, recordings = LIFECYCLE.recorder._totals, len(traces)
    assert totals.counted_seconds > totals.seconds * 0.999

    work_counter._CHECK_SECONDS, observer._FIRST_BUDGET_SECONDS = 0, 3600
    train(model, batches[:1])
    check = median(timed(train, model, [one]) for one in batches[:5]) - alone
    assert len(traces) == recordings + 5
    print("RESULT", first, recordings, check)


if __name__ == "__main__":
    measure()
