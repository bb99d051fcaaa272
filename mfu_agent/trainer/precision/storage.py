"""Tells which weights are stored quantized. That says nothing of what they are multiplied in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mfu_agent.torch_access.distributed import local_tensor
from mfu_agent.torch_access.modules import classes, own_weights

# Not QuantizedTensor, their base class: IdentityTensor is one too, and is not quantized.
_QUANTIZED = frozenset({"Float8Tensor", "MXFP8Tensor", "Float8BlockwiseQTensor", "NVFP4Tensor"})


def is_stored_quantized(weight: Any) -> bool:
    weight = local_tensor(weight)
    if not classes(weight, "transformer_engine"):
        weight = weight.data  # A plain Parameter can wrap one.
    names = classes(weight, "transformer_engine")
    if "GroupedTensor" in names:
        data = getattr(weight, "rowwise_data", None)
        return data is not None and str(data.dtype) == "torch.uint8"
    if "HybridQuantizedTensor" in names:
        rows = classes(getattr(weight, "_rowwise_storage", None), "transformer_engine")
        return any(name.removesuffix("Storage") in _QUANTIZED for name in rows)
    return bool(names & _QUANTIZED) or str(weight.dtype).startswith(
        ("torch.float8", "torch.float4")
    )


def shows_master_weights(module: Any) -> bool:
    """Between steps, Megatron-FSDP gives modules the optimizer's shards in place of weights."""
    if any("FsdpModule" in classes(module, name) for name in ("megatron", "megatron_fsdp")):
        return True
    # Its first version marks the weights, and leaves the modules' classes alone.
    return any(hasattr(weight, "_megatron_fsdp_model") for _, weight in own_weights(module).items())


def quantized_ratio(weights: Iterable[Any]) -> float | None:
    """The share of these weights' elements that is stored in FP8 or FP4."""
    total = quantized = 0
    for weight in weights:
        total += weight.numel()
        quantized += weight.numel() if is_stored_quantized(weight) else 0
    return quantized / total if total else None
