"""Follows transformers' Trainer, and those that extend it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from mfu_agent.channel.messages import Layout
from mfu_agent.integrations.transformers import trl
from mfu_agent.integrations.wrapping import as_phase, call_before
from mfu_agent.safety.guard import swallow
from mfu_agent.safety.patches import MFU, STEPS, Target
from mfu_agent.torch_access.hooks import has_hooks
from mfu_agent.torch_access.modules import WeakModules, forward_package
from mfu_agent.trainer.job.libraries import Library
from mfu_agent.trainer.steps.api import latest
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE
from mfu_agent.trainer.steps.step_source import StepSource

LIBRARY = Library("transformers", "transformers", (4, 47))
TRAINER = "transformers.trainer"
_STEP = Target(TRAINER, "Trainer.training_step", STEPS)
_EVALUATIONS = [Target(TRAINER, f"Trainer.{name}") for name in ("evaluate", "predict")]
_SAVE = Target(TRAINER, "Trainer._save_checkpoint", MFU)
_LOG = Target(TRAINER, "Trainer.log")


class TrainerSteps(StepSource):
    """Follows one call of `Trainer.train`. Callbacks see no batch, so it wraps `training_step`."""

    name, library = LIBRARY.title, LIBRARY
    reported_scope = "replica"

    def __init__(self, trainer: Any, precedence: int) -> None:
        self.precedence, self._chunks = precedence, WeakModules(trainer.model)
        self._other_models = WeakModules(trl.find_other_models(trainer))
        self._layout, self._sequence_shards = _read_layout(trainer)
        self._mixed_precision = trainer.accelerator.mixed_precision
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

    def begin(self, trainer: Any) -> None:
        wrappers = {
            _STEP: call_before(self._see_batch),
            **dict.fromkeys(_EVALUATIONS, as_phase("eval")),
            _SAVE: as_phase("checkpoint"),
            _LOG: _with_figures,
        }
        self.patches.wrap(wrappers, on=trainer)
        for target, owner in trl.find_generators(trainer).items():
            self.patches.wrap({target: as_phase("generation", _is_outside_phases)}, on=owner)

    def end_step(self) -> None:
        """It never raises."""
        tokens, self._tokens = self._tokens, 0
        try:
            self.report(tokens or None, None)
        except Exception as error:
            swallow(error, "reporting a step")

    def _see_batch(self, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
        self.attach()
        if self._skips_data:  # A resumed run has read and discarded the data of its earlier steps.
            self._skips_data = False
            self.restart_clock()
        batch = inputs if isinstance(inputs, (dict, Mapping)) else {}  # Testing dict is quicker.
        self.see_batch(batch, self._sequence_shards)
        if count_tokens := getattr(batch.get("input_ids"), "numel", None):
            self._tokens += count_tokens() * self._sequence_shards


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
        functions == [getattr(sys.modules[TRAINER].Trainer, name) for name in methods]
        and getattr(trainer, "compute_loss_func", None) is None
        and all(_is_stock(module, trainer.model) for module in trainer.model.modules())
    )


def _is_stock(module: Any, model: Any) -> bool:
    """accelerate replaces the model's `forward`, and checkpointing hooks the embedding."""
    return (
        forward_package(module) in ("transformers", "torch", "peft")
        and (module is model or "forward" not in vars(module))
        and (not has_hooks(module) or hasattr(module, "num_embeddings"))
    )


def _with_figures(log: Callable[..., Any]) -> Callable[..., Any]:
    """The loggers' callbacks come before ours, so the figures are added before any of them."""

    def call(logs: Any, *args: Any, **kwargs: Any) -> Any:
        is_training_log = isinstance(logs, dict) and "loss" in logs
        for name, figure in latest().items() if is_training_log else ():
            logs.setdefault(name, figure)
        return log(logs, *args, **kwargs)

    return call


def _is_outside_phases(*_: Any, **__: Any) -> bool:
    """Text that is generated inside an evaluation is part of that."""
    return LIFECYCLE.queue is not None and not LIFECYCLE.queue.link.phases.current
