"""Follows the training loop of Megatron-LM or Megatron-Bridge, and reports each step once."""

from __future__ import annotations

import atexit
import logging  # noqa: F401  (importing it in an exit hook would turn Ctrl-C's exit status into 1)
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from types import ModuleType
from typing import Any

from mfu_agent.integrations.optimizer import STEPS
from mfu_agent.integrations.wrapping import (
    Wrapper,
    as_phase,
    call_after,
    call_before,
    guarded,
    wrap,
)
from mfu_agent.trainer import options
from mfu_agent.trainer.api import latest
from mfu_agent.trainer.frameworks.frames import outer_variables
from mfu_agent.trainer.frameworks.framework import PackedSums
from mfu_agent.trainer.frameworks.megatron import Megatron, batch_sequences, own_length_sums
from mfu_agent.trainer.guard import warn_on_rank_zero
from mfu_agent.trainer.inspection.modules import Chunks
from mfu_agent.trainer.lifecycle import LIFECYCLE
from mfu_agent.trainer.recording import values
from mfu_agent.trainer.step_source import StepSource

# Keyword arguments of `num_floating_point_operations`: Megatron-LM's, then Megatron-Bridge's.
_TOKENS = ("total_real_tokens_in_batch", "seqlen_sum")
_SQUARES = ("seqlen_squared_sum_in_batch", "seqlen_squared_sum")


@dataclass
class _Step:
    began: float
    has_run: bool = False
    sequences: float | None = None
    padded_length: float | None = None
    tokens: float | None = None
    squared_lengths: float | None = None
    own_sums: Any = None  # This replica's tokens and squared lengths, as `values.capture` has them.


class MegatronLoop(StepSource, Megatron):
    """A step lasts from `train_step` until the loop logs it, by when the GPU has been waited for.

    Both the wrappers and the callback may announce a step. The second announcement is ignored.
    """

    reported_scope = "global"

    def __init__(self) -> None:
        super().__init__()
        self._chunks = Chunks()
        self._seq_len: int | None = None  # From Bridge's job config, where the model's has none.
        self._step: _Step | None = None
        self._pid: int | None = None

    def find_model(self) -> list[Any]:
        return self._chunks.get() or super().find_model()

    def sequence_length(self, chunks: list[Any]) -> int | None:
        return super().sequence_length(chunks) or self._seq_len

    def packed_sums(self) -> None:
        """Each step brings its own sums."""

    def expect_steps(self) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            atexit.register(self._warn_if_idle)

    @guarded
    def start(self, *_: Any, **__: Any) -> None:
        """Starts the agent, so that a job that hangs or dies before its first step is seen."""
        LIFECYCLE.start()

    @guarded
    def begin(self, model: Any) -> None:
        if self._step is not None and self._step.has_run:
            self.finish()
        self._step = None  # One that never ended was cut short by a restart.
        if STEPS.is_reporting():  # The script made an optimizer before it set Megatron up.
            STEPS.stand_aside()
        if self.attach():
            is_same = type(model) is list and self._chunks.holds(model)
            if not (is_same or self._chunks.holds(Chunks(model).get())):
                self._chunks = Chunks(model)  # The first step, or the first of a restart.
                self.job_changed()
            self._step = _Step(monotonic())

    @guarded
    def end(self) -> None:
        """`train_step` has returned. One that was skipped for an overflow did its FLOPs too."""
        if self._step is not None:
            self._step.has_run = True
            batch = batch_sequences()
            self._step.sequences = batch.all_replicas if batch else None

    def abandon(self) -> None:
        self._step = None

    @guarded
    def see_batch(self, result: Any) -> None:
        """Bridge pads a finetuning batch to its longest row. A middle stage learns only this."""
        if self._step is not None and isinstance(result, tuple):
            self._step.padded_length = _number(result[-1])

    @guarded
    def see_own_lengths(self) -> None:
        """Megatron-LM is about to add up the replicas' packed lengths, and to wait for the sum."""
        if self._step is not None and (sums := own_length_sums()) is not None:
            self._step.own_sums = values.capture("lengths", sums)

    @guarded
    def count(self, *args: Any, **kwargs: Any) -> None:
        """The loop is counting the step's FLOPs, from a batch that it has already reduced."""
        step = self._step
        if step is not None and step.has_run:
            # Bridge's builders keep the length on the job's config, and not on the model's.
            length = getattr(getattr(args[0] if args else None, "model", None), "seq_length", None)
            self._seq_len = length if isinstance(length, int) else None
            batch_size = _number(kwargs.get("batch_size", args[1] if len(args) > 1 else None))
            step.sequences = step.sequences if batch_size is None else batch_size
            step.tokens = _named_number(kwargs, *_TOKENS)
            step.squared_lengths = _named_number(kwargs, *_SQUARES)

    @guarded
    def finish(self, *_: Any, **__: Any) -> None:
        step = self._step
        if step is None or not step.has_run:
            return
        self._step, seconds = None, monotonic() - step.began
        seq_len = self.sequence_length(self._chunks.get())
        tokens, squares = step.tokens, step.squared_lengths
        if tokens is None:
            length = step.padded_length or seq_len
            if step.sequences is None or length is None:
                message = f"The batch size of {self.name} can't be read"
                return warn_on_rank_zero(
                    "batch", f"{message}: call mfu_agent.report_step in its loop."
                )
            tokens, squares = step.sequences * length, step.sequences * length**2
        if squares and step.own_sums and values.has_arrived(step.own_sums) and LIFECYCLE.recorder:
            own = PackedSums(*values.flatten(step.own_sums))
            LIFECYCLE.recorder.compare_replica(PackedSums(tokens, squares), own)
        if seq_len is not None and squares == tokens * seq_len:
            squares = None  # Nothing was packed after all.
        if squares is not None and not self.only_length_sums:
            self.only_length_sums = True
            self.job_changed()
        self.report(tokens, seconds, squared_lengths=squares)

    @guarded
    def _warn_if_idle(self) -> None:
        if self._pid != os.getpid() or LIFECYCLE.has_reported() or options.disabled():
            return
        loaded = [name for name in LOOPS if name in sys.modules]
        why = (
            f"{loaded[0]}.train_step finished no step"
            if loaded
            else "neither Megatron-LM's nor Megatron-Bridge's training loop was imported"
        )
        warn_on_rank_zero(
            "idle", f"No step was reported: {why}. Another loop calls mfu_agent.report_step."
        )


