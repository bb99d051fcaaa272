"""Follows OLMo-core's trainer, and counts its steps by its own FLOPs for each token."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mfu_agent.channel.messages import Layout
from mfu_agent.flops.shape import ModelShape, decoder_from_flops
from mfu_agent.integrations.wrapping import as_phase, call_after, call_before, followed_by
from mfu_agent.safety.patches import MFU, STEPS, Patches, Target
from mfu_agent.torch_access.modules import WeakModules, classes, is_all_trained
from mfu_agent.trainer.job.libraries import Library
from mfu_agent.trainer.job.placement import warn_when_training
from mfu_agent.trainer.steps.sources import FROM_TRAINER
from mfu_agent.trainer.steps.step_source import StepSource

LIBRARY = Library("OLMo-core", "olmo_core", (3, 0), other_distribution="ai2-olmo-core")
_TRAINER, _MODULE = "olmo_core.train.trainer", "olmo_core.train.train_module"
_BATCH = Target(_MODULE, "TrainModule.train_batch", STEPS)
_UPDATE = Target(_MODULE, "TrainModule.optim_step", STEPS)
_EVALUATION = Target(_MODULE, "TrainModule.eval_batch", MFU)
_SAVES = [Target(_TRAINER, f"Trainer.save_checkpoint{how}") for how in ("", "_async")]


class OlmoSteps(StepSource):
    """Follows one trainer. It adds no callback, since those are saved in checkpoints."""

    name, library, precedence = LIBRARY.title, LIBRARY, FROM_TRAINER
    reported_scope = "replica"

    def __init__(self, trainer: Any) -> None:
        module = trainer.train_module
        self._chunks = WeakModules(getattr(module, "model_parts", None) or module.model)
        self._replicas = int(trainer.data_loader.dp_world_size)
        mesh = getattr(module, "world_mesh", None)
        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
        self._sizes = {name: int(sizes.get(name, 1)) for name in ("tp", "pp", "cp")}
        self._stage = int(mesh.get_local_rank("pp")) if mesh and "pp" in sizes else 0
        self._shape = _read_shape(module) if is_all_trained(self._chunks.get()) else None
        self._batch: tuple[int, list[int]] | None = None  # Its tokens and its documents' lengths.
        steps = {_BATCH: call_before(self._begin_step), _UPDATE: call_after(self._end_step)}
        self.patches.wrap({**steps, _EVALUATION: as_phase("eval")}, on=module)
        self.patches.wrap(dict.fromkeys(_SAVES, as_phase("checkpoint")), on=trainer)

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    def own_shape(self) -> ModelShape | None:
        return self._shape

    def layout(self, chunks: list[Any], world_size: int) -> Layout:
        sizes = {**self._sizes, "dp": self._replicas}
        return Layout(world_size // self._replicas, sizes, self._stage)

    def _begin_step(self, batch: Any, dry_run: bool = False) -> None:
        """The dry run, on a mock batch, is a part of start-up."""
        self._batch = None
        if not dry_run and self.attach():
            rows, width = batch["input_ids"].shape
            given = batch.get("doc_lens")
            is_packed = given is not None and given.is_cpu
            lengths = given[given > 0].tolist() if is_packed else [width] * rows
            self._batch = rows * width, lengths

    def _end_step(self, _result: Any) -> None:
        if self._batch is not None:
            tokens, lengths = self._batch
            self.report(tokens, None, lengths)


def _read_shape(train_module: Any) -> ModelShape | None:
    """Its count of attention differs between releases, but not for a sequence of one token."""
    try:
        flops = train_module.num_flops_per_token(1)
    except NotImplementedError:
        return None
    # Under pipeline parallelism, this method is all that is kept of the whole model.
    count = getattr(train_module, "_full_model_num_flops_per_token", None)
    model = getattr(count, "__wrapped__", count).__self__ if count else train_module.model
    pair_flops: Counter[int | None] = Counter()
    for module in model.modules():
        if classes(module, "olmo_core") & {"Attention", "FusedAttention"}:
            window = getattr(module, "window_size", None) or None
            pair_flops[window] += 12 * module.n_heads * module.head_dim
    if not flops:
        return None
    return decoder_from_flops(type(model).__name__, flops - pair_flops.total(), pair_flops)


PATCHES = Patches(warn_when_training)
ON_IMPORT = {Target(_TRAINER, "Trainer.fit"): followed_by(OlmoSteps)}
