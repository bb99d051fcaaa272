"""Reads a Megatron job's model, layout and batch from Megatron's own state. It changes nothing."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from mfu_agent.channel.messages import Layout
from mfu_agent.safety.frames import outer_variables
from mfu_agent.safety.patches import Target
from mfu_agent.torch_access.modules import WeakModules, classes, peel, walk
from mfu_agent.trainer.job.framework import (
    Framework,
    NotVisibleError,
    PackedSums,
    StageContents,
    TimedModule,
    TokenScope,
)
from mfu_agent.trainer.job.libraries import Library

LIBRARY = Library("Megatron Core", "megatron.core", (0, 19))
# A dimension's group in `parallel_state`, whose getters are deprecated, and its size in a config.
_DIMENSIONS = {
    "tp": ("_TENSOR_MODEL_PARALLEL_GROUP", "tensor_model_parallel_size"),
    "pp": ("_PIPELINE_MODEL_PARALLEL_GROUP", "pipeline_model_parallel_size"),
    "cp": ("_CONTEXT_PARALLEL_GROUP", "context_parallel_size"),
    "ep": ("_EXPERT_MODEL_PARALLEL_GROUP", "expert_model_parallel_size"),
    "dp": ("_DATA_PARALLEL_GROUP", ""),
}


class BatchSequences(NamedTuple):
    one_replica: int
    all_replicas: int


class Megatron(Framework):
    library, is_self_contained = LIBRARY, True
    loader_calls = (
        Target("megatron.core.rerun_state_machine", "RerunDataIterator.__next__", "input_wait"),
    )
    backward_calls = (Target("megatron.core.pipeline_parallel.schedules", "custom_backward"),)
    update_calls = tuple(
        Target("megatron.core.optimizer.optimizer", f"{name}.step", "skipped_updates")
        for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer")
    )

    def __init__(self) -> None:
        self._model, self._model_arguments = WeakModules(), None

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Megatron {_state('core', '__version__')}"

    @staticmethod
    def is_training(chunks: list[Any]) -> bool:
        """Whether Megatron runs this job. Other libraries import it without using it."""
        if "megatron" not in sys.modules:
            return False
        groups = _state("core.parallel_state", "_DATA_PARALLEL_GROUP")
        return (groups or _settings(chunks)) is not None

    def find_model(self) -> list[Any]:
        """Megatron keeps the chunks in no global, only in its loop's variable `model`."""
        arguments = _arguments()
        if arguments is not None and not (arguments is self._model_arguments and self._model.get()):
            candidates = (
                WeakModules(model) for (model,) in outer_variables("model", within="megatron")
            )
            self._model = next((c for c in candidates if _core(c.get()) is not None), WeakModules())
            self._model_arguments = arguments
        return self._model.get()

    def takes_megatrons_flags(self) -> bool:
        return "megatron.training.training" in sys.modules

    def model_config(self) -> Any:
        return _arguments()

    def sequence_length(self, chunks: list[Any]) -> int | None:
        return _read_length(_arguments()) or _read_length(_settings(chunks))

    def packed_sums(self) -> PackedSums | None:
        if _state("training.training", "_seqlen_stats_in_iteration") is None:
            return None
        names = ("total_real_tokens_in_batch", "seqlen_squared_sum_in_batch")
        tokens, squares = next(outer_variables(*names, within="megatron"), (None, None))
        if isinstance(tokens, int | float) and isinstance(squares, int | float) and tokens > 0:
            return PackedSums(tokens, squares)
        return PackedSums()

    def layout(self, chunks: list[Any], world_size: int) -> Layout | None:
        collection, config = getattr(_core(chunks), "pg_collection", None), _settings(chunks)
        sizes, ranks = {}, {}
        for name, (global_name, size_name) in _DIMENSIONS.items():
            group = getattr(collection, name, None) or _state("core.parallel_state", global_name)
            if hasattr(group, "size") and hasattr(group, "rank"):
                sizes[name], ranks[name] = int(group.size()), int(group.rank())
            elif isinstance(getattr(config, size_name, None), int):
                sizes[name] = getattr(config, size_name)
        if not {"tp", "pp", "cp"} <= sizes.keys():
            return None
        replicas, rest = divmod(world_size, sizes["tp"] * sizes["pp"] * sizes["cp"])
        if rest:
            return None
        # Megatron has further axes that split weights or sequences. Its batch tells how they count.
        one_replica, all_replicas = batch_sequences() or (0, 0)
        if one_replica and not all_replicas % one_replica:
            by_batch = all_replicas // one_replica
            replicas = replicas if replicas % by_batch else by_batch
        return Layout(
            model_parallel_size=world_size // replicas,
            sizes={**sizes, "dp": replicas},
            stage=ranks.get("pp", 0),
            replica=ranks.get("dp") if sizes.get("dp") == replicas else None,
        )

    def stage_contents(self, chunks: list[Any]) -> StageContents:
        layers = [
            lineage[-1].layer_number - 1
            for path, lineage in walk(chunks)
            if path[-3:-1] in (("decoder", "layers"), ("encoder", "layers")) and "mtp" not in path
        ]
        models = [_core([chunk]) for chunk in chunks]
        has_mtp = any(getattr(model, "mtp_process", False) for model in models)
        return StageContents(layers, any(model.post_process for model in models), has_mtp)

    def microbatches(self) -> int:
        count = getattr(_calculator(), "num_micro_batches", None)
        return count if isinstance(count, int) else 0

    def token_scope(self, tokens: float, seq_len: int | None) -> TokenScope:
        packed = self.packed_sums()
        return match_batch(tokens, batch_sequences(), seq_len, packed.tokens if packed else None)

    def requested_precision(self, chunks: list[Any]) -> str:
        if (config := _settings(chunks)) is None:
            return ""
        return next((p for p in ("fp4", "fp8", "bf16", "fp16") if getattr(config, p, None)), "fp32")

    def may_quantize(self, chunks: list[Any]) -> bool | None:
        config = _settings(chunks)
        if config is None or (chunks and _core(chunks) is None):
            return None
        if chunks and not self.name.startswith("Megatron 0."):
            raise NotVisibleError(f"{self.name} is not a known release")
        return any(getattr(config, name, None) for name in ("fp8", "fp4", "quant_recipe"))

    def replays_graphs(self, chunks: list[Any]) -> bool | None:
        if (config := _settings(chunks)) is None:
            return None
        if any(getattr(config, name, 0) for name in ("enable_cuda_graph", "external_cuda_graph")):
            return True
        return getattr(config, "cuda_graph_impl", None) not in (None, "none")

    def compute_dtype(self, chunks: list[Any]) -> Any:
        if (model := _core(chunks)) is None:
            return None
        if getattr(model.config, "enable_autocast", False):
            return model.config.autocast_dtype
        # FP32 weights in a 16-bit model are Megatron-FSDP's masters, which it holds between steps.
        # Only a loop of the user's own can put an FP32 model under autocast.
        dtype = model.config.params_dtype
        return dtype if str(dtype) != "torch.float32" or _arguments() is not None else None

    def timed_modules(self, chunks: list[Any]) -> list[TimedModule] | None:
        if _core(chunks) is None:
            return None
        config, names = _settings(chunks), []
        if self.replays_graphs(chunks):
            raise NotVisibleError("Megatron is set to use CUDA graphs, whose replays call no hook")
        # Context parallelism exchanges keys inside attention, and a window changes its work.
        has_window = getattr(config, "window_size", None)
        if getattr(config, "context_parallel_size", 1) == 1 and not has_window:
            names.append("core_attention")
        # A column-parallel product has no collective going forward, unless it gathers an operand.
        gathers_weights = (getattr(config, "gtp_weight_remat_size", None) or 1) > 1
        if not getattr(config, "sequence_parallel", False) and not gathers_weights:
            names += ["linear_qkv", "linear_kv_up_proj", "in_proj"]
        found: dict[str, tuple[Any, ...]] = {}
        for path, lineage in walk(chunks):
            if path and path[-1] in names and "mtp" not in path:
                found[path[-1]] = lineage  # The last, by when the host is ahead of the GPU.
        if not found:
            raise NotVisibleError(
                "under this layout, every large module of the stage holds a collective"
            )
        return [TimedModule(found[n], n == "core_attention") for n in names if n in found]


