"""Wraps torch so that a plain loop's optimizers, backward passes, evaluation and saves are seen."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

from mfu_agent.integrations.pytorch import writers
from mfu_agent.integrations.pytorch.optimizer_steps import OPTIMIZER_STEPS
from mfu_agent.integrations.wrapping import as_phase
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import Target, Wrapper
from mfu_agent.torch_access import targets
from mfu_agent.torch_access.compiler import as_hook, listening, skip_frame, surrounding
from mfu_agent.torch_access.live_modules import LIVE_MODULES
from mfu_agent.trainer.job.libraries import TORCH
from mfu_agent.trainer.link.flight_recorder import offer_pipe

LIBRARY, PATCHES = TORCH, OPTIMIZER_STEPS.patches
_UPDATES, _GRAPHS = OPTIMIZER_STEPS.updates, OPTIMIZER_STEPS.graphs
_OTHERS_SAVES = [
    Target("safetensors.torch", "save_file"),
    Target("accelerate.accelerator", "Accelerator.save_state"),
    Target("accelerate.accelerator", "Accelerator.save_model"),
]


def _finding_models(initialize: Callable[..., Any]) -> Any:
    LIVE_MODULES.start()
    return listening(_see_optimizer, after=True)(initialize)


@guarded
def _see_optimizer(optimizer: Any, *_: Any, **__: Any) -> None:
    _wrap_step(optimizer)
    OPTIMIZER_STEPS.see_new_optimizer(optimizer)


@guarded
def _see_joining(*_: Any, **__: Any) -> None:
    offer_pipe()


def follow_earlier_optimizers() -> Any:
    """A scheduler keeps the `step` that it found, so only torch's hook sees every optimizer."""
    hook = as_hook(_UPDATES.see_returned)
    return sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook)


def _as_mode_change(train: Callable[..., Any]) -> Callable[..., Any]:
    """Many loops call `train` at each step, and it calls itself for every module."""
    changing = listening(OPTIMIZER_STEPS.see_mode)(train)

    @skip_frame
    def call(self: Any, mode: object = True) -> Any:
        return (train if getattr(self, "training", mode) is mode else changing)(self, mode)

    return call


@guarded
def _wrap_step(optimizer: Any, *_: Any) -> None:
    PATCHES.wrap({targets.OPTIMIZER_STEP: _UPDATES.wrap}, on=type(optimizer))


def _as_set_up(initialize: Callable[..., Any]) -> Callable[..., Any]:
    def call(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        OPTIMIZER_STEPS.begin_pipeline_set_up(schedule)
        try:
            return initialize(schedule, *args, **kwargs)
        finally:
            OPTIMIZER_STEPS.end_pipeline_set_up()

    return call


def _is_saving(*args: Any, **kwargs: Any) -> bool:
    """Pickling a tensor calls `torch.save` too, with a buffer."""
    in_memory = any(isinstance(value, io.BytesIO) for value in (*args, *kwargs.values()))
    return OPTIMIZER_STEPS.is_reporting() and not in_memory


ON_IMPORT: dict[Target, Wrapper] = {
    targets.OPTIMIZER_INIT: _finding_models,
    targets.OPTIMIZER_COPY: listening(_wrap_step, after=True),
    targets.JOIN_GROUP: listening(_see_joining),
    targets.MODULE_TRAIN: _as_mode_change,
    targets.BACKWARD: surrounding(OPTIMIZER_STEPS.see_backward, OPTIMIZER_STEPS.end_backward),
    # A step that is skipped for an overflow has done its FLOPs too.
    targets.SCALER_STEP: lambda step: _UPDATES.wrap(step, place=1),
    targets.CAPTURE_BEGIN: listening(_GRAPHS.begin_capture),
    targets.CAPTURE_END: listening(_GRAPHS.end_capture, after=True),
    targets.REPLAY: listening(_GRAPHS.see_replay, after=True),
    targets.COMPILED_INIT: listening(OPTIMIZER_STEPS.see_compiled, after=True),
    targets.STAGE_INIT: listening(OPTIMIZER_STEPS.see_pipeline_stage),
    **dict.fromkeys(targets.SCHEDULE_SET_UPS, _as_set_up),
    **dict.fromkeys((*targets.SAVES, *_OTHERS_SAVES), as_phase("checkpoint", _is_saving)),
    **writers.ON_IMPORT,
}
