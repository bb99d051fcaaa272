"""Reads frozen weights and LoRA from Megatron's chunks, which hold only a slice of the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mfu_agent.flops.errors import PASS_FLOPS_ADVICE, UnsupportedModelError
from mfu_agent.flops.modules import frozen
from mfu_agent.flops.modules.weights import Weight, layer_lists, weights
from mfu_agent.flops.shape import Layer, Matmul, ModelShape

# The name of each of Megatron's linear modules, and of its matrix in a shape.
_MATRICES = {
    "linear_qkv": "qkv",
    "linear_proj": "attention_out",
    "linear_q_proj": "q",
    "linear_q_down_proj": "q_down",
    "linear_q_up_proj": "q_up",
    "linear_kv_down_proj": "kv_down",
    "linear_kv_up_proj": "kv_up",
    "linear_fc1": "fc1",
    "linear_fc2": "fc2",
    "in_proj": "ssm_in",
    "out_proj": "ssm_out",
    "router": "router",
}
# Megatron-Bridge's second LoRA matrix. Its last dimension is the LoRA rank under any sharding.
_SECOND_MATRIX = re.compile(r"(\w+)\.adapter\.linear_out\.weight$")


def with_freezing(shape: ModelShape, chunks: Sequence[Any]) -> ModelShape:
    local: dict[int, list[Weight]] = {}
    outside: list[Weight] = []
    for chunk in chunks:
        lists = layer_lists(chunk)
        outside += weights(chunk, skipped=tuple(lists))
        for layer in (layer for container in lists.values() for layer in container):
            local[getattr(layer, "layer_number", len(local) + 1)] = weights(layer)
    inside = [weight for layer_weights in local.values() for weight in layer_weights]
    if not frozen.is_fine_tuned(inside + outside):
        return shape
    if not any(weight.trained for weight in inside + outside):
        reason = "All weights are frozen, which doesn't show whether a backward pass runs"
        raise UnsupportedModelError(reason, PASS_FLOPS_ADVICE)
    needs_grad = any(w.trained and "embedding" in w.path for w in outside)
    head_share = frozen.trained_share([w for w in outside if "output_layer" in w.path] or outside)
    each_layer_trains = all(any(w.trained for w in layer) for layer in local.values())
    if len(local) == len(shape.layers):
        by_layer = [local[number] for number in sorted(local)]
    elif each_layer_trains and frozen.trained_share(inside) == 0:
        # LoRA treats all layers alike, so each stage can stand for the others.
        by_layer = [list({weight.path: weight for weight in inside}.values())] * len(shape.layers)
        needs_grad, head_share = True, 0.0
    else:
        raise UnsupportedModelError(frozen.FROZEN_STAGE_REASON, PASS_FLOPS_ADVICE)
    layers, needs_grad = frozen.apply_freezing(shape.layers, by_layer, _adapters, needs_grad)
    mtp_weights = [by_layer[-1]] * len(shape.mtp_layers)
    mtp_layers, _ = frozen.apply_freezing(shape.mtp_layers, mtp_weights, _adapters, needs_grad)
    return replace(
        shape,
        layers=layers,
        mtp_layers=mtp_layers,
        head=tuple(replace(part, passes=1 + needs_grad + head_share) for part in shape.head),
        notes=(*shape.notes, frozen.FROZEN_NOTE),
    )


def _adapters(layer: Layer, layer_weights: Sequence[Weight]) -> list[Matmul]:
    ranks = {}
    for weight in layer_weights:
        match = _SECOND_MATRIX.search(weight.path)
        if match and match[1] in _MATRICES:
            ranks[weight.group, _MATRICES[match[1]]] = weight.shape[-1]
        elif weight.is_adapter and weight.is_matrix and ".adapter.linear_in." not in weight.path:
            reason = f"The adapter {weight.path} is not modelled"
            raise UnsupportedModelError(reason, PASS_FLOPS_ADVICE)
    found = []
    for part in layer:
        if isinstance(part, Matmul) and (rank := ranks.get((frozen.group_of(part), part.name))):
            down = Matmul("adapters", "adapter", part.inputs, rank, part.position, uses=part.uses)
            found += [down, replace(down, inputs=rank, outputs=part.outputs)]
    return found