def batch_sequences() -> BatchSequences | None:
    """The sequences in the current step, which may follow a schedule."""
    calculator = _calculator()
    try:
        replica = calculator.get() * calculator.micro_batch_size
        running = getattr(calculator, "current_running_global_batch_size", None)
        return BatchSequences(int(replica), int(running or calculator.current_global_batch_size))
    except (AttributeError, TypeError):
        return None


def match_batch(
    tokens: float, batch: BatchSequences | None, seq_len: int | None, packed_tokens: float | None
) -> TokenScope:
    """Decides whether `tokens` are one replica's or the global batch's."""
    if batch is None or seq_len is None:
        return TokenScope(
            "replica",
            "Megatron's batch size is not known here, so tokens are taken as one data-parallel "
            'replica\'s. If they are the global batch, pass token_scope="global".',
        )
    replica, whole = batch.one_replica * seq_len, batch.all_replicas * seq_len
    reported = f"{tokens:.0f} tokens a step match"
    if replica == whole:
        return TokenScope("replica", "Megatron has one replica, so tokens are the whole batch's.")
    if tokens in (whole, packed_tokens):
        return TokenScope("global", f"{reported} Megatron's global batch.")
    if tokens == replica:
        return TokenScope("replica", f"{reported} the batch of one Megatron replica.")
    return TokenScope(
        None,
        f"{reported} neither one Megatron replica's batch ({replica}) nor the global batch "
        f"({whole}): set MFU_AGENT_TOKEN_SCOPE, or init's token_scope, to replica or global.",
    )


def own_length_sums() -> Any:
    """Megatron-LM's tensor of this replica's packed tokens and squared lengths, or None."""
    loop = "training.training"
    is_own = _state(loop, "_seqlen_stats_active") and not _state(loop, "_seqlen_stats_are_global")
    return _state(loop, "_seqlen_stats_in_iteration") if is_own else None


def _read_length(settings: Any) -> int | None:
    for name in ("seq_length", "encoder_seq_length", "max_seq_length_per_sample"):
        length = getattr(settings, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


def _state(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"megatron.{module}"), name, None)


def _calculator() -> Any:
    return _state("core.num_microbatches_calculator", "_GLOBAL_NUM_MICROBATCHES_CALCULATOR")


def _arguments() -> Any:
    """Megatron-LM's args. Megatron-Bridge and loops on Megatron Core have none."""
    return _state("training.global_vars", "_GLOBAL_ARGS") or _state("global_vars", "_GLOBAL_ARGS")


def _core(chunks: list[Any]) -> Any:
    """The first chunk without its wrappers, or None if it is not a Megatron module."""
    module = peel(chunks[0])[-1] if chunks else None
    return module if "MegatronModule" in classes(module, "megatron") else None


def _settings(chunks: list[Any]) -> Any:
    """The model's TransformerConfig, or else the args, which share most of its names."""
    return getattr(_core(chunks), "config", None) or _arguments()
