"""Reads a Megatron job's model, layout and batch from Megatron's own state. It changes nothing."""

from __future__ import annotations

import sys

from mfu_agent.trainer.frameworks.frames import outer_variables
from mfu_agent.trainer.inspection.modules import Offer, classes, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A dimension's group in `parallel_state`, whose getters are deprecated, and its size in a config.
_DIMENSIONS = {
    "tp": ("_TENSOR_MODEL_PARALLEL_GROUP", "tensor_model_parallel_size"),
    "pp": ("_PIPELINE_MODEL_PARALLEL_GROUP", "pipeline_model_parallel_size"),
    "cp": ("_CONTEXT_PARALLEL_GROUP", "context_parallel_size"),
    "ep": ("_EXPERT_MODEL_PARALLEL_GROUP", "expert_model_parallel_size"),
    "dp": ("_DATA_PARALLEL_GROUP", ""),
}


class Layout:
    """Sizes by "tp", "pp", "cp", "ep" and "dp", and this rank's place."""

    def __init__(
        self, sizes: dict[str, int], replica_size: int, stage: int | None, replica: int | None
    ) -> None:
        self.sizes, self.replica_size = sizes, replica_size
        self.stage, self.replica = stage, replica


def _state(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"megatron.{module}"), name, None)


def version() -> str:
    return str(_state("core", "__version__"))


def is_known_version() -> bool:
    return version().startswith("0.")


def arguments() -> Any:
    """Megatron-LM's args. Megatron-Bridge and loops on Megatron Core have none."""
    return _state("training.global_vars", "_GLOBAL_ARGS") or _state("global_vars", "_GLOBAL_ARGS")


def core_model(chunks: list[Any]) -> Any:
    """The first chunk without its wrappers, or None if it is not Megatron's."""
    module = chunks[0] if chunks else None
    for _ in range(16):
        children = getattr(module, "_modules", {})
        inner = children.get("module", children.get("_orig_mod"))
        if inner is None:
            break
        module = inner
    return module if "MegatronModule" in classes(module, "megatron") else None


def settings(chunks: list[Any]) -> Any:
    """The model's TransformerConfig, else the args, which share most of its names."""
    return getattr(core_model(chunks), "config", None) or arguments()


def is_training(chunks: list[Any]) -> bool:
    """Whether Megatron runs this job. Other libraries import it without using it."""
    groups = _state("core.parallel_state", "_DATA_PARALLEL_GROUP")
    return groups is not None or settings(chunks) is not None


def find_model() -> list[Any]:
    """The chunks being trained. Megatron keeps them in no global, only in its loop's `model`."""
    for (found,) in outer_variables("model"):
        chunks = list(found) if isinstance(found, list | tuple) else [found]
        if core_model(chunks) is not None:
            return chunks
    return []


def is_packing() -> bool:
    """Whether Megatron-LM has been told the lengths of packed documents."""
    return _state("training.training", "_seqlen_stats_in_iteration") is not None


def find_packed_sums() -> tuple[float, float] | None:
    """The last global batch's tokens and squared lengths, where the loop has reduced them."""
    names = ("total_real_tokens_in_batch", "seqlen_squared_sum_in_batch")
    tokens, squares = next(outer_variables(*names), (None, None))
    if isinstance(tokens, int | float) and isinstance(squares, int | float) and tokens > 0:
        return tokens, squares
    return None


def sequence_length(chunks: list[Any]) -> int | None:
    for holder in (arguments(), settings(chunks)):
        for name in ("seq_length", "encoder_seq_length", "max_seq_length_per_sample"):
            length = getattr(holder, name, None)
            if isinstance(length, int) and length > 0:
                return length
    return Offer.seq_len


def batch_sequences() -> tuple[int, int] | None:
    """Sequences in the current step: of one replica, and of all. It follows a schedule."""
    calculator = _state("core.num_microbatches_calculator", "_GLOBAL_NUM_MICROBATCHES_CALCULATOR")
    try:
        replica = calculator.get() * calculator.micro_batch_size
        running = getattr(calculator, "current_running_global_batch_size", None)
        return int(replica), int(running or calculator.current_global_batch_size)
    except (AttributeError, TypeError):
        return None


def find_layout(chunks: list[Any], world_size: int) -> Layout | None:
    """None until Megatron has set up its groups, and when its sizes can't be read."""
    collection = getattr(core_model(chunks), "pg_collection", None)
    config = settings(chunks)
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
    # Megatron has further axes that split weights or sequences; its batch tells how they count.
    batch = batch_sequences()
    if batch and batch[0] and not batch[1] % batch[0] and not replicas % (batch[1] // batch[0]):
        replicas = batch[1] // batch[0]
    replica = ranks.get("dp") if sizes.get("dp") == replicas else None
    return Layout({**sizes, "dp": replicas}, world_size // replicas, ranks.get("pp"), replica)


def requested_precision(config: Any) -> str:
    if config is None:
        return ""
    return next((p for p in ("fp4", "fp8", "bf16", "fp16") if getattr(config, p, None)), "fp32")


def may_quantize(config: Any) -> bool:
    """Whether FP8 or FP4 is set up anywhere in the model. Every stage gives the same answer."""
    return any(getattr(config, name, None) for name in ("fp8", "fp4", "quant_recipe"))


def uses_cuda_graphs(config: Any) -> bool:
    legacy = any(getattr(config, n, False) for n in ("enable_cuda_graph", "external_cuda_graph"))
    return legacy or getattr(config, "cuda_graph_impl", None) not in (None, "none")


def stage_contents(chunks: list[Any]) -> tuple[list[int], bool, bool]:
    """This stage's layers, numbered from 0, and whether it has the head and the MTP layers."""
    layers = [
        lineage[-1].layer_number - 1
        for path, lineage in walk(chunks)
        if path[-3:-1] in (("decoder", "layers"), ("encoder", "layers")) and "mtp" not in path
    ]
    models = [core_model([chunk]) for chunk in chunks]
    has_head = any(model.post_process for model in models)
    return layers, has_head, any(getattr(model, "mtp_process", False) for model in models)
