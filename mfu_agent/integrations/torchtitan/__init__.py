"""Follows torchtitan's trainer, and reports each `train_step`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mfu_agent.channel.messages import Layout
from mfu_agent.flops import ModelShape
from mfu_agent.integrations.torchtitan.count import TitanCount
from mfu_agent.integrations.wrapping import AwaitedTrainer, as_phase, call_before, followed_by
from mfu_agent.safety.frames import outer_variables
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import MFU, STEPS, Patches, Target
from mfu_agent.torch_access.compiler import listening
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.torch_access.targets import OPTIMIZER_INIT
from mfu_agent.trainer.job.libraries import Library
from mfu_agent.trainer.job.placement import warn_when_training
from mfu_agent.trainer.steps.api import latest
from mfu_agent.trainer.steps.sources import FROM_TRAINER
from mfu_agent.trainer.steps.step_source import StepSource

LIBRARY = Library("torchtitan", "torchtitan", (0, 2))
_TRAIN = Target("torchtitan", "Trainer.train")
_STEP = Target("torchtitan", "Trainer.train_step", STEPS)
_LOG = Target("torchtitan", "MetricsProcessor.log")
_VALIDATE = Target("torchtitan", "Validator.validate", MFU)
_SAVE = Target("torchtitan", "CheckpointManager.save", MFU)


class TitanSteps(StepSource):
    """Follows one call of `Trainer.train`."""

    name, library, precedence = LIBRARY.title, LIBRARY, FROM_TRAINER
    reported_scope = "replica"

    def __init__(self, trainer: Any) -> None:
        engine = getattr(trainer, "engine", trainer)  # Release 0.4 keeps the model there.
        dimensions = getattr(engine, "parallel_dims", None) or engine.parallelism_context
        self._sizes = {name: int(getattr(dimensions, name)) for name in ("tp", "pp", "cp")}
        self._chunks = WeakModules(engine.model_parts)
        self._metrics = trainer.metrics_processor
        self._count = TitanCount(trainer, engine)
        self._tokens = 0
        self._lengths: list[int] = []
        # A stage holds part of the model, and a context-parallel rank sees part of each sequence.
        is_whole = self._sizes["pp"] == self._sizes["cp"] == 1
        self._reads_model_inputs = is_whole and self._count.shape is None
        self.patches.wrap({_STEP: self._as_step}, on=trainer)
        self.patches.wrap({_LOG: call_before(_add_figures)}, on=self._metrics)
        if (validator := getattr(trainer, "validator", None)) is not None:
            self.patches.wrap({_VALIDATE: as_phase("eval")}, on=validator)
        if (checkpointer := getattr(engine, "checkpointer", None)) is not None:
            # `save` is called at every step, and decides for itself.
            is_due = getattr(checkpointer, "_should_save", lambda *_, **__: True)
            self.patches.wrap({_SAVE: as_phase("checkpoint", is_due)}, on=checkpointer)

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    def own_shape(self) -> ModelShape | None:
        return self._count.shape

    def layout(self, chunks: list[Any], world_size: int) -> Layout:
        size = self._sizes["tp"] * self._sizes["pp"] * self._sizes["cp"]
        # Pipeline stages are the outermost dimension of torchtitan's mesh.
        rank = int(sys.modules["torch.distributed"].get_rank())
        stage = rank * self._sizes["pp"] // world_size
        return Layout(size, {**self._sizes, "dp": world_size // size}, stage)

    def _as_step(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        def call(data_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            self._begin_step()
            batches = data_iterator if self._reads_model_inputs else self._counted(data_iterator)
            result = train_step(batches, *args, **kwargs)
            self._end_step()
            return result

        return call

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """torchtitan counts each batch as it is drawn, before the batch is split among ranks."""
        before = getattr(self._metrics, "ntokens_since_last_log", 0)
        for batch in batches:
            self._tokens += getattr(self._metrics, "ntokens_since_last_log", 0) - before
            self._see_documents(batch)
            yield batch
            before = getattr(self._metrics, "ntokens_since_last_log", 0)

    @guarded
    def _see_documents(self, batch: Any) -> None:
        if self._count.shape is not None:
            self._lengths += self._count.documents(batch)

    @guarded
    def _begin_step(self) -> None:
        self._tokens, self._lengths = 0, []
        self.attach()

    @guarded
    def _end_step(self) -> None:
        self.report(None if self._reads_model_inputs else self._tokens, None, self._lengths or None)


def _add_figures(*_: Any, extra_metrics: Any = None, **__: Any) -> None:
    if isinstance(extra_metrics, dict):
        extra_metrics.update({**latest(), **extra_metrics})


@guarded
def _follow_calling_trainer(*_: Any, **__: Any) -> None:
    """Some releases define the trainer in `__main__`, so it is found as it makes its optimizers."""
    for (caller,) in outer_variables("self") if "torchtitan" in sys.modules else ():
        if all(hasattr(type(caller), name) for name in ("train_step", "should_continue_training")):
            if "train" not in vars(caller) and AwaitedTrainer().attach():
                Patches().wrap({_TRAIN: followed_by(partial(TitanSteps, caller))}, on=caller)
            return


PATCHES = Patches(warn_when_training)
ON_IMPORT = {OPTIMIZER_INIT: listening(_follow_calling_trainer)}
