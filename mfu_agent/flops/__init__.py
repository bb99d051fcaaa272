"""Model FLOPs from a model's shape. Pure, and standard library only."""

from mfu_agent.flops.counter import (
    ATTENTION_CONVENTIONS,
    StepCounter,
    StepFlops,
    breakdown,
    layer_breakdown,
)
from mfu_agent.flops.errors import UnsupportedModelError
from mfu_agent.flops.recompute import Recompute
from mfu_agent.flops.shape import Layer, Mask, Matmul, ModelShape, Recurrence, Scores
from mfu_agent.flops.sources import read_model, read_recompute

__all__ = [
    "ATTENTION_CONVENTIONS",
    "Layer",
    "Mask",
    "Matmul",
    "ModelShape",
    "Recompute",
    "Recurrence",
    "Scores",
    "StepCounter",
    "StepFlops",
    "UnsupportedModelError",
    "breakdown",
    "layer_breakdown",
    "read_model",
    "read_recompute",
]
