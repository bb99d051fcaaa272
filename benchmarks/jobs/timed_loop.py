"""Trains a small model, and writes the thread's CPU time for each step outside torch's own work.

Each call that a tool may wrap or hook is timed from outside, and again from inside by a wrapper
that was put on first. The difference is what lies between: the tool, and these timers themselves.
"""

import contextlib
import functools
import gc
import json
import sys
from collections import Counter
from pathlib import Path
from time import thread_time

import torch
from torch.utils.data import DataLoader, dataloader

WARM_UP_STEPS, STEPS = 40, 300
seconds = Counter()


def timed(function, part, sign):
    @functools.wraps(function)
    def call(*args, **kwargs):
        began = thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += sign * (thread_time() - began)

    return call


def inside(owner, name, part):
    setattr(owner, name, timed(getattr(owner, name), part, -1))


def outside(function, part):
    return timed(function, part, 1)


def time_collector_callbacks():
    """Puts a callback before and after those that are there."""

    def clock(sign):
        return lambda *_: seconds.update(collector=sign * thread_time())

    gc.callbacks[:] = [clock(-1), *gc.callbacks, clock(1)]


class Descent(torch.optim.Optimizer):
    def step(self):
        self.update()

    def update(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-1e-3)


def plain_loop(tool, width=16, length=8):
    from train_gpt import Gpt

    inside(Gpt, "forward", "forward")
    inside(torch.Tensor, "backward", "backward")
    inside(Descent, "update", "optimizer")
    model = Gpt(1, width, 2, length)
    optimizer, step_context, report = Descent(model.parameters(), {}), contextlib.nullcontext, int
    if tool == "mfu_agent":
        import mfu_agent

        shape = {
            "model_type": "gpt2",
            "n_layer": 1,
            "n_embd": width,
            "n_head": 2,
            "vocab_size": 256,
        }
        mfu_agent.init(shape, seq_len=length)
        report = mfu_agent.report_step
    if tool == "prometheus":
        import prometheus_client

        tokens, lengths = prometheus_client.Counter("a", "."), prometheus_client.Histogram("b", ".")

        def report(count):
            tokens.inc(count)
            lengths.observe(0.1)

    if tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        step_context = functools.partial(traceml_ai.trace_step, model)
    batches = iter(DataLoader(torch.randint(256, (4 * (WARM_UP_STEPS + STEPS), length)), 4))
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            time_collector_callbacks()
            seconds.clear()
        ids = outside(next, "loader")(batches)
        context = outside(step_context, "step")()
        outside(context.__enter__, "step")()
        optimizer.zero_grad()
        logits = outside(model, "forward")(ids)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        outside(loss.backward, "backward")()
        outside(optimizer.step, "optimizer")()
        outside(context.__exit__, "step")(None, None, None)
        outside(report, "step")(4 * length)
    return loss.item()


def trainer_loop(tool):
    import transformers

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == WARM_UP_STEPS:
                iterator = dataloader._BaseDataLoaderIter
                iterator.__next__ = outside(iterator.__next__, "loader")
                trainer.training_step = outside(trainer.training_step, "step")
                model_class.__call__ = outside(model_class.__call__, "forward")
                callback.on_step_end = outside(callback.on_step_end, "step")
                time_collector_callbacks()
                seconds.clear()

    callback, model_class = transformers.TrainerCallback(), transformers.GPT2LMHeadModel
    if tool == "mfu_agent":
        from mfu_agent.integrations.transformers import MFUCallback

        callback = MFUCallback()
    inside(transformers.Trainer, "training_step", "step")
    inside(model_class, "forward", "forward")
    model = model_class(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=256))
    steps = WARM_UP_STEPS + STEPS
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (4 * steps + 4, 32))]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, max_steps=steps, report_to=[], save_strategy="no"
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[callback, Stopwatch()]
    )
    return trainer.train().training_loss


if __name__ == "__main__":
    torch.manual_seed(0)
    inside(dataloader._BaseDataLoaderIter, "__next__", "loader")
    # The larger model's steps push everything else out of the CPU's caches.
    cold_loop = functools.partial(plain_loop, width=64, length=64)
    loop, tool = sys.argv[1:]
    last_loss = {"plain": plain_loop, "cold": cold_loop, "trainer": trainer_loop}[loop](tool)
    parts = {part: total / STEPS * 1e6 for part, total in seconds.items()}
    Path(f"{tool}.json").write_text(json.dumps({"microseconds": parts, "loss": last_loss.hex()}))
