"""The precision of a module's three products, as each library's reader reports it."""

from __future__ import annotations

from typing import NamedTuple

from mfu_agent.trainer.frameworks.framework import NotVisibleError

# Beside the precisions' own names, a reader may give these two, and "" for a dtype with no peak.
FLOAT32 = "float32 weights"  # Autocast and the TF32 flags decide what runs.
NO_AUTOCAST = "float32 inputs"  # The TF32 flags decide.
_NAMES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": FLOAT32}


class UnknownPrecisionError(NotVisibleError):
    """Says what could not be seen."""


class Products(NamedTuple):
    """For attention, both gradients stand for the backward pass."""

    forward: str
    input_gradient: str
    weight_gradient: str
    around: str  # What the code around the module computes in.
    recipe: str = ""


def uniform(precision: str) -> Products:
    return Products(precision, precision, precision, precision)


def dtype_name(dtype: object) -> str:
    return _NAMES.get(str(dtype), "")
