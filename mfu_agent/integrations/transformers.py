"""A callback for transformers' Trainer."""

from __future__ import annotations

from typing import Any

from transformers import Trainer, TrainerCallback

from mfu_agent.integrations.documents import Documents
from mfu_agent.integrations.wrapping import as_phase, guarded, is_wrapped, listening, wrap
from mfu_agent.trainer import api
from mfu_agent.trainer.frameworks.frames import outer_variables
from mfu_agent.trainer.guard import warn_job
from mfu_agent.trainer.inspection.modules import Chunks, Offer

SOURCE = "transformers"


class MFUCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each optimizer step, and evaluation and checkpoints as phases.

        Trainer(model, args, ..., callbacks=[MFUCallback()])

    Callbacks are not shown the batches, so while training it listens to `training_step`.
    """

    def __init__(self) -> None:
        self._trainer: Any = None
        self._originals: dict[str, Any] = {}
        self._sequence_shards = 1
        self._tokens = 0
        self._lengths: list[int | Documents] = []

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end()  # A run that raised never got there.
        reporter, trainer = api.current_reporter(), _calling_trainer()
        if reporter is None or trainer is None or is_wrapped(trainer.training_step):
            return  # Reporting is off, or another of these callbacks came first.
        if not reporter.claim(SOURCE, "replica", names_phases=True):
            return
        wrappers = {
            "training_step": listening(self._see_batch),
            "evaluate": as_phase("eval"),
            "_save_checkpoint": as_phase("checkpoint"),
        }
        self._trainer = trainer
        self._originals = {name: vars(trainer).get(name) for name in wrappers}
        for name, wrapper in wrappers.items():
            wrap(trainer, name, wrapper)
        tp, cp, sp = (getattr(trainer, f"get_{n}_size", lambda: 1)() for n in ("tp", "cp", "sp"))
        self._sequence_shards = sp  # Under Ulysses, a batch comes already split.
        Offer.model, Offer.model_parallel_size = Chunks(trainer.model), tp * cp * sp
        mode = trainer.accelerator.mixed_precision
        Offer.requested_precision = mode if mode in ("fp8", "bf16", "fp16") else ""
        if args.n_gpu > 1 or getattr(trainer, "is_model_parallel", False):
            Offer.problem = "One process drives several GPUs: start one for each, with torchrun."
        reporter.start_clock()

    @guarded
    def on_step_end(self, *_: Any, **__: Any) -> None:
        reporter = api.current_reporter()
        tokens, lengths, self._tokens, self._lengths = self._tokens, self._lengths, 0, []
        if reporter is not None and tokens:
            seq_lens = [one.lengths() if isinstance(one, Documents) else one for one in lengths]
            reporter.full_step(tokens, None, seq_lens, source=SOURCE)

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        trainer, self._trainer, self._tokens, self._lengths = self._trainer, None, 0, []
        if trainer is None:
            return
        for name, original in self._originals.items():
            vars(trainer).pop(name, None)
            if original is not None:
                setattr(trainer, name, original)
        Offer.withdraw()
        reporter = api.current_reporter()
        if reporter is not None:
            reporter.release(SOURCE)

    @guarded
    def _see_batch(self, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
        input_ids = inputs.get("input_ids") if hasattr(inputs, "get") else None
        shape: Any = getattr(input_ids, "shape", ())
        if len(shape) != 2:
            return warn_job("batch", "The Trainer's batches have no input_ids: none is reported.")
        rows, length = shape[0], shape[1] * self._sequence_shards
        self._tokens += rows * length
        positions = inputs.get("position_ids")
        is_packed = getattr(positions, "shape", ()) == (rows, length)
        if is_packed and inputs.get("attention_mask") is None:
            self._lengths.append(Documents(positions))
        else:
            self._lengths += [length] * rows


def _calling_trainer() -> Any:
    for (caller,) in outer_variables("self"):
        if isinstance(caller, Trainer):
            return caller
    warn_job("trainer", "MFUCallback was not called by a transformers Trainer.")
    return None
