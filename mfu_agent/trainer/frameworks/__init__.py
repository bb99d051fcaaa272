"""What each training framework can tell about the job."""

from __future__ import annotations

from typing import Any

from mfu_agent.trainer.frameworks.dtensor import DTensorJob
from mfu_agent.trainer.frameworks.framework import Framework
from mfu_agent.trainer.frameworks.megatron import Megatron

# The frameworks that are recognised under a user's own `report_step`, with no integration.
_RECOGNISED = (Megatron, DTensorJob)


def recognise_framework(chunks: list[Any]) -> type[Framework]:
    return next((found for found in _RECOGNISED if found.is_training(chunks)), Framework)
