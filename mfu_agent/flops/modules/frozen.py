"""Adjusts a shape for fine-tuning: frozen weights save products, and adapters add some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mfu_agent.flops.blocks import ATTENTION, SSM
from mfu_agent.flops.calls import attends_to_encoder
from mfu_agent.flops.modules.weights import Weight
from mfu_agent.flops.shape import TRAINING_PASSES, Layer, Matmul, Part, Position

_OUTPUTS = (Position.MIXER_OUT, Position.MLP_OUT)
_NEVER = len(Position)
FROZEN_NOTE = "frozen weights and adapters are counted as they are trained"
FROZEN_STAGE_REASON = "A pipeline stage with frozen weights doesn't show how the other stages train"

AdapterReader = Callable[[Layer, Sequence[Weight]], list[Matmul]]


def apply_freezing(
    layers: Sequence[Layer],
    weights: Sequence[Sequence[Weight]],
    adapters: AdapterReader,
    needs_grad: bool,
    targets_need_grad: bool = False,
) -> tuple[tuple[Layer, ...], bool]:
    """Returns the layers with the passes that they run, and whether their output needs a gradient.

    `needs_grad` says the same of their input: whether any weight before them is trained.
    `targets_need_grad` says that of the embedded targets, in an encoder-decoder.
    """
    trained = []
    encoder_needs_grad = None
    for layer, layer_weights in zip(layers, weights, strict=True):
        if encoder_needs_grad is None and attends_to_encoder(layer):  # The decoder's first layer.
            encoder_needs_grad, needs_grad = needs_grad, needs_grad or targets_need_grad
        trained_positions = (weight.position for weight in layer_weights if weight.trained)
        first = -1 if needs_grad else min(trained_positions, default=_NEVER)
        parts = []
        for part in layer:
            input_gradient = part.position > first
            if isinstance(part, Matmul) and part.name == "cross_kv":
                input_gradient = bool(encoder_needs_grad)
            parts.append(_with_passes(part, input_gradient, layer_weights))
        for adapter in adapters(layer, layer_weights):
            # If nothing earlier is trained, an adapter's down projection needs no input gradient.
            is_first = adapter.position <= first and adapter.inputs > adapter.outputs
            parts.append(replace(adapter, passes=max(1, adapter.passes - is_first)))
        trained.append(tuple(parts))
        needs_grad = first < _NEVER
    return tuple(trained), needs_grad


def is_fine_tuned(weights: Sequence[Weight]) -> bool:
    return any(w.is_adapter or (w.is_matrix and not w.trained) for w in weights)


def trained_share(weights: Sequence[Weight]) -> float:
    """The share of the matrices that is trained. 0 if none is a parameter, as when quantized."""
    matrices = [weight for weight in weights if weight.is_matrix and not weight.is_adapter]
    total = sum(weight.size for weight in matrices)
    return sum(weight.size for weight in matrices if weight.trained) / total if total else 0.0


def unsharded_adapters(layer: Layer, weights: Sequence[Weight]) -> list[Matmul]:
    """Reads adapters that show their full shapes, as they do in PEFT and under FSDP."""
    routed = [p for p in layer if isinstance(p, Matmul) and p.component == "routed_experts"]
    found = []
    for weight in weights:
        if weight.is_adapter and weight.is_matrix:
            outputs, inputs = weight.shape[-2:]
            uses = weight.size / (inputs * outputs)
            if routed and weight.group == "routed_experts":
                uses *= routed[0].uses / routed[0].copies
            adapter = Matmul("adapters", "adapter", inputs, outputs, weight.position, uses=uses)
            found.append(replace(adapter, passes=2 + weight.trained))
    return found


def group_of(part: Part) -> str:
    return "mixer" if part.component in (ATTENTION, SSM) else part.component


def _with_passes(part: Part, input_gradient: bool, weights: Sequence[Weight]) -> Part:
    if part.passes < TRAINING_PASSES:
        return part
    if not isinstance(part, Matmul):
        return part if input_gradient else replace(part, passes=1)
    matrices = [weight for weight in weights if weight.is_matrix and not weight.is_adapter]
    same_group = [weight for weight in matrices if weight.group == group_of(part)]
    is_output = part.position in _OUTPUTS
    same_side = [weight for weight in same_group if (weight.position in _OUTPUTS) == is_output]
    weight_gradient = trained_share(same_side or same_group or matrices)
    return replace(part, passes=1 + input_gradient + weight_gradient)
