"""Reads frozen weights and LoRA from Megatron's chunks, which hold only a slice of the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.modules.frozen import group_of, train_layers, trained_share
from mfu_agent.flops.modules.weights import Weight, layer_lists, weights
from mfu_agent.flops.shape import Layer, Matmul, ModelShape

# Megatron's linear modules, by our names for their matrices.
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
# Megatron-Bridge's second LoRA matrix, whose last dimension is the rank on every GPU.
_SECOND_MATRIX = re.compile(r"(\w+)\.adapter\.linear_out\.weight$")
_ADVICE = "Pass flops_per_token to mfu_agent.init."


def as_trained(shape: ModelShape, chunks: Sequence[Any]) -> ModelShape:
    local: dict[int, list[Weight]] = {}
    outside: list[Weight] = []
    for chunk in chunks:
        lists = layer_lists(chunk)
        outside += weights(chunk, skipped=tuple(lists))
        for layer in (layer for container in lists.values() for layer in container):
            local[getattr(layer, "layer_number", len(local) + 1)] = weights(layer)
    inside = [weight for own in local.values() for weight in own]
    if not any(w.is_adapter or (w.is_matrix and not w.trained) for w in inside + outside):
        return shape
    if not any(weight.trained for weight in inside + outside):
        raise UnsupportedModelError(
            "All weights are frozen, which doesn't show whether a backward pass runs", _ADVICE
        )
    reached = any(w.trained and "embedding" in w.path for w in outside)
    head_share = trained_share([w for w in outside if "output_layer" in w.path] or outside)
    if len(local) == len(shape.layers):
        own = [local[number] for number in sorted(local)]
    elif trained_share(inside) == 0 and all(any(w.trained for w in x) for x in local.values()):
        # LoRA treats all layers alike, so each stage can stand for the others.
        own = [list({weight.path: weight for weight in inside}.values())] * len(shape.layers)
        reached, head_share = True, 0.0
    else:
        raise UnsupportedModelError(
            "A pipeline stage with frozen weights doesn't show how the other stages train", _ADVICE
        )
    layers, reached = train_layers(shape.layers, own, _adapters, reached)
    depths = [own[-1]] * len(shape.mtp_layers)
    return replace(
        shape,
        layers=layers,
        mtp_layers=train_layers(shape.mtp_layers, depths, _adapters, reached)[0],
        head=tuple(replace(part, passes=1 + reached + head_share) for part in shape.head),
        notes=(*shape.notes, "frozen weights and adapters are counted as they are trained"),
    )


def _adapters(layer: Layer, own: Sequence[Weight]) -> list[Matmul]:
    ranks = {}
    for weight in own:
        match = _SECOND_MATRIX.search(weight.path)
        if match and match[1] in _MATRICES:
            ranks[weight.group, _MATRICES[match[1]]] = weight.shape[-1]
        elif weight.is_adapter and weight.is_matrix and ".adapter.linear_in." not in weight.path:
            raise UnsupportedModelError(f"The adapter {weight.path} is not modelled", _ADVICE)
    found = []
    for part in layer:
        if isinstance(part, Matmul) and (rank := ranks.get((group_of(part), part.name))):
            for inputs, outputs in ((part.inputs, rank), (rank, part.outputs)):
                found.append(
                    Matmul("adapters", "adapter", inputs, outputs, part.stage, uses=part.uses)
                )
    return found
