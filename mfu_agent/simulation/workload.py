"""What every simulation trains: Llama 3 8B in BF16, on H100s."""

from __future__ import annotations

import os
import struct
from array import array

from mfu_agent.channel.messages import Layout, Placement, Precision, RankSetup, StepTotals, Workload
from mfu_agent.limits import TIMED_PARTS_FORMAT, WAIT_CAUSES, WAIT_PLACES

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
    totals = [
        seconds if (c, p) == (cause, place) else 0.0 for c in WAIT_CAUSES for p in WAIT_PLACES
    ]
    return array("d", totals).tobytes()


def timed_parts(step: int, waited: float, own_seconds: float, work_seconds: float) -> bytes:
    """A rank waits for a peer's batch in its forward pass, and for a slower GPU at the exchange."""
    forward, backward, optimizer = (own_seconds * share for share in (0.31, 0.61, 0.06))
    exchange = work_seconds - 0.99 * own_seconds
    parts = waited + forward, backward, exchange, optimizer
    return struct.pack(TIMED_PARTS_FORMAT, step, 1, waited + work_seconds, *parts)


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
