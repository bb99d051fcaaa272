"""Describes this rank's pipeline stage: its share of the FLOPs, and the schedule that feeds it."""

from __future__ import annotations

from typing import Any

from mfu_agent.channel.messages import PipelineStage
from mfu_agent.flops import ModelShape, layer_breakdown
from mfu_agent.trainer.job.framework import Framework, NotVisibleError

_USUAL_LENGTH = 4096


def describe_stage(
    framework: Framework, chunks: list[Any], shape: ModelShape | None, length: int | None
) -> PipelineStage:
    """Without a shape, the stage's FLOPs are left at 0. The schedule is not set here."""
    stage = PipelineStage(virtual_stages=len(chunks))
    if shape is None:
        return stage
    try:
        numbers, has_head, has_mtp = framework.stage_contents(chunks)
    except NotVisibleError:
        return stage
    length = length or shape.seq_len or shape.max_seq_len or _USUAL_LENGTH
    kinds = {*shape.layers, *shape.mtp_layers, shape.head}
    flops = {layer: sum(layer_breakdown(layer, length).values()) for layer in kinds}
    own = [shape.layers[number] for number in numbers if number < len(shape.layers)]
    others = [*(shape.mtp_layers if has_mtp else ()), *([shape.head] if has_head else [])]
    return stage._replace(
        layers=len(own),
        layer_flops=sum(flops[layer] for layer in own),
        other_flops=sum(flops[layer] for layer in others),
    )
