"""Trains a small model with one tool or none, and writes what the stopwatch read at each step."""

import contextlib
import functools
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, dataloader

from benchmarks.jobs.stopwatch import STEPS, WARM_UP_STEPS, Stopwatch

ALL_STEPS = WARM_UP_STEPS + STEPS


class Descent(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1e-3})

    def step(self, closure=None):
        self.update()

    def update(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-1e-3)


def time_from_inside(model_class):
    engine = torch.autograd.Variable._execution_engine
    names = (name for name in dir(engine) if not name.startswith("_"))
    stand_in = SimpleNamespace(**{name: getattr(engine, name) for name in names})
    torch.autograd.Variable._execution_engine = stand_in
    watch.inside(stand_in, "run_backward", "backward")
    watch.inside(dataloader._BaseDataLoaderIter, "__next__", "loader")
    watch.inside(model_class, "forward", "forward")
    watch.inside(Descent, "update", "optimizer")


def time_from_outside(model_class):
    watch.outside(torch.Tensor, "backward", "backward")
    watch.outside(model_class, "__call__", "forward")
    watch.outside(Descent, "step", "optimizer")


def attach(tool, model, config, length):
    """A context for each step, and a function to call with its tokens."""
    if tool == "report_step":
        package = importlib.import_module("mfu_agent")
        package.init(config, seq_len=length)
        # `mfu-agent run` stands aside for a script whose code names this function.
        return contextlib.nullcontext, getattr(package, tool)
    if tool == "prometheus":
        from prometheus_client import Counter, Histogram

        tokens, lengths = Counter("tokens", "."), Histogram("seconds", ".")
        return contextlib.nullcontext, lambda count: (tokens.inc(count), lengths.observe(0.1))
    if tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        return functools.partial(traceml_ai.trace_step, model), int
    return contextlib.nullcontext, int


def plain_loop(tool, width, length, trains=True):
    from train_gpt import Gpt

    time_from_inside(Gpt)
    model, loss = Gpt(1, width, 2, length), torch.zeros(())
    optimizer = Descent(model)
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": width, "n_head": 2, "vocab_size": 256}
    step_context, report = attach(tool, model, config, length)
    batches = iter(DataLoader(torch.randint(256, (4 * ALL_STEPS, length)), 4))
    for step in range(ALL_STEPS):
        if step == WARM_UP_STEPS:
            time_from_outside(Gpt)
            watch.start()
        ids = watch.timed(next, "loader")(batches)
        context = watch.timed(step_context, "step")()
        watch.timed(context.__enter__, "step")()
        if trains:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
            loss.backward()
            optimizer.step()
        watch.timed(context.__exit__, "step")(None, None, None)
        watch.timed(report, "step")(4 * length)
        if step >= WARM_UP_STEPS:
            watch.end_step()
    watch.stop()
    return loss.item()


def trainer_loop(tool, is_padded=False):
    import transformers

    def follow_steps(*args, **kwargs):
        """The Trainer calls this between steps, outside all that is timed."""
        if trainer.state.global_step == WARM_UP_STEPS:
            time_from_outside(model_class)
            watch.outside(dataloader._BaseDataLoaderIter, "__next__", "loader")
            watch.outside(trainer, "training_step", "step")
            watch.outside(trainer.callback_handler, "call_event", "step")
            watch.start()
        elif trainer.state.global_step > WARM_UP_STEPS:
            watch.end_step()
        if trainer.state.global_step == ALL_STEPS:
            watch.stop()

    callbacks, model_class = [], transformers.GPT2LMHeadModel
    time_from_inside(model_class)
    watch.inside(transformers.Trainer, "training_step", "step")
    if tool == "callback":
        from mfu_agent.integrations.transformers import MFUCallback

        callbacks = [MFUCallback()]
    if tool == "traceml":
        from traceml_ai.integrations import huggingface

        huggingface.init()
        callbacks = [huggingface.TraceMLTrainerCallback()]
    model = model_class(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=256))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (4 * ALL_STEPS, 32))]
    for row in rows if is_padded else ():
        row["attention_mask"] = (torch.arange(32) < torch.randint(24, 33, ())).long()
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        max_steps=ALL_STEPS,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=callbacks, optimizers=(Descent(model), None)
    )
    trainer._maybe_log_save_evaluate = follow_steps
    return trainer.train().training_loss


LOOPS = {
    "tiny": functools.partial(plain_loop, width=16, length=8),
    "larger": functools.partial(plain_loop, width=64, length=64),
    "empty": functools.partial(plain_loop, width=16, length=8, trains=False),
    "trainer": trainer_loop,
    "padded": functools.partial(trainer_loop, is_padded=True),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    loop, tool, processes = sys.argv[1:]
    watch = Stopwatch(int(processes))
    last_loss = LOOPS[loop](tool)
    result = {"steps": watch.steps, "loss": last_loss.hex()}
    Path(f"{tool}.json").write_text(json.dumps(result))