def _number(value: Any) -> float | None:
    return value if isinstance(value, (int, float)) else None  # A tensor is never read.


def _named_number(kwargs: dict[str, Any], name: str, other_name: str) -> float | None:
    return _number(kwargs.get(name, kwargs.get(other_name)))


def _as_step(train_step: Callable[..., Any]) -> Callable[..., Any]:
    # Its signature changes in most releases, but for these two places.
    def call(*args: Any, **kwargs: Any) -> Any:
        LOOP.begin(args[2] if len(args) > 2 else kwargs.get("model"))
        result = train_step(*args, **kwargs)
        if isinstance(result, tuple) and len(result) > 3 and result[3] is True:
            LOOP.abandon()  # `should_exit`: Megatron leaves without counting the step.
        LOOP.end()
        return result

    return call


def _as_last_save(finalize: Callable[..., Any]) -> Callable[..., Any]:
    """The loop polls its asynchronous saves at every step, and waits for them at its end."""
    waiting = as_phase("checkpoint", LOOP.finish)(finalize)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (waiting if kwargs.get("blocking") is True else finalize)(*args, **kwargs)

    return call


LOOP = MegatronLoop()
LOOPS = ("megatron.training.training", "megatron.bridge.training.train")
_START = {"initialize_megatron": call_before(LOOP.start)}
_EVALUATE = {"evaluate": as_phase("eval", LOOP.finish)}
_COUNT = {"num_floating_point_operations": call_before(LOOP.count)}
_LENGTHS = {"consume_seqlen_stats_in_iteration": call_before(LOOP.see_own_lengths)}
_FINALIZE: dict[str, Wrapper] = {"maybe_finalize_async_save": _as_last_save}
_TRAIN = {
    "train_step": _as_step,
    "training_log": call_before(LOOP.finish),
    "save_checkpoint_and_time": as_phase("checkpoint", LOOP.finish),
}
WRAPPERS: dict[str, dict[str, Wrapper]] = {
    LOOPS[0]: {**_START, **_TRAIN, **_EVALUATE, **_COUNT, **_LENGTHS, **_FINALIZE},
    LOOPS[1]: _TRAIN,
    "megatron.bridge.training.setup": _START,
    "megatron.bridge.data.batch_utils": {"prepare_finetuning_batch": call_after(LOOP.see_batch)},
    "megatron.bridge.training.checkpointing": _FINALIZE,
    "megatron.bridge.training.eval": _EVALUATE,
    "megatron.bridge.training.utils.flop_utils": _COUNT,
}


@guarded
def wrap_module(module: ModuleType, *, steps: bool = True) -> None:
    """Wraps the functions of one module of WRAPPERS. With `steps` off, a callback gives those."""
    missing = [
        name
        for name, wrapper in WRAPPERS[module.__name__].items()
        if (steps or name != "train_step") and not wrap(module, name, wrapper)
        if name not in _LENGTHS  # Older releases do not count packed lengths.
    ]
    if missing:
        warn_on_rank_zero(
            f"attach {module.__name__}",
            f"{module.__name__} of {LOOP.name} has no {' or '.join(missing)}, "
            "so its steps, phases or batches may not be reported.",
        )


class MFUCallback:
    """Reports each step, and evaluation and checkpoints as phases.

        pretrain(config, ..., callbacks=[MFUCallback()])

    It extends neither library's `Callback`: both look events up by name. No event tells of packed
    lengths or of a checkpoint's start, so it also wraps the functions that do.
    """

    def __init__(self) -> None:
        LOOP.expect_steps()

    def on_train_start(self, context: Any) -> None:
        LOOP.start()
        for name in () if options.disabled() else WRAPPERS:
            if name in sys.modules:
                wrap_module(sys.modules[name], steps=False)

    def on_train_step_start(self, context: Any) -> None:
        LOOP.begin(getattr(context, "model", None))

    def on_train_step_end(self, context: Any) -> None:
        LOOP.end()

    @guarded
    def on_log(self, context: Any) -> None:
        """Adds to the line that Megatron-LM prints for an iteration."""
        figures, fragments = latest(), getattr(context, "log_fragments", None)
        if isinstance(fragments, list):
            shown = (name for name in ("mfu", "hfu", "goodput") if name in figures)
            fragments.extend(f" {name}: {figures[name]:.4f} |" for name in shown)

    @guarded
    def on_tensorboard_log(self, context: Any) -> None:
        """The context holds no writer, so they are taken from the function that is logging."""
        variables = outer_variables("iteration", "writer", "wandb_writer")
        # Variables of the same names here would be found first.
        step, tensorboard, wandb = next(variables, (None, None, None))
        figures = latest()
        for name, value in figures.items() if tensorboard else ():
            tensorboard.add_scalar(name, value, step)
        if wandb and figures:
            wandb.log(figures, step)

    def on_train_end(self, context: Any) -> None:
        LOOP.finish()
