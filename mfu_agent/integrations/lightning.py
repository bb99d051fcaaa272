"""A callback for Lightning, whether it is imported as `lightning` or as `pytorch_lightning`."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from mfu_agent.integrations.pytorch.dtensor import DTensorJob
from mfu_agent.integrations.wrapping import as_phase, call_before
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import MFU, Patches, Target
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.libraries import Library
from mfu_agent.trainer.job.placement import warn_when_training
from mfu_agent.trainer.steps.api import latest, phase
from mfu_agent.trainer.steps.sources import FROM_TRAINER, REQUESTED
from mfu_agent.trainer.steps.step_source import StepSource

LIBRARY = Library("Lightning", "lightning", (2, 5), other_distribution="pytorch-lightning")
PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PRECISIONS = {"bf16": "bf16", "16": "fp16"}  # By the first word of "bf16-mixed" and the like.
_SAVE = Target("lightning.pytorch", "Trainer.save_checkpoint", MFU)


class LightningSteps(StepSource, DTensorJob):
    """Follows one call of `Trainer.fit`."""

    name, library = LIBRARY.title, LIBRARY
    reported_scope = "replica"
    closure_calls = tuple(
        Target(package, "strategies.Strategy.training_step") for package in PACKAGES
    )

    def __init__(self, trainer: Any, module: Any, precedence: int) -> None:
        self.precedence = precedence
        self._chunks = WeakModules(module)
        self._precision = _PRECISIONS.get(str(trainer.precision).partition("-")[0], "")
        self._optimizer_steps = trainer.global_step
        self._evaluation: phase | None = None

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    def requested_precision(self, chunks: list[Any]) -> str:
        return self._precision

    def end_batch(self, trainer: Any) -> None:
        """A batch ends a step if any optimizer has stepped, however many did."""
        if trainer.global_step == self._optimizer_steps or not self.attach():
            return
        self._optimizer_steps = trainer.global_step
        self.report(None, None)
        # Lightning numbers its own logs by the batches that stepped before this one.
        step = trainer.fit_loop.epoch_loop._batches_that_stepped
        interval = trainer.log_every_n_steps
        if interval and (step + 1) % interval == 0:
            own = trainer._logger_connector._callback_metrics  # The user may log an `mfu` too.
            figures = {name: value for name, value in latest().items() if name not in own}
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(dict(figures), step=step)

    def give_way(self) -> None:
        self.end_evaluation()
        super().give_way()

    def begin_evaluation(self) -> None:
        self.end_evaluation()
        self._evaluation = phase("eval")
        self._evaluation.__enter__()

    def end_evaluation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is not None:
            evaluation.__exit__()


class MFUCallback:
    """Reports each optimizer step, and validation and checkpoints as phases.

        Trainer(..., callbacks=[MFUCallback()])

    The run's figures go to the trainer's loggers every `log_every_n_steps`.
    """

    _steps: LightningSteps | None = None
    _precedence = REQUESTED

    def __new__(cls, *_: Any, **__: Any) -> MFUCallback:
        # Each package accepts only its own `Callback`, and may be imported after this module.
        loaded = [sys.modules[name] for name in PACKAGES if name in sys.modules]
        packages = loaded or [importlib.import_module(PACKAGES[0])]
        classes: tuple[Any, ...] = (cls, *(package.Callback for package in packages))
        return object.__new__(_with_bases(classes))

    def __reduce__(self) -> tuple[Any, ...]:
        """`ddp_spawn` pickles callbacks, and the class that `__new__` made can't be imported."""
        own_class = vars(type(self)).get("_own_class", type(self))
        return own_class.__new__, (own_class,), {**vars(self), "_steps": None}

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_end()
        if next(one for one in trainer.callbacks if isinstance(one, MFUCallback)) is self:
            steps = LightningSteps(trainer, pl_module, self._precedence)
            if steps.attach():
                self._steps = steps
                # No hook surrounds a save. The class is wrapped so that the trainer still pickles.
                steps.patches.wrap({_SAVE: as_phase("checkpoint")}, on=type(trainer))

    @guarded
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.end_batch(trainer)

    @guarded
    def on_validation_start(self, *_: Any) -> None:
        if self._steps is not None and self._steps.is_reporting():
            self._steps.begin_evaluation()

    @guarded
    def on_validation_end(self, *_: Any) -> None:
        if self._steps is not None:
            self._steps.end_evaluation()

    @guarded
    def on_train_end(self, *_: Any) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.detach()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


@functools.cache
def _with_bases(classes: tuple[type, ...]) -> type[MFUCallback]:
    cls, *bases = classes
    missing = tuple(base for base in bases if not issubclass(cls, base))
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_own_class": cls}
    return type(cls.__name__, (cls, *missing), names) if missing else cls


def _add_callback(trainer: Any, *_: Any, **__: Any) -> None:
    if not any(isinstance(callback, MFUCallback) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, MFUCallback())  # Lightning keeps its checkpoints last.
        trainer.callbacks[0]._precedence = FROM_TRAINER


PATCHES = Patches(warn_when_training)
ON_IMPORT = {
    Target(f"{package}.trainer.trainer", "Trainer.fit"): call_before(_add_callback)
    for package in PACKAGES
}
