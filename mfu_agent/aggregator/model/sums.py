"""The plain numbers of Totals as a vector, which is quick to add and subtract."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, sub
from typing import NamedTuple

from mfu_agent.wire import pb

BASES = ("clock", "datasheet", "bf16", "at_least")
_GROW_WITH_TIME = (
    "step_seconds",
    "ceiling_flops",
    "slow_clock_flops",
    "activity_seconds",
    "activity_peak_flops",
    "sm_idle_flops",
    *(f"available_{basis}_flops" for basis in BASES),
)


class Sums(NamedTuple):
    """Fields of Totals, for one rank or added over many."""

    steps: float = 0.0
    dropped_steps: float = 0.0
    tokens: float = 0.0
    model_flops: float = 0.0
    step_seconds: float = 0.0
    timed_tokens: float = 0.0
    wall_seconds: float = 0.0
    used_clock_flops: float = 0.0
    available_clock_flops: float = 0.0
    used_datasheet_flops: float = 0.0
    available_datasheet_flops: float = 0.0
    used_bf16_flops: float = 0.0
    available_bf16_flops: float = 0.0
    recomputed_flops: float = 0.0
    ceiling_flops: float = 0.0
    slow_clock_flops: float = 0.0
    fp32_flops: float = 0.0
    tf32_flops: float = 0.0
    fp16_flops: float = 0.0
    bf16_flops: float = 0.0
    fp8_flops: float = 0.0
    fp4_flops: float = 0.0
    energy_joules: float = 0.0
    padding_tokens: float = 0.0
    activity_seconds: float = 0.0
    activity_peak_flops: float = 0.0
    tensor_active_flops: float = 0.0
    sm_idle_flops: float = 0.0
    used_at_least_flops: float = 0.0
    available_at_least_flops: float = 0.0
    skipped_updates: float = 0.0

    @property
    def real_tokens(self) -> float:
        return max(self.tokens - self.padding_tokens, 0.0)

    def since(self, earlier: Sequence[float]) -> Sums:
        return Sums._make(map(sub, self, earlier))

    def shortened_by(self, seconds: float) -> Sums:
        """The same work, in steps that took this much less time."""
        if not seconds > 0 or not self.step_seconds > 0:
            return self
        kept = max(1 - seconds / self.step_seconds, 0.0)
        values = list(self)
        for index in _TIME_INDICES:
            values[index] *= kept
        return Sums._make(values)

    def pair(self, basis: str) -> tuple[float, float]:
        """Used and available FLOPs."""
        return getattr(self, f"used_{basis}_flops"), getattr(self, f"available_{basis}_flops")


_TIME_INDICES = [Sums._fields.index(name) for name in _GROW_WITH_TIME]
_fields: Callable[[pb.Totals], tuple[float, ...]] = attrgetter(*Sums._fields)


def read_sums(totals: pb.Totals) -> Sums:
    return Sums._make(_fields(totals))


def add_sums(parts: Iterable[Sums]) -> Sums:
    return Sums._make(map(sum, zip(*parts, strict=True)))


def quotient(numerator: float, denominator: float) -> float | None:
    value = numerator / denominator if denominator > 0 else math.inf
    return value if value < 1e100 else None
