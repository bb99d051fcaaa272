"""Follows the training loop of Megatron-LM or Megatron-Bridge, and reports each step once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from mfu_agent.integrations.megatron.state import Megatron, batch_sequences, own_length_sums
from mfu_agent.integrations.wrapping import as_phase, call_after, call_before
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import MFU, STEPS, TOKENS, Target, Wrapper
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import PackedSums
from mfu_agent.trainer.job.placement import warn_on_rank_zero
from mfu_agent.trainer.steps import values
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE
from mfu_agent.trainer.steps.step_source import StepSource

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
        self._chunks = WeakModules()
        self._seq_len: int | None = None  # From Bridge's job config, where the model's has none.
        self._step: _Step | None = None

    def find_model(self) -> list[Any]:
        return self._chunks.get() or super().find_model()

    def sequence_length(self, chunks: list[Any]) -> int | None:
        return super().sequence_length(chunks) or self._seq_len

    def packed_sums(self) -> None:
        """Each step brings its own sums."""

    def start(self, *_: Any, **__: Any) -> None:
        """Starts the agent, so that a job that hangs or dies before its first step is seen."""
        LIFECYCLE.start()

    @guarded
    def begin(self, model: Any) -> None:
        if self._step is not None and self._step.has_run:
            self.finish()
        self._step = None  # One that never ended was cut short by a restart.
        if self.attach():
            is_same = type(model) is list and self._chunks.holds(model)
            if not (is_same or self._chunks.holds(WeakModules(model).get())):
                self._chunks = WeakModules(model)  # The first step, or the first of a restart.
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

    def see_padded_batch(self, result: Any) -> None:
        """Bridge pads a finetuning batch to its longest row. A middle stage learns only this."""
        if self._step is not None and isinstance(result, tuple):
            self._step.padded_length = _number(result[-1])

    def see_own_lengths(self) -> None:
        """Megatron-LM is about to add up the replicas' packed lengths, and to wait for the sum."""
        if self._step is not None and (sums := own_length_sums()) is not None:
            self._step.own_sums = values.capture("lengths", sums)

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
        if squares and step.own_sums and values.has_arrived(step.own_sums) and LIFECYCLE.queue:
            own = PackedSums(*values.flatten(step.own_sums))
            LIFECYCLE.queue.compare_replica(PackedSums(tokens, squares), own)
        if seq_len is not None and squares == tokens * seq_len:
            squares = None  # Nothing was packed after all.
        if squares is not None and not self.only_length_sums:
            self.only_length_sums = True
            self.job_changed()
        self.report(tokens, seconds, squared_lengths=squares)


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


def _ends_step(*_: Any, **__: Any) -> bool:
    """Any call does, if the loop has not logged the step before it."""
    LOOP.finish()
    return True


def _waits_for_saves(*_: Any, blocking: object = False, **__: Any) -> bool:
    """The loop polls its asynchronous saves at every step, and waits for them at its end."""
    return blocking is True and _ends_step()


LOOP = MegatronLoop()
_LM, _BRIDGE = "megatron.training.training", "megatron.bridge.training"
STEP_CALLS = [Target(loop, "train_step", STEPS) for loop in (_LM, f"{_BRIDGE}.train")]
# A function, its module in Megatron-Bridge, the figure that needs it, and its wrapper.
_SHARED: tuple[tuple[str, str, str, Wrapper], ...] = (
    ("initialize_megatron", "setup", "start-up", call_before(LOOP.start)),
    ("training_log", "train", MFU, call_before(LOOP.finish)),
    ("num_floating_point_operations", "utils.flop_utils", MFU, call_before(LOOP.count)),
    ("evaluate", "eval", "evaluation", as_phase("eval", _ends_step)),
    ("save_checkpoint_and_time", "train", "checkpoints", as_phase("checkpoint", _ends_step)),
    ("maybe_finalize_async_save", "checkpointing", "", as_phase("checkpoint", _waits_for_saves)),
)
_OWN_LENGTHS = Target(_LM, "consume_seqlen_stats_in_iteration")
_PADDED_BATCH = Target("megatron.bridge.data.batch_utils", "prepare_finetuning_batch", TOKENS)
ON_IMPORT: dict[Target, Wrapper] = {
    **dict.fromkeys(STEP_CALLS, _as_step),
    **{
        Target(module, name, needed_for): wrapper
        for name, in_bridge, needed_for, wrapper in _SHARED
        for module in (_LM, f"{_BRIDGE}.{in_bridge}")
    },
    _OWN_LENGTHS: call_before(LOOP.see_own_lengths),
    _PADDED_BATCH: call_after(LOOP.see_padded_batch),
}
