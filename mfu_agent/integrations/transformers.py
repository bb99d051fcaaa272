"""A callback for transformers' Trainer."""

from __future__ import annotations

from typing import Any

from transformers import Trainer, TrainerCallback

from mfu_agent.channel.messages import Layout
from mfu_agent.trainer.counting.documents import Documents
from mfu_agent.integrations.wrapping import as_phase, call_before, guarded, is_wrapped, wrap
from mfu_agent.trainer.frameworks.frames import outer_variables
from mfu_agent.trainer.guard import warn_on_rank_zero
from mfu_agent.trainer.inspection.modules import Chunks
from mfu_agent.trainer.step_source import StepSource


class TrainerSteps(StepSource):
    """Follows one call of `Trainer.train`. Callbacks see no batch, so it wraps `training_step`."""

    name = "transformers"
    reported_scope = "replica"

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._chunks = trainer, Chunks(trainer.model)
        tp, cp, sp = (getattr(trainer, f"get_{n}_size", lambda: 1)() for n in ("tp", "cp", "sp"))
        self._layout = Layout(model_parallel_size=tp * cp * sp)
        self._sequence_shards = sp  # Under Ulysses, a batch comes already split.
        self._mixed_precision = trainer.accelerator.mixed_precision
        self._originals: dict[str, Any] = {}
        self._tokens = 0
        self._lengths: list[int | Documents] = []
        if trainer.args.n_gpu > 1 or getattr(trainer, "is_model_parallel", False):
            self.problem = "One process drives several GPUs: start one for each, with torchrun."

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    def layout(self, chunks: list[Any], world_size: int) -> Layout:
        return self._layout

    def requested_precision(self, chunks: list[Any]) -> str:
        return self._mixed_precision if self._mixed_precision in ("fp8", "bf16", "fp16") else ""

    def begin(self) -> None:
        wrappers = {
            "training_step": call_before(self._see_batch),
            "evaluate": as_phase("eval"),
            "_save_checkpoint": as_phase("checkpoint"),
        }
        self._originals = {name: vars(self._trainer).get(name) for name in wrappers}
        for name, wrapper in wrappers.items():
            wrap(self._trainer, name, wrapper)

    def end_step(self) -> None:
        tokens, lengths, self._tokens, self._lengths = self._tokens, self._lengths, 0, []
        if tokens:
            seq_lens = [one.lengths() if isinstance(one, Documents) else one for one in lengths]
            self.report(tokens, None, seq_lens)

    def end(self) -> None:
        for name, original in self._originals.items():
            vars(self._trainer).pop(name, None)
            if original is not None:
                setattr(self._trainer, name, original)
        self._trainer = None  # The user must be able to free the trainer.
        self.detach()

    @guarded
    def _see_batch(self, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
        self.attach()
        input_ids = inputs.get("input_ids") if hasattr(inputs, "get") else None
        shape: Any = getattr(input_ids, "shape", ())
        if len(shape) != 2:
            return warn_on_rank_zero(
                "batch", "The Trainer's batches have no input_ids: none is reported."
            )
        rows, length = shape[0], shape[1] * self._sequence_shards
        self._tokens += rows * length
        positions = inputs.get("position_ids")
        is_packed = getattr(positions, "shape", ()) == (rows, length)
        if is_packed and inputs.get("attention_mask") is None:
            self._lengths.append(Documents(positions))
        else:
            self._lengths += [length] * rows


class MFUCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each optimizer step, and evaluation and checkpoints as phases.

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
