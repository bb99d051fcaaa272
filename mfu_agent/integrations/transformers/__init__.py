"""A callback for transformers' Trainer."""

from __future__ import annotations

import functools
import sys
from typing import Any

from mfu_agent.integrations.transformers.steps import TRAINER, TrainerSteps
from mfu_agent.integrations.wrapping import call_before
from mfu_agent.safety.frames import outer_variables
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import Patches, Target
from mfu_agent.trainer.job.placement import warn_on_rank_zero, warn_when_training
from mfu_agent.trainer.steps.sources import FROM_TRAINER, REQUESTED

LIBRARY = TrainerSteps.library


class _Events:
    """Reports each optimizer step, and evaluation, generation and checkpoints as phases.

    Trainer(model, args, ..., callbacks=[MFUCallback()])
    """

    _precedence = REQUESTED

    def __init__(self) -> None:
        self._steps: TrainerSteps | None = None

    @guarded
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()  # A run that raised never got there.
        trainer = _calling_trainer()
        # Another of these callbacks may have come first.
        if trainer is not None and _find_callback(trainer) in (self, None):
            steps = TrainerSteps(trainer, self._precedence)
            if steps.attach():
                self._steps = steps
                steps.begin(trainer)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.end_step()

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.detach()


def __getattr__(name: str) -> Any:
    """`MFUCallback` is made on first use, since its base class takes seconds to import."""
    if name != "MFUCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _make_callback_class()


@functools.cache
def _make_callback_class() -> type:
    from transformers import TrainerCallback

    names = {"__module__": __name__, "__doc__": _Events.__doc__}
    return type("MFUCallback", (_Events, TrainerCallback), names)


def _calling_trainer() -> Any:
    kind = getattr(sys.modules.get(TRAINER), "Trainer", ())
    for (caller,) in outer_variables("self"):
        if isinstance(caller, kind):
            return caller
    warn_on_rank_zero("trainer", "MFUCallback was not called by a transformers Trainer.")
    return None


def _find_callback(trainer: Any) -> _Events | None:
    return next(
        (one for one in trainer.callback_handler.callbacks if isinstance(one, _Events)), None
    )


def _add_callback(trainer: Any, *_: Any, **__: Any) -> None:
    if _find_callback(trainer) is None:
        callback = _make_callback_class()()
        callback._precedence = FROM_TRAINER
        trainer.add_callback(callback)


PATCHES = Patches(warn_when_training)
ON_IMPORT = {Target(TRAINER, "Trainer.train"): call_before(_add_callback)}
