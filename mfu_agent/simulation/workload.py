"""What every simulation trains: Llama 3 8B in BF16, on H100s."""

from __future__ import annotations

import os
from array import array

from mfu_agent.channel.messages import Layout, Placement, Precision, RankSetup, StepTotals, Workload
from mfu_agent.limits import WAIT_CAUSES, WAIT_PLACES

GPU_NAME = "NVIDIA H100 80GB HBM3"
FLOPS_PER_TOKEN = 51.47e9  # At 8,192 tokens a sequence.
_FLOPS_PER_CLOCK = 132 * 4096
_EFFICIENCY = 0.46
# What a GPU's activity counters read while it works.
ACTIVITY = {
    "tensor_active_ratio": 0.5,
    "sm_active_ratio": 0.88,
    "dram_active_ratio": 0.35,
    "nvlink_receive_bytes_per_second": 40e9,
    "nvlink_transmit_bytes_per_second": 40e9,
}


def step_seconds(tokens: float, clock_hz: float) -> float:
    """How long one GPU takes over `tokens`."""
    return tokens * FLOPS_PER_TOKEN / (_EFFICIENCY * _FLOPS_PER_CLOCK * min(clock_hz, 1830e6))


def totals(steps: int, run_tokens: float, seconds: float, end: float) -> StepTotals:
    return StepTotals(steps, run_tokens, seconds, seconds, run_tokens * FLOPS_PER_TOKEN, 0.0, end)


def wait_totals(cause: str, place: str, seconds: float) -> bytes:
    """Those of a rank that has only ever waited for one thing."""
    totals = [seconds * ((c, p) == (cause, place)) for c in WAIT_CAUSES for p in WAIT_PLACES]
    return array("d", totals).tobytes()


def uuid(rank: int) -> str:
    return f"GPU-simulated-{rank:05d}"


def setup(rank: int, world_size: int, stages: int = 1) -> RankSetup:
    """What a trainer would tell its agent."""
    sizes = {"pp": stages, "dp": world_size // stages} if stages > 1 else {}
    workload = Workload(
        model="llama",
        token_scale=world_size,
        layout=Layout(sizes=sizes, stage=rank * stages // world_size),
        precision=Precision("argument", {"bf16": 1.0}),
    )
    return RankSetup(os.urandom(8).hex(), Placement(rank, world_size, 0), workload=workload)
