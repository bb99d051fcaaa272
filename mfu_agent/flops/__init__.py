"""Model FLOPs from a model's shape. Pure, and standard library only."""

from .counter import ATTENTION_CONVENTIONS, StepCounter, StepFlops, breakdown, layer_breakdown
from .errors import UnsupportedModelError
from .recompute import Recompute
from .shape import Layer, Mask, Matmul, ModelShape, Recurrence, Scores
from .sources import read_model, read_recompute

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
