"""Takes from a shape the backward products that frozen weights save, and adds the adapters'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mfu_agent.flops.modules.weights import Weight
from mfu_agent.flops.shape import TRAINING_PASSES, Layer, Matmul, Part, Stage

_MIXERS = ("attention_projections", "ssm_projections")
_OUTPUTS = (Stage.MIXER_OUT, Stage.MLP_OUT)
_NEVER = len(Stage)

AdapterReader = Callable[[Layer, Sequence[Weight]], list[Matmul]]


def train_layers(
    layers: Sequence[Layer],
    weights: Sequence[Sequence[Weight]],
    adapters: AdapterReader,
    reached: bool,
) -> tuple[tuple[Layer, ...], bool]:
    """The layers as trained, and whether a gradient is needed at the end of them.

    `reached` says whether one is needed at their start: whether anything before them is trained.
    """
    trained = []
    encoder_reached = None
    for layer, own in zip(layers, weights, strict=True):
        first = -1 if reached else min((w.stage for w in own if w.trained), default=_NEVER)
        parts = []
        for part in layer:
            input_gradient = part.stage > first
            if isinstance(part, Matmul) and part.name == "cross_kv":
                encoder_reached = reached if encoder_reached is None else encoder_reached
                input_gradient = encoder_reached
            parts.append(_trained(part, input_gradient, own))
        for adapter in adapters(layer, own):
            # Of an adapter's two matrices, only the first can be the first thing trained.
            is_first = adapter.stage <= first and adapter.inputs > adapter.outputs
            parts.append(replace(adapter, passes=max(1, adapter.passes - is_first)))
        trained.append(tuple(parts))
        reached = first < _NEVER
    return tuple(trained), reached


def trained_share(weights: Sequence[Weight]) -> float:
    """The share of these matrices that gets a gradient. Quantized ones may be no parameters."""
    matrices = [weight for weight in weights if weight.is_matrix and not weight.is_adapter]
    total = sum(weight.size for weight in matrices)
    return sum(weight.size for weight in matrices if weight.trained) / total if total else 0.0


def whole_adapters(layer: Layer, weights: Sequence[Weight]) -> list[Matmul]:
    """Adapters whose shapes are whole, as in PEFT and under FSDP."""
    routed = [p for p in layer if isinstance(p, Matmul) and p.component == "routed_experts"]
    found = []
    for weight in weights:
        if weight.is_adapter and weight.is_matrix:
            outputs, inputs = weight.shape[-2:]
            uses = weight.size / (inputs * outputs)
            if routed and weight.group == "routed_experts":
                uses *= routed[0].uses / routed[0].copies
            passes = 2 + weight.trained
            found.append(
                Matmul(
                    "adapters", "adapter", inputs, outputs, weight.stage, uses=uses, passes=passes
                )
            )
    return found


def group_of(part: Part) -> str:
    return "mixer" if part.component in _MIXERS else part.component


def _trained(part: Part, input_gradient: bool, weights: Sequence[Weight]) -> Part:
    if part.passes < TRAINING_PASSES:
        return part
    if not isinstance(part, Matmul):
        return part if input_gradient else replace(part, passes=1)
    matrices = [weight for weight in weights if weight.is_matrix and not weight.is_adapter]
    alike = [weight for weight in matrices if weight.group == group_of(part)]
    same = [weight for weight in alike if (weight.stage in _OUTPUTS) == (part.stage in _OUTPUTS)]
    return replace(part, passes=1 + input_gradient + trained_share(same or alike or matrices))
