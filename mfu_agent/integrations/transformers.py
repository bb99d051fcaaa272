"""A callback for transformers' Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from transformers import Trainer, TrainerCallback

from mfu_agent.channel.messages import Layout
from mfu_agent.integrations import trl
from mfu_agent.integrations.wrapping import as_phase, call_before, guarded, is_wrapped, wrap
from mfu_agent.trainer.api import latest, phase
from mfu_agent.trainer.frameworks.frames import outer_variables
from mfu_agent.trainer.guard import warn_on_rank_zero
from mfu_agent.trainer.inspection.modules import Chunks, forward_package
from mfu_agent.trainer.lifecycle import LIFECYCLE
from mfu_agent.trainer.step_source import StepSource


class TrainerSteps(StepSource):
    """Follows one call of `Trainer.train`. Callbacks see no batch, so it wraps `training_step`."""

    name = "transformers"
    reported_scope = "replica"

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._chunks = trainer, Chunks(trainer.model)
        self._other_models = Chunks(trl.find_other_models(trainer))
        self._layout, self._sequence_shards = _read_layout(trainer)
        self._mixed_precision = trainer.accelerator.mixed_precision
        self._originals: list[tuple[Any, str, Any]] = []
        self._tokens = 0
        self._skips_data = trainer.state.global_step > 0
        self.runs_only_the_model = _is_unchanged(trainer)
        if trainer.args.n_gpu > 1 or getattr(trainer, "is_model_parallel", False):
            self.problem = "One process drives several GPUs: start one for each, with torchrun."

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    def find_other_models(self) -> list[Any]:
        return self._other_models.get()

    def layout(self, chunks: list[Any], world_size: int) -> Layout | None:
        return self._layout

    def requested_precision(self, chunks: list[Any]) -> str:
        return self._mixed_precision if self._mixed_precision in ("fp8", "bf16", "fp16") else ""

    def begin(self) -> None:
        trainer = self._trainer
        wrappers = [
            (trainer, "training_step", call_before(self._see_batch)),
            (trainer, "evaluate", as_phase("eval")),
            (trainer, "predict", as_phase("eval")),
            (trainer, "_save_checkpoint", as_phase("checkpoint")),
            (trainer, "log", _with_figures),
            *((owner, name, _as_generation) for owner, name in trl.generation_methods(trainer)),
        ]
        for owner, name, wrapper in wrappers:
            self._originals.append((owner, name, vars(owner).get(name)))
            wrap(owner, name, wrapper)

    def end_step(self) -> None:
        tokens, self._tokens = self._tokens, 0
        self.report(tokens or None, None)

    def end(self) -> None:
        for owner, name, original in self._originals:
            if original is not None:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
        self._trainer, self._originals = None, []  # The user must be able to free the trainer.
        self.detach()

    @guarded
    def _see_batch(self, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
        self.attach()
        if self._skips_data:  # A resumed run has read and discarded the data of its earlier steps.
            self._skips_data = False
            self.restart_clock()
        batch = inputs if isinstance(inputs, Mapping) else {}
        self.see_batch(batch, self._sequence_shards)
        if shape := getattr(batch.get("input_ids"), "shape", ()):
            self._tokens += prod(shape) * self._sequence_shards


def _read_layout(trainer: Any) -> tuple[Layout | None, int]:
    """The layout, and the parts that a batch's rows have been split into, as under Ulysses."""
    tp, cp, sp = (getattr(trainer, f"get_{n}_size", lambda: 1)() for n in ("tp", "cp", "sp"))
    if cp * sp == 1:
        cp = trl.whole_batch_shards(trainer)
        if cp == 1 and trl.splits_sequences_unseen(trainer):
            return None, 1
    sizes = {"tp": tp, "cp": cp * sp} if tp * cp * sp > 1 else {}
    return Layout(tp * cp * sp, sizes), sp


def _is_unchanged(trainer: Any) -> bool:
    """Whether transformers' own code computes the loss, on a model that nobody has edited."""
    methods = ("training_step", "compute_loss", "_prepare_inputs")
    functions = [getattr(getattr(trainer, name), "__func__", None) for name in methods]
    return (
        functions == [getattr(Trainer, name) for name in methods]
        and getattr(trainer, "compute_loss_func", None) is None
        and all(_is_stock(module, trainer.model) for module in trainer.model.modules())
    )


def _is_stock(module: Any, model: Any) -> bool:
    """accelerate replaces the model's `forward`, and checkpointing hooks the embedding."""
    is_hooked = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()] != []
    return (
        forward_package(module) in ("transformers", "torch", "peft")
        and (module is model or "forward" not in vars(module))
        and (not is_hooked or hasattr(module, "num_embeddings"))
    )


def _with_figures(log: Callable[..., Any]) -> Callable[..., Any]:
    """The loggers' callbacks come before ours, so the figures are added before any of them."""

    def call(logs: Any, *args: Any, **kwargs: Any) -> Any:
        is_training_log = isinstance(logs, dict) and "loss" in logs
        for name, figure in latest().items() if is_training_log else ():
            logs.setdefault(name, figure)
        return log(logs, *args, **kwargs)

    return call


def _as_generation(generate: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = LIFECYCLE.recorder
        if recorder is None or recorder.link.phases.current:  # It is part of an evaluation.
            return generate(*args, **kwargs)
        with phase("generation"):
            return generate(*args, **kwargs)

    return call


class MFUCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each optimizer step, and evaluation, generation and checkpoints as phases.

    Trainer(model, args, ..., callbacks=[MFUCallback()])
    """

    def __init__(self) -> None:
        self._steps: TrainerSteps | None = None

    @guarded
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()  # A run that raised never got there.
        trainer = _calling_trainer()
        # Another of these callbacks may have come first.
        if trainer is not None and not is_wrapped(trainer.training_step):
            steps = TrainerSteps(trainer)
            if steps.attach():
                self._steps = steps
                steps.begin()

    @guarded
    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.end_step()

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.end()


def _calling_trainer() -> Any:
    for (caller,) in outer_variables("self"):
        if isinstance(caller, Trainer):
            return caller
    warn_on_rank_zero("trainer", "MFUCallback was not called by a transformers Trainer.")
    return None
