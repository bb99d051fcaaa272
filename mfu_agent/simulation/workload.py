"""What every simulation trains: Llama 3 8B in BF16, on H100s."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mfu_agent.trainer.inspection.flops_rule import Plan
from mfu_agent.trainer.recording.agent_link import describe_rank

if TYPE_CHECKING:
    from mfu_agent.channel.memory import StepTotals

GPU_NAME = "NVIDIA H100 80GB HBM3"
FLOPS_PER_TOKEN = 51.47e9  # At 8,192 tokens a sequence.
_FLOPS_PER_CLOCK = 132 * 4096
_EFFICIENCY = 0.46


def step_seconds(tokens: float, clock_hz: float) -> float:
    """How long one GPU takes over `tokens`."""
    return tokens * FLOPS_PER_TOKEN / (_EFFICIENCY * _FLOPS_PER_CLOCK * min(clock_hz, 1830e6))


def totals(steps: int, run_tokens: float, seconds: float, end: float) -> StepTotals:
    return steps, float(run_tokens), seconds, seconds, run_tokens * FLOPS_PER_TOKEN, 0.0, end


def uuid(rank: int) -> str:
    return f"GPU-simulated-{rank:05d}"


def plan(rank: int, world_size: int, stages: int = 1) -> dict[str, Any]:
    """What a trainer would tell its agent."""
    chosen = Plan()
    chosen.model, chosen.scale = "llama", world_size
    chosen.linear_shares, chosen.precision_source = {"bf16": 1.0}, "argument"
    if stages > 1:
        chosen.stage = rank * stages // world_size
        chosen.layout = {"pp": stages, "dp": world_size // stages}
    identity = {"incarnation": os.urandom(8).hex(), "placement": (rank, world_size, 0)}
    return describe_rank({}, chosen, identity, {})
